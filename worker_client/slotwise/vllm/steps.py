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
_NO_CHANGES = BlockChanges({}, {}, _ZERO[:0], _ZERO[:0])


def to_step(scheduler_output: Any, num_rejected_tokens: Mapping[str, int] | None = None) -> Step:
    """Takes the formats of both model runners, and keeps the scheduler's order.

    Under async scheduling with drafts, `num_rejected_tokens` has, by id, the last step's drafts that were rejected.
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
    drafts = rejected = None
    if by_id := scheduler_output.scheduled_spec_decode_tokens:
        drafts = [*map(len, map(by_id.get, listed, repeat(())))]
    if num_rejected_tokens is not None:
        rejected = [*map(num_rejected_tokens.get, listed, repeat(ABSENT))]

    step, num_reqs = object.__new__(Step), len(listed)
    try:
        counts = np.frombuffer(struct.pack(f"{3 * num_reqs}i", *computed, *scheduled.values(), *outputs), INT32)
        step.num_draft_tokens = None if drafts is None else _int32s(drafts)
        step.num_rejected_tokens = None if rejected is None else _int32s(rejected)
        step._changes = _changes(arrivals, tables)
    except (struct.error, OverflowError, TypeError) as error:
        # The checked constructor can name the request and field.
        Step(
            listed,
            computed,
            scheduled.values(),
            num_output_tokens=outputs,
            new_block_ids=tables,
            num_rejected_tokens=num_rejected_tokens and [*map(num_rejected_tokens.get, listed)],
        )
        raise StepError(f"cannot be read: {error}", "scheduler_output") from None
    step.req_ids, step.finished, step.agreed = listed, tuple(scheduler_output.finished_req_ids), None
    step.num_computed_tokens, step.num_scheduled_tokens = counts[:num_reqs], counts[num_reqs : 2 * num_reqs]
    step.num_output_tokens, step._has_every_output, step.num_prompt_tokens = counts[2 * num_reqs :], True, None
    return step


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
    if not changed and not arrivals:
        return _NO_CHANGES
    num_groups = len(tables[changed[0]]) if changed else 0
    counts, block_ids, first_with = _ZERO * (len(tables) * num_groups), [], {}
    for index in reversed([index for index in arrivals if not tables[index]]):
        first_with[0] = index
    for index in changed:
        groups, at = tables[index], index * num_groups
        if len(groups) != num_groups:
            first_with.setdefault(len(groups), index)
            continue
        for group in groups:
            counts[at], at = len(group), at + 1
            block_ids += group
    if changed:
        first_with[num_groups] = changed[0]
    return BlockChanges(arrivals, first_with, counts, array("i", block_ids))
