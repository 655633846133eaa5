"""Tuned buckets under vllm-gaudi's own code. judge.py can also score whole traces."""

import json

import pytest

from tests.gaudi_host.programs import needs_gaudi, run
from tests.tuning.loads import MISSING, long_prompts, write_trace

pytestmark = needs_gaudi


def test_the_engine_loads_each_file_whole_and_warms_all_that_it_did_before():
    found, _ = run("judge", "--configs", 200)
    assert found["problems"] == []
    assert found["unwarmed_before"] > 0


@pytest.mark.parametrize(("contiguous", "budget"), [(False, 2048), (True, 2048), (False, 8192)])
def test_the_report_gives_the_engines_own_figures(tmp_path, contiguous, budget):
    settings = MISSING | {"contiguous_pa": contiguous, "max_num_batched_tokens": budget}
    found = run("judge", write_trace(tmp_path / "trace", long_prompts()), "--settings", json.dumps(settings))[0][
        "trace"
    ]

    assert (found["helps"], found["newly_unwarmed"]) == (True, 0)
    for engine, report in (found[name].values() for name in ("before", "after")):
        assert {name: report["waste"][name] for name in engine["waste"]} == pytest.approx(engine["waste"], abs=0.01)
        assert (report["misses"], report["without_graph"]) == (engine["misses"], engine["without_graph"])


def test_the_engine_does_not_slice_attention_under_a_tuned_file(tmp_path):
    (tmp_path / "tuned").write_text("# slotwise tune: {}\n")
    (tmp_path / "own").write_text("(1, 1, 1)\n")
    for name, expected in ("own", True), ("tuned", False):
        variables = {"VLLM_BUCKETING_FROM_FILE": str(tmp_path / name), "VLLM_HPU_FSDPA_SLICE_ENABLED": "true"}
        assert run("judge", **variables)[0]["slices"] is expected
