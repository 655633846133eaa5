"""Each engine needs a process of its own, since the stand-in for the device patches torch."""

import json
import os
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.gaudi_host.engine import why_unavailable

needs_gaudi = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


def run(program, *arguments, **variables):
    """Its result, and its log."""
    command = [sys.executable, "-m", f"tests.gaudi_host.{program}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-5000:]
    line = next(line for line in done.stdout.splitlines() if line.startswith("RESULT "))
    return json.loads(line.removeprefix("RESULT ")), done.stdout + done.stderr
