"""What the planner keeps of a step or a plan must not change with what the worker does to its own objects."""

import numpy as np

from slotwise.client import Step, connect
from slotwise.vllm import to_step
from tests.cases import batch, config, embedded, known, new, step
from tests.scheduler_outputs import scheduler_output

BOTH = new("b", 1, 0, 1, [2]), new("a", 1, 0, 1, [1])


def test_a_block_table_that_was_read_in_time_stays(target):
    with connect(target, config(), fallback=False) as planner:
        (first,) = planner.plan(step(*BOTH)).batches
        table = first.block_table
        planner.plan(step())
        assert first.block_table is table


def test_a_submitted_step_may_be_changed_and_used_again():
    planner, reused = embedded(), step(finished=["a"])
    planner.plan(step(*BOTH))
    planner.submit(reused).result()
    reused.finished = ("b",)
    planner.plan(reused)
    assert batch(planner, new("c", 1, 0, 1, [3]), new("d", 1, 0, 1, [4]))["idx_mapping"] == [0, 1]


def test_sorting_a_steps_ids_afterwards_changes_nothing():
    planner, first = embedded(order="sorted"), to_step(scheduler_output({"requests": BOTH}))
    plan = planner.plan(first)
    first.req_ids.sort()
    second = to_step(scheduler_output({"requests": [known("a", 1, 1), known("b", 1, 1)]}))
    assert (plan.req_ids, planner.plan(second).batches[0].slot_mapping.tolist()) == (["b", "a"], [[5, 9]])


def test_rejected_counts_are_remembered_as_they_were_sent():
    planner = embedded(num_spec_tokens=2, async_spec=True)
    rejected = np.array([2], np.int32)
    columns = {"num_prompt_tokens": [1], "num_output_tokens": [5], "block_ids": [[[1, 2]]]}
    planner.plan(Step(["a"], [5], [1], num_rejected_tokens=rejected, **columns))
    rejected[:] = 0
    assert batch(planner, known("a", 4, 1))["phases"] == ["decode"]
