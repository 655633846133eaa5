"""The verifier catches corrupted padded plans."""

import numpy as np
import pytest

from slotwise.client import PaddedBatch, VerificationError, verify
from slotwise.planner.format import named_items
from tests.cases import altered, new
from tests.padded.cases import LLAMA_8B, gaudi, planned

SETTINGS = {"max_prefill_batch_size": 4, "num_spec_tokens": 1, **LLAMA_8B}
REQUESTS = [
    new("d", 5, 7, 2, [3, 7, 8], draft=1),
    new("c", 1, 2, 1, [11]),
    new("p", 5, 0, 5, [9, 10]),
    new("q", 9, 0, 2, [12]),
    new("e", 7, 6, 2, [9, 2], draft=1),
]
ARRAYS = [item.name for item in named_items(PaddedBatch) if item.ndim]


def assert_caught(config, plan, at, match=None, requests=REQUESTS, **changes):
    batches = [altered(batch, **changes) if index == at else batch for index, batch in enumerate(plan.batches)]
    with pytest.raises(VerificationError, match=match):
        verify(config, requests, altered(plan, batches=batches))


@pytest.mark.parametrize("field", ARRAYS)
@pytest.mark.parametrize("merged", [False, True])
def test_any_changed_or_missing_entry_is_caught(field, merged):
    config = gaudi(**SETTINGS, merged_prefill=merged)
    plan = planned(config, *REQUESTS)
    arrays = [(at, getattr(batch, field)) for at, batch in enumerate(plan.batches) if getattr(batch, field).size]
    assert len(arrays) >= 2
    for at, array in arrays:
        assert_caught(config, plan, at, **{field: array[..., :-1]})
        for index in np.ndindex(array.shape):
            changed = array.copy()
            changed[index] = not array[index] if array.dtype == bool else array[index] + 1
            assert_caught(config, plan, at, **{field: changed})


def test_a_changed_contiguous_list_is_caught():
    config, requests = gaudi(contiguous_pa=True), [new("a", 1, 5, 1, [3, 1])]
    plan = planned(config, *requests)
    assert_caught(config, plan, 0, "block_list", requests, block_list=np.roll(plan.batches[0].block_list, 1))


@pytest.mark.parametrize(
    "changes",
    [
        {"bucket_miss": "too_many_rows"},
        {"graph_mode": "NONE", "reason": "above_max_capture_size"},
        {"over_budget": True},
        {"attention_bytes": None},
        {"contiguous": True},
        {"phase": "decode"},
        {"shape": (1, 8, 4)},
        {"num_tokens": 3},
        {"num_reqs": 9},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_wrong_description_is_caught(changes):
    config = gaudi(**SETTINGS)
    assert_caught(config, planned(config, *REQUESTS), 1, **changes)


@pytest.mark.parametrize(
    ("launched", "match"), [((1, 0, 2), "before its write"), ((0, 2, 1), "only the last"), ((0, 2), "missing")]
)
def test_a_wrong_launch_order_is_caught(launched, match):
    config = gaudi(**SETTINGS)
    plan = planned(config, *REQUESTS)
    with pytest.raises(VerificationError, match=match):
        verify(config, REQUESTS, altered(plan, batches=[plan.batches[at] for at in launched]))


@pytest.mark.parametrize(
    ("stricter", "match"),
    [
        ({"max_prefill_batch_size": 1}, "above max_prefill_batch_size"),
        ({"prefill_grouping": "greedy"}, "must run alone"),
        ({"prefill_memory_budget": 1}, "over_budget"),
        ({"prompt_buckets": [(1, 4, 4)]}, "no bucket covers"),
    ],
)
def test_a_group_outside_the_limits_is_caught(stricter, match):
    requests = [new("a", 6, 4, 2, [1, 2]), new("b", 6, 4, 2, [3, 4])]
    settings = SETTINGS | {"prefill_grouping": "cheapest", "prefill_memory_budget": 2**30}
    with pytest.raises(VerificationError, match=match):
        verify(gaudi(**(settings | stricter)), requests, planned(gaudi(**settings), *requests))


@pytest.mark.parametrize("field", ["tokens", "kv_blocks", "padding_tokens", "padding_kv_blocks"])
def test_a_count_under_the_wrong_label_is_caught(field):
    config = gaudi(**SETTINGS)
    plan = planned(config, *REQUESTS)
    first, *rest = getattr(plan.counts, field)
    with pytest.raises(VerificationError, match=f"counts.{field}"):
        verify(config, REQUESTS, altered(plan, counts=plan.counts._replace(**{field: (*rest, first)})))
