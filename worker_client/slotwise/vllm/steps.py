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
    listed, outputs, computed, tables, arrivals = listed_columns(scheduler_output)
    scheduled = scheduler_output.num_scheduled_tokens
    step = object.__new__(_SchedulerStep)
    step.req_ids, step.finished = listed, tuple(scheduler_output.finished_req_ids)
    try:
        step._packed_counts = struct.pack(f"{3 * len(listed)}i", *outputs, *computed, *scheduled.values())
        step._changes = _changes(arrivals, tables)
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            step.num_draft_tokens = _int32s([*map(len, map(drafts.get, listed, repeat(())))])
        if num_rejected_tokens is not None:
            step.num_rejected_tokens = _int32s([*map(num_rejected_tokens.get, listed, repeat(ABSENT))])
    except (struct.error, OverflowError, TypeError) as error:
        # The checked constructor can name the request and field.
        rejected = [*map((num_rejected_tokens or {}).get, listed)]
        Step(
            listed,
            computed,
            scheduled.values(),
            num_output_tokens=outputs,
            num_rejected_tokens=rejected,
            new_block_ids=tables,
        )
        raise StepError(f"cannot be read: {error}", "scheduler_output") from None
    return step


def listed_columns(scheduler_output: Any) -> tuple[list[str], list[int], list[int], list[Any], dict[int, int]]:
    """In the scheduler's order: ids, output and computed counts, and new blocks. Then the arrivals' prompts by index.

    The counts and blocks may be the output's own lists.
    """
    cached, scheduled = scheduler_output.scheduled_cached_reqs, scheduler_output.num_scheduled_tokens
    ids, tables = cached.req_ids, cached.new_block_ids
    computed, outputs = cached.num_computed_tokens, cached.num_output_tokens
    arrivals = dict.fromkeys(sorted(map(ids.index, cached.resumed_req_ids)), ABSENT) if cached.resumed_req_ids else {}
    if new := scheduler_output.scheduled_new_reqs:
        ids, tables, computed, outputs = [*ids], [*tables], [*computed], [*outputs]
        for request in new:
            prompt = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
            # To the V2 runner a resumed request is a new one, which brings all its tokens so far.
            known = request.prefill_token_ids
            arrivals[len(ids)] = len(prompt)
            ids.append(request.req_id)
            tables.append(request.block_ids)
            computed.append(request.num_computed_tokens)
            outputs.append(0 if known is None else len(known) - len(prompt))

    listed = [*scheduled]
    if listed != ids:
        order = _order(listed, ids)
        tables, computed, outputs = ([column[index] for index in order] for column in (tables, computed, outputs))
        arrivals = {row: arrivals[index] for row, index in enumerate(order) if index in arrivals}
    return listed, outputs, computed, tables, arrivals


def _int32s(values: list[int]) -> Any:
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), INT32)


def _order(listed: list[str], ids: list[str]) -> list[int]:
    """Where each scheduled request stands among the cached and then the new ones."""
    index_of = dict(zip(ids, count(), strict=False))
    for req_id in sorted(index_of.keys() ^ set(listed)):
        raise StepError("must be both in num_scheduled_tokens and among the new or cached requests", "id", req_id)
    return [*map(index_of.__getitem__, listed)]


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
