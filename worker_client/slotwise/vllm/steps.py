"""From vLLM's SchedulerOutput to a Step."""

import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import compress, count, repeat
from typing import Any

from slotwise.planner.arrays import ABSENT
from slotwise.planner.errors import StepError
from slotwise.planner.step import BlockChanges, Step
from slotwise.vllm.adapter.outputs import Columns, block_copies, by_request, listed_columns
from slotwise.vllm.adapter.releases import explain

_ZERO = array("i", [0])
_NO_CHANGES: BlockChanges = {}, {}, b"", b""
_ABSENT = struct.pack("i", ABSENT)


def to_step(scheduler_output: Any, num_rejected_tokens: Mapping[str, int] | None = None) -> Step:
    """Takes the formats of both model runners, and keeps the scheduler's order.

    Under async scheduling with drafts, `num_rejected_tokens` has, by id, the last step's drafts that were rejected.
    """
    try:
        columns, finished_ids = listed_columns(scheduler_output), tuple(by_request(scheduler_output)[2])
    except StepError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StepError(explain(error), "scheduler_output") from error
    return packed_step(scheduler_output, columns, finished_ids, num_rejected_tokens)


def packed_step(
    scheduler_output: Any,
    listing: Columns,
    finished_ids: tuple[str, ...],
    num_rejected_tokens: Mapping[str, int] | None = None,
) -> Step:
    """The output's step, with these requests and blocks."""
    (listed, outputs, computed, tables, arrivals), (scheduled, drafts, _) = listing, by_request(scheduler_output)
    try:
        counts = scheduled.values()
        pack = _packer(len(listed))
        prompts = num_drafts = num_rejected = _ABSENT * len(listed)
        if drafts:
            num_drafts = pack(*map(len, map(drafts.get, listed, repeat(()))))
        if num_rejected_tokens is not None:
            num_rejected = pack(*map(num_rejected_tokens.get, listed, repeat(ABSENT)))
        columns = b"".join((prompts, pack(*outputs), pack(*computed), pack(*counts), num_drafts, num_rejected))
        return Step._from_packed(
            listed, finished_ids, columns, _changes(arrivals, tables), block_copies(scheduler_output)
        )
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


@cache
def _packer(num_reqs: int) -> Callable[..., bytes]:
    return struct.Struct(f"{num_reqs}i").pack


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
