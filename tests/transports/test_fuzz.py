import json
import os
import subprocess
import sys

from slotwise.planner.layouts import LAYOUTS
from tests.commands import ROOT


def test_no_garbled_message_makes_a_kernel_index_out_of_bounds(tmp_path):
    """In a process of its own, since every kernel is compiled again, with bounds checks."""
    variables = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}
    command = [sys.executable, "-m", "tests.transports.fuzz", "--seeds", "80"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "IndexError" not in result.stderr
    outcomes = json.loads(result.stdout)
    for layout in LAYOUTS:
        counts = outcomes[layout.__name__]
        assert counts["steps planned"] > 400
        assert counts["steps refused"] > 400
        assert counts["garbled plans loaded"] > 400
        assert counts["garbled plans refused"] > 100
