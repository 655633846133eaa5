"""The arrays and launch order of vllm-gaudi's unedited runner, checked by a real sidecar."""

import pytest

from tests.gaudi_host.programs import needs_gaudi, run

pytestmark = needs_gaudi


@pytest.fixture(scope="module")
def found():
    return run("observed")[0]


@pytest.mark.parametrize("case", ["sound", "defragmented"])
def test_prefills_chunks_hits_and_decodes_raise_no_alarm(found, case):
    assert found[case] == {"observed_steps": {"counted": 4}, "observed_samples": {"matched": 9}, "cache_faults": {}}
    assert found["moved_blocks"] > 0


def test_a_reader_that_is_launched_before_its_writer_is_caught_without_any_sample(found):
    expected = {"observed_steps": {"counted": 2}, "observed_samples": {}, "cache_faults": {"launch_order": 1}}
    assert found["reader_first"] == expected


def test_a_wrong_block_is_caught_in_the_slots_and_the_list_and_its_step_is_counted(found):
    assert found["planted"] == {
        "observed_steps": {"counted": 3},
        "observed_samples": {"matched": 6, "faulty": 1},
        "cache_faults": {"wrong_slot": 1, "wrong_table": 1},
    }
