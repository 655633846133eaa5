"""Running programs as a user would."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SLOTWISE = [sys.executable, "-m", "slotwise.cli"]
# .ci/run installs torch and the programs that tests need, so there a missing one fails the test.
REQUIRED = bool(os.environ.get("REQUIRE_TEST_TOOLS"))
needs_torch = pytest.mark.skipif(not find_spec("torch") and not REQUIRED, reason="torch is not installed")


def slotwise(*arguments, **variables):
    command = [*SLOTWISE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program) and not REQUIRED, reason=f"{program} is not on PATH")


def eventually(condition, timeout_s=30, interval_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(interval_s)
    return result


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (int(path.read_text().rpartition(")")[2].split()[1]) == pid)
    return found


def total(sidecar, name, *labels):
    """The sum of a counter's series that have these label values."""
    samples = sidecar.scrape().items()
    return sum(value for (key, *its), value in samples if key == f"slotwise_{name}_total" and set(labels) <= set(its))
