"""The arrays and launch order of vllm-gaudi's unedited runner, checked by a real sidecar."""

import json
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.gaudi_host.engine import why_unavailable

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


@pytest.fixture(scope="module")
def found():
    command = [sys.executable, "-m", "tests.gaudi_host.observed"]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=600).stdout
    return json.loads(next(line for line in printed.splitlines() if line.startswith(b'{"sound"')))


@pytest.mark.parametrize("case", ["sound", "defragmented"])
def test_prefills_chunks_hits_and_decodes_raise_no_alarm(found, case):
    samples = found[case]["observed_samples"]
    assert (found[case]["cache_faults"], found[case]["observed_steps"]) == ({}, {"counted": 4})
    assert samples.keys() <= {"matched", "differed"}
    assert (sum(samples.values()) >= 7, found["moved_blocks"] > 0) == (True, True)


def test_a_reader_that_is_launched_before_its_writer_is_caught_without_any_sample(found):
    expected = {"observed_steps": {"counted": 2}, "observed_samples": {}, "cache_faults": {"launch_order": 1}}
    assert found["reader_first"] == expected


def test_a_wrong_slot_is_caught_and_the_steps_go_on(found):
    assert (found["planted"]["cache_faults"], found["planted"]["observed_steps"]) == ({"wrong_slot": 1}, {"counted": 3})
