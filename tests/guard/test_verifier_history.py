"""The verifier's own rules across steps. The plans come from a planner that takes a step despite its faults."""

import sys

import pytest

from slotwise.client import VerificationError, Verifier, connect, verify
from slotwise.planner.core import Pipeline
from slotwise.planner.verifier.ownership import Ownership
from tests.cases import altered, config, known, new, step

WINDOW = {"block_size": 4, "sliding_window": 4}
STATE = {"block_size": 4, "recurrent": True}


def check_all(steps, **settings):
    """Each step is a list of requests, or its whole JSON form."""
    pipeline, verifier = Pipeline(config(**settings)), Verifier(config(**settings))
    for each in steps:
        fields = {"requests": each} if isinstance(each, list) else dict(each)
        delta = pipeline.resolve(step(*fields["requests"], block_copies=fields.get("block_copies")))
        verifier.check(fields, pipeline.plan(delta, despite_faults=True))


FAULTS = {
    "block 3 of KV group 0 is overwritten by request 'b'": (
        [[new("a", 4, 0, 4, [3])], [new("b", 2, 0, 2, [3])], [known("a", 4, 1, [5])]],
        {},
    ),
    "block 3 of KV group 0 is overwritten by request 'a'": ([[new("a", 4, 0, 4, [3])], [known("a", 4, 1, [3])]], {}),
    "block 3 of KV group 0 is overwritten by a block copy": (
        [[new("a", 4, 0, 4, [3])], {"requests": [known("a", 4, 1, [5])], "block_copies": [[9, 3]]}],
        {},
    ),
    "block 7 of KV group 1 is overwritten by request 'b'": (
        [[new("a", 2, 0, 2, [1], [7]), new("b", 2, 0, 2, [2], [7])]],
        {"kv_groups": [{"block_size": 4}, STATE]},
    ),
    "block 0 of KV group 0 is the null block": ([[new("a", 9, 6, 1, [0, 2])]], {"kv_groups": [WINDOW]}),
    "block 2 of KV group 0 gets no copy": ([[new("a", 9, 6, 1, [1, 2])]], {"prefix_match_unit": 2}),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_an_accepted_step_with_a_cache_fault_fails_and_the_steps_before_it_pass(problem):
    steps, settings = FAULTS[problem]
    check_all(steps[:-1], **settings)
    with pytest.raises(VerificationError, match=f"request 'a': block_ids: {problem}"):
        check_all(steps, **settings)


def test_replayed_tokens_may_share_their_slots_but_later_ones_may_not():
    replays = [new(req_id, 9, 4, 5, [1, 2, own]) for req_id, own in (("a", 3), ("b", 4))]
    check_all([replays], prefix_replay_tokens=4)
    plan = connect("embedded", config(prefix_replay_tokens=4)).plan(step(*replays))
    verify(config(prefix_replay_tokens=4), replays, plan)
    with pytest.raises(VerificationError, match="two tokens are written to one slot"):
        verify(config(prefix_replay_tokens=3), replays, plan)


def test_a_hybrid_models_prompt_tail_may_not_run_in_a_decode_graph():
    settings = {"graph_mode": "FULL_DECODE_ONLY", "num_spec_tokens": 1}
    dense, hybrid = (config(kv_groups=[{"block_size": 4}, last], **settings) for last in ({"block_size": 4}, STATE))
    tail = [new("a", 4, 2, 2, [1], [2])]
    plan = connect("embedded", dense).plan(step(*tail))
    verify(dense, tail, plan)
    with pytest.raises(VerificationError, match="may not run in a decode graph"):
        verify(hybrid, tail, plan)


def test_any_changed_entry_of_a_block_table_is_caught_padding_included():
    settings = config(kv_groups=[WINDOW, {"block_size": 8, "kernel_block_size": 4}], graph_mode="FULL")
    requests = [new(req_id, 9, 9, 1, [at, at + 1, at + 2], [at + 3, at + 4]) for req_id, at in [("a", 1), ("b", 11)]]
    requests.append(new("c", 1, 0, 1, [21], [22]))
    plan = connect("embedded", settings).plan(step(*requests))
    verify(settings, requests, plan)
    for group, table in enumerate(plan.batches[0].block_table):
        assert len(table) > len(requests)
        for entry in range(table.size):
            table.flat[entry] += 1
            with pytest.raises(VerificationError, match=rf"block_table\[{group}\].*entry {entry % table.shape[1]} "):
                verify(settings, requests, plan)
            table.flat[entry] -= 1


def test_a_stale_plan_is_still_verified_but_for_its_tables():
    planner, requests = connect("embedded", config()), [new("a", 2, 0, 2, [1])]
    plan = planner.plan(step(*requests))
    planner.plan(step(known("a", 2, 1)))
    verify(config(), requests, plan)
    wrong = altered(plan.batches[0], positions=plan.batches[0].positions + 1)
    with pytest.raises(VerificationError, match="positions"):
        verify(config(), requests, altered(plan, batches=[wrong]))


def lines_run_by_a_decode(num_blocks):
    """The window group takes turns with three blocks, so each stands in a third of its columns."""
    rule = Ownership(config(kv_groups=[{"block_size": 4}, WINDOW], num_blocks=40_000, max_model_len=2**18))
    context, lines = 4 * num_blocks, []
    tables = [*range(10, 10 + num_blocks)], [1, 2, 3] * (num_blocks // 3)
    assert not rule.take({"requests": [new("a", context, context - 1, 1, *tables)]})

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        assert not rule.take({"requests": [known("a", context, 1, [9], [1])]})
    finally:
        sys.settrace(previous)
    return len(lines)


def test_the_rules_work_does_not_grow_with_context():
    assert lines_run_by_a_decode(30) == lines_run_by_a_decode(30_000) > 0
