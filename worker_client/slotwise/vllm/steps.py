"""From vLLM's SchedulerOutput to a Step."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from itertools import compress, count, repeat
from typing import Any

import numpy as np

from slotwise.planner.arrays import ABSENT, INT32
from slotwise.planner.errors import StepError
from slotwise.planner.step import BlockChanges, Step
from slotwise.vllm.adapter.outputs import by_request, listed_columns
from slotwise.vllm.adapter.releases import explain

_ZERO = array("i", [0])
_NO_CHANGES: BlockChanges = {}, {}, b"", b""


def _column(index: int) -> Any:
    return property(lambda step: np.frombuffer(step._packed_counts, INT32).reshape(3, len(step.req_ids))[index])


class _SchedulerStep(Step):
    """Its counts stay packed, as the planner wants them."""

    num_output_tokens, num_computed_tokens, num_scheduled_tokens = _column(0), _column(1), _column(2)
    num_prompt_tokens = num_draft_tokens = num_rejected_tokens = agreed = None


def to_step(scheduler_output: Any, num_rejected_tokens: Mapping[str, int] | None = None) -> Step:
    """Takes the formats of both model runners, and keeps the scheduler's order.

    Under async scheduling with drafts, `num_rejected_tokens` has, by id, the last step's drafts that were rejected.
    """
    step = object.__new__(_SchedulerStep)
    try:
        listed, outputs, computed, tables, arrivals = listed_columns(scheduler_output)
        scheduled, drafts, finished = by_request(scheduler_output)
        step.req_ids, step.finished, counts = listed, tuple(finished), scheduled.values()
    except StepError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StepError(explain(error), "scheduler_output") from error
    try:
        step._packed_counts = struct.pack(f"{3 * len(listed)}i", *outputs, *computed, *counts)
        step._changes = _changes(arrivals, tables)
        if drafts:
            step.num_draft_tokens = _int32s([*map(len, map(drafts.get, listed, repeat(())))])
        if num_rejected_tokens is not None:
            step.num_rejected_tokens = _int32s([*map(num_rejected_tokens.get, listed, repeat(ABSENT))])
    except AttributeError as error:
        raise StepError(explain(error), "scheduler_output") from error
    except (struct.error, OverflowError, TypeError) as error:
        # The checked constructor can name the request and field.
        rejected = [*map((num_rejected_tokens or {}).get, listed)]
        Step(
            listed,
            computed,
            counts,
            num_output_tokens=outputs,
            num_rejected_tokens=rejected,
            new_block_ids=tables,
        )
        raise StepError(f"cannot be read: {error}", "scheduler_output") from None
    return step


def _int32s(values: list[int]) -> Any:
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), INT32)


def _changes(arrivals: dict[int, int], tables: Sequence[Any]) -> BlockChanges:
    """Python's loop runs only over the requests that get blocks."""
    changed = [*compress(count(), tables)]
    first_with: dict[int, int] = {}
    for index in arrivals:
        if not tables[index]:
            first_with.setdefault(0, index)
    if not changed:
        return (arrivals, first_with, b"", b"") if arrivals else _NO_CHANGES
    num_groups, block_ids = len(tables[changed[0]]), []
    counts, first_with[num_groups] = _ZERO * (len(tables) * num_groups), changed[0]
    for index in changed:
        groups = tables[index]
        if len(groups) != num_groups:
            first_with.setdefault(len(groups), index)
        elif num_groups == 1:
            counts[index] = len(groups[0])
            block_ids += groups[0]
        else:
            for at, group in enumerate(groups, index * num_groups):
                counts[at] = len(group)
                block_ids += group
    return arrivals, first_with, counts, array("i", block_ids)
