"""A bad step is refused by name, changes nothing, and the next good step works."""

import numpy as np
import pytest

from slotwise.client import Step, StepError, connect
from tests.cases import config, known, new, step

SETTINGS = config(
    max_num_seqs=3,
    max_tracked_requests=4,
    max_num_batched_tokens=16,
    num_spec_tokens=2,
    async_spec=True,
    max_model_len=20,
)
FIRST = [new("idle", 3, 0, 3, [4]), new("b", 2, 2, 3, [9, 10], draft=2)]
SECOND = [new("a", 4, 0, 4, [3]), known("b", 5, 3, draft=2, rejected=1)]
# Each bad step also holds this good request, so that a half-applied step would show.
GROWING = known("a", 4, 1, [7])
GOOD = [known("b", 7, 1, rejected=2), known("a", 4, 2, [8]), new("c", 1, 0, 1, [11])]

BAD_STEPS = {
    "unknown request": ([known("ghost", 1, 1)], {}, "ghost", "id", "unknown"),
    "finished request": ([known("idle", 3, 1)], {"finished": ["idle"]}, "idle", "id", "unknown or finished"),
    "known id twice": ([known("a", 5, 1)], {}, "a", "id", "listed twice"),
    "new id twice": ([new("c", 1, 0, 1, [20]), new("c", 1, 0, 1, [21])], {}, "c", "id", "listed twice"),
    "empty id": ([new("", 1, 0, 1, [20])], {}, "", "id", "1 to 512 characters"),
    "id with NUL": ([new("c\0", 1, 0, 1, [20])], {}, "c\0", "id", "without NUL"),
    "no prompt": ([known("c", 0, 1) | {"block_ids": [[20]]}], {}, "c", "num_prompt_tokens", "required"),
    "empty prompt": ([new("c", 0, 0, 1, [20])], {}, "c", "num_prompt_tokens", "at least 1"),
    "past the table": ([known("idle", 3, 2)], {}, "idle", "block_ids", "position 4 is past the table of 1 blocks"),
    "block outside": ([known("idle", 3, 1, [64])], {}, "idle", "new_block_ids", "block 64 .* outside the cache"),
    "new block outside": ([new("c", 1, 0, 1, [20, 99])], {}, "c", "block_ids", "block 99 .* outside the cache"),
    "negative block": ([new("c", 1, 0, 1, [-1])], {}, "c", "block_ids", "-1 is negative"),
    "null block": ([new("c", 1, 0, 1, [0])], {}, "c", "block_ids", "block 0 .* is the null block"),
    "table too long": ([known("idle", 3, 1, [5] * 32)], {}, "idle", "new_block_ids", "table of 33 blocks"),
    "too many groups": ([new("c", 1, 0, 1, [20], [21])], {}, "c", "block_ids", "2 lists for 1 KV groups"),
    "flat block list": ([new("c", 1, 0, 1, 20)], {}, "c", "block_ids", "one list per KV group"),
    "replace and append": ([new("c", 1, 0, 1, [20]) | {"new_block_ids": [[21]]}], {}, "c", "new_block_ids", "together"),
    "slot of another": ([new("c", 1, 0, 1, [7])], {}, "c", "block_ids", "block 7 .* request 'a'"),
    "slot of its own": ([new("c", 5, 0, 5, [20, 20])], {}, "c", "block_ids", "block 20 .* its own later tokens"),
    "negative computed": ([known("idle", -1, 1)], {}, "idle", "num_computed_tokens", "-1 is negative"),
    "negative scheduled": ([known("idle", 3, -2)], {}, "idle", "num_scheduled_tokens", "-2 is negative"),
    "negative output": ([known("idle", 3, 1, output=-1)], {}, "idle", "num_output_tokens", "-1 is negative"),
    "nothing scheduled": ([known("idle", 3, 0)], {}, "idle", "num_scheduled_tokens", "at least 1"),
    "count overflows": ([known("idle", 2**31, 1)], {}, "idle", "num_computed_tokens", "overflows int32"),
    "sum overflows": ([known("idle", 2**31 - 1, 2)], {}, "idle", "num_scheduled_tokens", "max_model_len"),
    "fraction": ([known("idle", 3.0, 1)], {}, "idle", "num_computed_tokens", "whole number"),
    "boolean": ([known("idle", 3, True)], {}, "idle", "num_scheduled_tokens", "whole number"),
    "missing count": ([{"id": "idle", "num_computed_tokens": 3}], {}, "idle", "num_scheduled_tokens", "required"),
    "unknown key": ([known("idle", 3, 1, drafts=1)], {}, "idle", "num_drafts_tokens", "unknown key"),
    "over the budget": ([new("c", 16, 0, 16, [20, 21, 22, 23])], {}, "c", "num_scheduled_tokens", "max_num_batched"),
    "over the length": ([known("idle", 19, 2)], {}, "idle", "num_scheduled_tokens", "21 tokens, above max_model_len"),
    "too many rows": ([new(each, 1, 0, 1, [20]) for each in "cde"], {}, "e", "requests", "above max_num_seqs 3"),
    "too many tracked": ([new(each, 1, 0, 1, [20]) for each in "cd"], {}, "d", "id", "max_tracked_requests"),
    "too many drafts": ([known("idle", 0, 4, draft=3)], {}, "idle", "num_draft_tokens", "outside 0 to 2"),
    "only drafts": ([known("idle", 1, 2, draft=2)], {}, "idle", "num_draft_tokens", "outside 0 to 1"),
    "rejected missing": ([known("b", 7, 1)], {}, "b", "num_rejected_tokens", "required under async_spec"),
    "too many rejected": ([known("b", 7, 1, rejected=3)], {}, "b", "num_rejected_tokens", "outside 0 to 2"),
    "rejected without drafts": ([known("idle", 3, 1, rejected=1)], {}, "idle", "num_rejected_tokens", "0 to 0"),
    "agreed too small": (
        [known("idle", 3, 1)],
        {"agreed": {"num_tokens": 1, "graph_mode": "NONE"}},
        None,
        "agreed.num_tokens",
        "outside 2",
    ),
    "agreed not captured": (
        [],
        {"agreed": {"num_tokens": 7, "graph_mode": "PIECEWISE"}},
        None,
        "agreed.num_tokens",
        "no P",
    ),
    "agreed not uniform": (
        [],
        {"agreed": {"num_tokens": 3, "graph_mode": "FULL"}},
        None,
        "agreed.graph_mode",
        "uniform",
    ),
    "agreed unknown mode": (
        [],
        {"agreed": {"num_tokens": 3, "graph_mode": "x"}},
        None,
        "agreed.graph_mode",
        "not one of",
    ),
    "finished as text": ([], {"finished": "idle"}, None, "finished", "must be a list"),
    "id as number": ([known(7, 1, 1)], {}, None, "id", "entry 1 has 7"),
    "request as text": (["idle"], {}, None, "requests[1]", "must be an object"),
}


