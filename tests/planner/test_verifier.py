"""The verifier catches corrupted plans."""

import numpy as np
import pytest

from slotwise.client import VerificationError, Verifier, connect, verify
from tests.cases import altered, config, known, new, step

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
    corrupt = altered(plan, batches=[altered(plan.batches[0], **changes)])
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
        verify(CONFIG, REQUESTS, altered(plan, **corrupt(plan)))


def second_step(requests, **settings):
    """A verifier that has seen decodes a, b and c, the next step, and its plan."""
    first = [new(req_id, 1, 1, 1, [block, block + 10]) for block, req_id in enumerate("abc", 1)]
    planner, verifier = connect("embedded", config(**settings)), Verifier(config(**settings))
    verifier.check({"requests": first}, planner.plan(step(*first)))
    return verifier, {"requests": requests}, planner.plan(step(*requests))


@pytest.mark.parametrize("corrupt", [lambda swaps: swaps[::-1], lambda swaps: swaps[:0]], ids=["inverse", "none"])
def test_wrong_swaps_are_caught(corrupt):
    verifier, fields, plan = second_step([known("a", 0, 2), known("b", 2, 1), known("c", 2, 3)])
    with pytest.raises(VerificationError, match="swaps"):
        verifier.check(fields, altered(plan, swaps=corrupt(plan.swaps)))


@pytest.mark.parametrize("order", ["four_region", "none"])
def test_a_needless_move_is_caught_even_with_matching_swaps(order):
    requests = [known(req_id, 2, 1) for req_id in "bac"]
    verifier, fields, _ = second_step(requests, order=order)
    whole = [new(req_id, 1, 2, 1, [block, block + 10]) for req_id, block in zip("bac", [2, 1, 3], strict=True)]
    moved = altered(planned(config(order=order), whole), swaps=np.array([[0, 1]]))
    with pytest.raises(VerificationError, match="not where the persistent batch has them"):
        verifier.check(fields, moved)


@pytest.mark.parametrize(
    ("request_", "shift", "problem"), [(known("a", 2, 1), 7, "moved"), (new("d", 1, 0, 1, [9]), -2, "another")]
)
def test_a_wrong_fixed_row_is_caught_even_with_matching_token_indices(request_, shift, problem):
    verifier, fields, plan = second_step([request_])
    plan.batches[0].idx_mapping += shift
    plan.batches[0].token_indices += shift * 128
    with pytest.raises(VerificationError, match=problem):
        verifier.check(fields, plan)
