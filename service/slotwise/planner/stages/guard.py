"""Find the requests of a step that would run on a corrupted cache. Changes no state; docs/guard.md has the rule."""

from typing import Any

from slotwise.planner.arrays import Int32Grid
from slotwise.planner.cache_faults import (
    FAULT_KINDS,
    MISSING_COPY,
    NULL_BLOCK,
    OVERWRITTEN,
    OWN_CONTEXT,
    SHARED_STATE,
    TWO_WRITERS,
    CacheFault,
)
from slotwise.planner.kernel import address_of, kernel, store
from slotwise.planner.requests.delta import RESUMED, RUNNING, Delta
from slotwise.planner.requests.ownership import NEXT, first_holder, first_needed, first_written, place_of
from slotwise.planner.requests.state import RequestState, StateArrays, context_len, write_floor
from slotwise.planner.stages.workspace import LISTED, GuardScratch, Scratch
from slotwise.planner.stages.writes import block_at, first_bucket, table_bits

# In place of a writer's index in the step: the victim's mark names the writer, or there is none.
_MARKED, _NOBODY = -1, -2
_NEXT_NEW, _ENTRY = range(2)
_MAX_REPORTS = 2**16  # A table full of one block would otherwise take quadratic time to refuse.


@kernel
def find_cache_faults(step: Delta, copies: Int32Grid, state: StateArrays, scratch: Scratch, guard: GuardScratch) -> int:
    """Fill `guard.found`, and return the number of its rows. The step has passed the check stage."""
    owners = state.owners
    guard.num_found[0] = guard.num_reports[0] = 0
    for index, row in enumerate(step.rows):
        guard.index_of[row] = index
        # A request that is alone in all that it writes can harm nobody, so most decodes need no further look.
        guard.is_suspect[index] = owners.contested[row] or context_len(step, index) < state.context_lens[row]
    bits = _index_new_blocks(step, state, scratch, guard)
    for group in range(len(owners.spans)):
        for index in range(len(step.rows) if owners.spans[group] else 0):
            row = step.rows[index]
            marked = owners.marked_columns[group, row] - 1
            if step.admission[index] != RUNNING:
                _check_copy(step, copies, state, scratch, guard, index, group)
            elif marked >= 0 and marked >= _columns(step, state, index, group)[0]:
                kind = SHARED_STATE if owners.num_states[group] else OVERWRITTEN
                _report(guard, kind, index, group, marked, state.block_ids[group, row, marked], _MARKED)
            if guard.is_suspect[index]:
                _check_writes(step, state, scratch, guard, bits, index, group)
    for copy in range(len(copies)):
        _check_holders(step, state, scratch, guard, copies[copy, 1], _NOBODY, -1, -1)
    count: int = guard.num_found[0]
    return count


@kernel
def _columns(step: Delta, state: StateArrays, index: int, group: int) -> tuple[int, int, int]:
    """The first column that a request needs, the first that it writes, and its table's length with the new blocks."""
    kept = state.num_blocks[group, step.rows[index]] if step.admission[index] == RUNNING else 0
    context, length, floor = (
        context_len(step, index),
        kept + step.num_new_blocks[index, group],
        write_floor(step, state, index),
    )
    written = first_written(state.owners, group, context, step.num_scheduled_tokens[index], floor, length)
    return first_needed(state.owners, group, context, written), written, length


@kernel
def _index_new_blocks(step: Delta, state: StateArrays, scratch: Scratch, guard: GuardScratch) -> int:
    """Put the step's new blocks in a hash table, whose bits are returned, and look for null blocks in contexts."""
    owners, bits = state.owners, min(table_bits(len(step.new_block_ids)), guard.max_bits)
    for bucket in range(1 << bits):
        guard.buckets[bucket] = -1
    count: Any
    for entry, count in enumerate(step.num_new_blocks.flat):
        if count == 0:
            continue
        index, group = divmod(entry, len(owners.spans))
        if not owners.spans[group]:
            continue
        guard.is_suspect[index] = True
        needed, written, length = _columns(step, state, index, group)
        end = min(needed + 1, written) if owners.num_states[group] else context_len(step, index) // owners.spans[group]
        if owners.prefix_replay_tokens and owners.sliding_windows[group]:  # A recompute reads nothing before it.
            needed = end
        for added in range(count):
            source, column = scratch.sources[group, index] + added, length - count + added
            block = step.new_block_ids[source]
            if block == owners.null_block:
                if needed <= column < end:
                    _report(guard, NULL_BLOCK, index, group, column, block, _NOBODY)
                continue
            bucket, head = first_bucket(block, bits), first_holder(owners, block)
            guard.new_blocks[source, _NEXT_NEW], guard.new_blocks[source, _ENTRY] = guard.buckets[bucket], entry
            guard.buckets[bucket] = source
            holder = place_of(state.block_ids, head)[1] if head else 0
            if head and scratch.status[holder] == LISTED:
                guard.is_suspect[guard.index_of[holder]] = True
    return bits


