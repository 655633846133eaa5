"""A short seeded run of `python -m tests.vllm_host.guard_campaign`."""

from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.vllm_host.guard_campaign import DEPTHS, FAULTS, legal_setups, run_fault, run_legal

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")


def test_legal_steps_raise_no_alarm_and_pass_the_verifier():
    seen = Counter()
    for seed, (name, setup) in enumerate(legal_setups().items()):
        if name.endswith(("no drafts, depth 1", f"EAGLE, depth {DEPTHS[-1]}", "copy-on-write")):
            counts = run_legal(replace(setup, seed=seed), num_steps=200, num_verified=200)
            assert (counts["verified"], counts["false_alarms"], counts["wrong_reads"]) == (200, 0, 0), name
            seen += counts
    cases = {"preemptions", "aborts", "prefix_hits", "copies", "late_rejections", "lookahead_steps", "streamed_inputs"}
    cases |= {f"null_blocks_{kind}" for kind in ("sliding_window", "attention_chunk_size", "recurrent")}
    assert cases <= seen.keys()


MISSED = {
    "a saving copy dropped": pytest.mark.xfail(reason="the guard takes a prefix hit's contents on trust", strict=True)
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MISSED.get(name, ())) for name in FAULTS])
def test_a_planted_fault_is_caught_before_its_victim_reads_it(name):
    outcomes = run_fault(name, num_seeds=6)
    assert outcomes["caught"] + outcomes["caught early"] > 0
    assert not outcomes.keys() & {"missed", "false alarm", "wrong read with no fault"}