@pytest.mark.parametrize(("requests", "fields", "req_id", "field", "problem"), BAD_STEPS.values(), ids=BAD_STEPS)
def test_refusal(target, requests, fields, req_id, field, problem):
    with connect(target, SETTINGS, fallback=False) as planner, connect("embedded", SETTINGS) as undisturbed:
        for each in (planner, undisturbed):
            each.plan(step(*FIRST))
            each.plan(step(*SECOND))
        with pytest.raises(StepError, match=problem) as refusal:
            planner.plan(step(GROWING, *requests, **fields))
        assert (refusal.value.req_id, refusal.value.field) == (req_id, field)
        assert planner.attached == (target != "embedded")

        found, expected = planner.plan(step(*GOOD)), undisturbed.plan(step(*GOOD))
        assert found.to_dict() == expected.to_dict()
        assert np.array_equal(found.batches[0].block_table, expected.batches[0].block_table)


def test_a_rejected_count_needs_async_spec():
    with pytest.raises(StepError, match="num_rejected_tokens: is 1, but without async_spec"):
        connect("embedded", config(num_spec_tokens=2)).plan(step(new("a", 1, 3, 1, [1], rejected=1)))


def test_in_an_unguarded_group_two_requests_may_write_one_block_but_not_one_slot_or_the_null_block():
    planner = connect("embedded", config(kv_groups=[{"block_size": 4, "guarded": False}]))
    with pytest.raises(StepError, match="null block 0"):
        planner.plan(step(new("a", 1, 0, 1, [0])))
    assert planner.plan(step(new("a", 2, 0, 2, [3]), new("b", 4, 2, 2, [3]))).batches[0].num_tokens == 4
    with pytest.raises(StepError, match="slot 13"):
        planner.plan(step(known("a", 0, 2), known("b", 1, 3)))


def test_columns_must_be_as_long_as_the_ids():
    with pytest.raises(StepError, match="num_scheduled_tokens: has 1 entries for 2 requests"):
        Step(["a", "b"], [0, 0], [1])
