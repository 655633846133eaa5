"""Request state across steps."""

import numpy as np
import pytest

from slotwise.client import StalePlanError, Step, StepError, connect
from tests.cases import batch, config, embedded, known, new, step


def decodes(req_ids, first_block=1):
    return [new(req_id, 1, 1, 1, [block]) for block, req_id in enumerate(req_ids, first_block)]


def test_new_requests_fill_holes_and_then_the_batch_is_condensed():
    planner = embedded(order="none")
    batch(planner, *decodes("ABCDE"))
    result = batch(planner, *(known(req_id, 2, 1) for req_id in "BDE"), *decodes("F", 9), finished=["A", "C"])
    assert result["req_ids"] == ["F", "B", "E", "D"]


def test_unseen_ids_take_rows_before_returning_ones():
    planner = embedded(order="none")
    batch(planner, *decodes("AB"))
    batch(planner, *decodes("C", 3))
    resumed = known("B", 0, 1) | {"block_ids": [[8]]}
    assert batch(planner, resumed, known("A", 2, 1), *decodes("D", 4))["req_ids"] == ["D", "B", "A"]


def test_an_unscheduled_request_keeps_its_blocks_and_its_fixed_row():
    planner = embedded()
    batch(planner, *decodes("AB"))
    assert planner.plan(step()).batches == []
    result = batch(planner, known("B", 2, 1))
    assert (result["slot_mapping"], result["idx_mapping"], planner.fixed_row("B")) == ([[10]], [1], 1)


def test_an_id_that_is_finished_and_new_at_once_starts_afresh():
    planner = embedded()
    batch(planner, new("A", 2, 0, 4, [3], output=9))
    result = batch(planner, new("A", 2, 0, 2, [5]), finished=["A"])
    assert (result["slot_mapping"], result["discard_mask"]) == ([[20, 21]], [False])


def test_a_live_id_that_arrives_as_new_is_replaced():
    planner = embedded()
    batch(planner, new("A", 2, 0, 4, [3], output=9))
    assert batch(planner, new("A", 3, 0, 3, [5]))["discard_mask"] == [False]


@pytest.mark.parametrize("prompt", [None, 8])
def test_a_resumed_request_keeps_its_output_count(prompt):
    planner = embedded()
    batch(planner, new("A", 8, 19, 1, [1, 2, 3, 4, 5], output=12))
    replay = batch(planner, new("A", prompt, 10, 6, [6, 7, 8, 9]))
    assert (replay["phases"], replay["discard_mask"]) == (["extend"], [True])


def test_finishing_an_id_that_was_never_sent_or_twice_is_harmless():
    planner = embedded()
    batch(planner, *decodes("A"))
    assert batch(planner, *decodes("BC"), finished=["aborted", "A", "A"])["idx_mapping"] == [0, 1]
    with pytest.raises(StepError, match="request 'A': id: is unknown"):
        planner.fixed_row("A")


def test_the_computed_count_is_taken_as_given_even_when_it_falls():
    planner = embedded()
    batch(planner, new("A", 8, 6, 2, [3, 4]))
    assert batch(planner, known("A", 2, 1))["slot_mapping"] == [[14]]


def test_requests_may_share_a_prefix_that_one_of_them_is_still_writing():
    result = batch(embedded(), new("A", 5, 0, 5, [3, 4]), new("B", 5, 4, 1, [3, 6]))
    assert result["slot_mapping"][0][:6] == [24, 12, 13, 14, 15, 16]


def test_async_drafts_are_corrected_by_the_rejected_count(target):
    with connect(target, config(num_spec_tokens=3, async_spec=True), fallback=False) as planner:
        batch(planner, new("A", 90, 100, 4, list(range(1, 28)), output=11, draft=3))
        result = batch(planner, known("A", 104, 4, output=15, draft=3, rejected=2))
        assert (result["positions"], result["seq_lens"]) == ([102, 103, 104, 105], [106])
        assert result["slot_mapping"] == [[106, 107, 108, 109]]
        # After a step away, the scheduler's count is exact again, and the inflated output count is forgotten.
        planner.plan(step())
        back = batch(planner, known("A", 103, 1))
        assert (back["positions"][0], back["phases"], back["discard_mask"]) == (103, ["decode"], [False])


def test_columns_give_the_same_plan_as_the_json_form():
    columns = Step(
        dict.fromkeys("AB").keys(),
        np.array([4, 0]),
        [np.int64(1), 2],
        num_prompt_tokens=np.array([4, 2], np.uint8),
        num_output_tokens=[1, None],
        block_ids=[([3, 7],), np.array([[9]])],
        finished={"gone"},
    )
    expected = batch(embedded(), new("A", 4, 4, 1, [3, 7], output=1), new("B", 2, 0, 2, [9]))
    assert embedded().plan(columns).batches[0].to_dict() == expected


def test_a_plan_outlives_later_steps_but_an_unread_block_table_does_not(target):
    with connect(target, config(), fallback=False) as planner:
        first = planner.plan(step(new("A", 2, 0, 2, [3])))
        planner.plan(step(new("B", 2, 0, 2, [5]), finished=["A"]))
    assert (first.req_ids, first.batches[0].slot_mapping.tolist()) == (["A"], [[12, 13]])
    with pytest.raises(StalePlanError):
        _ = first.batches[0].block_table


def three_steps_in_flight():
    planner = embedded(num_spec_tokens=1, async_spec=True, async_scheduling_depth=3)
    planner.plan(step(new("A", 4, 4, 2, [1, 2, 3], output=1, draft=1)))
    return planner


def test_at_async_depth_three_the_drafts_of_two_steps_may_be_rejected():
    planner = three_steps_in_flight()
    planner.plan(step(known("A", 6, 2, output=3, draft=1, rejected=1)))
    assert batch(planner, known("A", 8, 2, output=5, draft=1, rejected=2))["positions"] == [6, 7]


def test_at_async_depth_three_a_step_without_drafts_does_not_excuse_the_rejected_count():
    planner = three_steps_in_flight()
    planner.plan(step(known("A", 6, 1, output=3, rejected=1)))
    with pytest.raises(StepError, match="num_rejected_tokens: is required"):
        planner.plan(step(known("A", 7, 1, output=4)))
