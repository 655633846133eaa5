"""Running programs as a user would."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SLOTWISE = [sys.executable, "-m", "slotwise.cli"]


def slotwise(*arguments, **variables):
    command = [*SLOTWISE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def needs(program):
    """CI installs these programs, so there a missing one fails the test."""
    return pytest.mark.skipif(
        not shutil.which(program) and not os.environ.get("CI"), reason=f"{program} is not on PATH"
    )


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result
