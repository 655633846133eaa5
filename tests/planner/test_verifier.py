"""The verifier catches corrupted plans."""

import dataclasses

import numpy as np
import pytest

from slotwise.client import VerificationError, connect, verify
from tests.cases import config, new, step

CONFIG = config(kv_groups=[{"block_size": 4}, {"block_size": 8}], num_spec_tokens=1, graph_mode="FULL")
REQUESTS = [new("p", 2, 0, 2, [9], [1]), new("d", 5, 6, 2, [3, 7], [4], draft=1), new("e", 10, 3, 3, [5, 2], [6])]
ARRAYS = [
    "step_indices",
    "idx_mapping",
    "phases",
    "discard_mask",
    "query_start_loc",
    "seq_lens",
    "positions",
    "token_indices",
    "slot_mapping",
    "logits_indices",
    "target_logits_indices",
    "bonus_logits_indices",
]


def planned(settings=CONFIG, requests=REQUESTS):
    plan = connect("embedded", settings).plan(step(*requests))
    verify(settings, requests, plan)
    return plan


def assert_caught(plan, match=None, settings=CONFIG, requests=REQUESTS, **changes):
    corrupt = dataclasses.replace(plan, batches=[dataclasses.replace(plan.batches[0], **changes)])
    with pytest.raises(VerificationError, match=match):
        verify(settings, requests, corrupt)


@pytest.mark.parametrize("field", ARRAYS)
def test_any_changed_entry_is_caught_padding_included(field):
    plan = planned()
    array = getattr(plan.batches[0], field)
    assert array.size
    for index in np.ndindex(array.shape):
        changed = array.copy()
        changed[index] = not array[index] if array.dtype == bool else array[index] + 1
        assert_caught(plan, **{field: changed})


@pytest.mark.parametrize("field", ARRAYS)
def test_a_short_array_is_caught(field):
    plan = planned()
    assert_caught(plan, **{field: getattr(plan.batches[0], field)[..., :-1]})


def test_the_error_names_the_request_whose_slot_is_wrong():
    plan = planned()
    slots = plan.batches[0].slot_mapping.copy()
    slots[1, 2] = 0
    assert_caught(plan, r"request 'e': slot_mapping\[1\]: entry 2 is 0, not 51", slot_mapping=slots)


def test_a_narrower_type_is_caught():
    plan = planned()
    assert_caught(plan, "has type int32", slot_mapping=plan.batches[0].slot_mapping.astype(np.int32))


def test_a_shape_that_is_not_captured_is_caught():
    assert_caught(planned(), "no graph of 8 tokens", CONFIG.model_copy(update={"capture_sizes": (4, 16)}))


def test_an_eager_batch_without_a_reason_is_caught():
    assert_caught(planned(), "reason", graph_mode="NONE")


def test_a_prompt_in_a_decode_graph_is_caught():
    requests = [new("p", 1, 0, 1, [9])]
    assert_caught(planned(config(), requests), "request 'p': graph_mode", config(), requests, graph_mode="FULL")


def test_a_wrong_order_is_caught():
    assert_caught(planned(CONFIG.model_copy(update={"order": "none"})), "not in four_region order")


def test_two_tokens_in_one_slot_are_caught_even_if_the_plan_follows_the_tables():
    plan = planned(config(), [new("a", 1, 0, 1, [3]), new("b", 1, 0, 1, [4])])
    clashing = [new("a", 1, 0, 1, [3]), new("b", 1, 0, 1, [3])]
    assert_caught(plan, "two tokens", config(), clashing, slot_mapping=np.array([[12, 12]]))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda plan: {"batches": []},
        lambda plan: {"batches": plan.batches * 2},
        lambda plan: {"step_indices": plan.step_indices[[0, 0, 1]]},
        lambda plan: {"swaps": np.array([[0, 3]])},
        lambda plan: {"region_sizes": np.array([3, 0, 0, 0])},
        lambda plan: {"counts": plan.counts._replace(tokens=(7, 0, 0))},
        lambda plan: {"counts": plan.counts._replace(kv_blocks=(0, 0, 0))},
        lambda plan: {"counts": plan.counts._replace(padding_tokens=(0, 0))},
    ],
)
def test_a_corrupted_plan_is_caught(corrupt):
    plan = planned()
    with pytest.raises(VerificationError):
        verify(CONFIG, REQUESTS, dataclasses.replace(plan, **corrupt(plan)))
