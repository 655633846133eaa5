"""The arrays of vLLM's own GPU runners, compared with the plan by a real sidecar."""

import json
import subprocess
import sys

from tests.benchmarks.peer.test_peer import each_runner, pytestmark  # noqa: F401
from tests.commands import ROOT
from tests.engine.interpreted import NUM_STEPS


@each_runner
def test_a_sound_runner_raises_no_alarm_and_a_wrong_slot_is_caught_without_stopping_it(v2):
    command = [sys.executable, "-m", "tests.engine.interpreted", "v2" if v2 else "v1"]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=600).stdout
    found = json.loads(printed.splitlines()[-1])
    assert found["sound"] == {
        "observed_steps": {"counted": NUM_STEPS},
        "observed_samples": {"matched": NUM_STEPS},
        "cache_faults": {},
    }
    assert found["then_planted"] == {
        "observed_steps": {"counted": 2 * NUM_STEPS},
        "observed_samples": {"matched": 2 * NUM_STEPS - 1, "faulty": 1},
        "cache_faults": {"wrong_slot": 1},
    }