@kernel
def _check_copy(
    step: Delta, copies: Int32Grid, state: StateArrays, scratch: Scratch, guard: GuardScratch, index: int, group: int
) -> None:
    """A request that arrives in mid-block goes on in a block of its own, so the tokens before must be copied there."""
    owners, row, context = state.owners, step.rows[index], context_len(step, index)
    if not owners.needs_copies or context % owners.spans[group] == 0:
        return
    column, (_, written, length) = context // owners.spans[group], _columns(step, state, index, group)
    if column != written or column >= length:
        return
    block = block_at(step, state, scratch, group, index, column)
    # Streaming input goes on in its own block. A preempted request does not: that block is the prefix cache's by now.
    is_streamed = step.admission[index] == RESUMED and step.num_prompt_tokens[index] != state.num_prompt_tokens[row]
    is_filled = is_streamed and column < state.num_blocks[group, row] and state.block_ids[group, row, column] == block
    for copy in range(len(copies)):
        is_filled |= copies[copy, 1] == block
    if not is_filled:
        _report(guard, MISSING_COPY, index, group, column, block, _NOBODY)


@kernel
def _check_writes(
    step: Delta, state: StateArrays, scratch: Scratch, guard: GuardScratch, bits: int, index: int, group: int
) -> None:
    owners, (_, written, length) = state.owners, _columns(step, state, index, group)
    context, span, num_states = context_len(step, index), owners.spans[group], owners.num_states[group]
    last = written + num_states - 1 if num_states else (context + step.num_scheduled_tokens[index] - 1) // span
    for column in range(written if num_states else context // span, length):
        block = block_at(step, state, scratch, group, index, column)
        if guard.num_reports[0] > _MAX_REPORTS:
            return
        if block == owners.null_block and column <= last:
            _report(guard, NULL_BLOCK, index, group, column, block, _NOBODY)
        if block == owners.null_block or column < written:
            continue
        _check_holders(step, state, scratch, guard, block, index, group, column)
        following = guard.buckets[first_bucket(block, bits)]
        while following >= 0:
            source, following = following, guard.new_blocks[following, _NEXT_NEW]
            if step.new_block_ids[source] != block:
                continue
            other, its_group = divmod(int(guard.new_blocks[source, _ENTRY]), len(owners.spans))
            its_column = source - scratch.sources[its_group, other]
            has_arrived = step.admission[other] != RUNNING
            its_column += 0 if has_arrived else state.num_blocks[its_group, step.rows[other]]
            # A prefix hit on the very tokens that are being written is rightful.
            is_hit = has_arrived and not num_states and (column + 1) * span <= write_floor(step, state, other)
            if not (its_group == group and its_column == column and (other == index or is_hit)):
                _judge(step, state, guard, block, index, other, its_group, its_column)


@kernel
def _check_holders(
    step: Delta,
    state: StateArrays,
    scratch: Scratch,
    guard: GuardScratch,
    block: int,
    writer: int,
    group: int,
    column: int,
) -> None:
    """Those that held the block before this step, and run in it. The writer's own entry is at `group` and `column`."""
    node = first_holder(state.owners, block)
    while node:
        its_group, row, its_column = place_of(state.block_ids, node)
        if state.block_ids[its_group, row, its_column] == block and scratch.status[row] == LISTED:
            holder = int(guard.index_of[row])
            if step.admission[holder] == RUNNING and not (
                holder == writer and (its_group, its_column) == (group, column)
            ):
                _judge(step, state, guard, block, writer, holder, its_group, its_column)
        node = int(state.owners.links[node, NEXT])


@kernel
def _judge(
    step: Delta, state: StateArrays, guard: GuardScratch, block: int, writer: int, holder: int, group: int, column: int
) -> None:
    """A block of a request in this step is overwritten. That is a fault if the request needs it."""
    (needed, written, _), is_state = _columns(step, state, holder, group), state.owners.num_states[group] > 0
    if column < needed or (is_state and needed < column < written):
        return
    kind = TWO_WRITERS if column >= written and writer >= 0 else OVERWRITTEN
    _report(
        guard,
        OWN_CONTEXT if holder == writer else SHARED_STATE if is_state else kind,
        holder,
        group,
        column,
        block,
        writer,
    )


@kernel
def _report(guard: GuardScratch, kind: int, victim: int, group: int, column: int, block: int, writer: int) -> None:
    """One fault for each victim and KV group is enough, and leaves room for the other victims."""
    guard.num_reports[0] += 1
    for earlier in range(guard.num_found[0]):
        if guard.found[earlier, 1] == victim and guard.found[earlier, 2] == group:
            return
    if guard.num_found[0] < len(guard.found):
        store((kind, victim, group, column, block, writer), address_of(guard.found[guard.num_found[0]]))
        guard.num_found[0] += 1


def read_faults(delta: Delta, state: RequestState, guard: GuardScratch) -> list[CacheFault]:
    """What `find_cache_faults` has just found. Two requests that write over each other make one fault."""
    faults, pairs = [], set()
    for kind, victim, group, column, block, writer in guard.found[: guard.num_found[0]].tolist():
        if (block, writer, victim) in pairs and victim != writer:
            continue
        pairs.add((block, victim, writer))
        writer_id, write_step = delta.req_ids[writer] if writer >= 0 else None, delta.number
        if writer == _MARKED:
            _, writer_id, write_step = state.mark_on(group, delta.rows.item(victim))
        place = group, block, column * state.config.tokens_per_block[group]
        faults.append(CacheFault(FAULT_KINDS[kind], delta.req_ids[victim], writer_id, *place, delta.number, write_step))
    return faults
