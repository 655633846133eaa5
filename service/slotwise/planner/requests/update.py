"""Taking a step into the state, once it has passed the checks. A worker's mirror runs this too."""

from typing import Any

from slotwise.planner.arrays import Int32Grid, Int32s
from slotwise.planner.kernel import guarded_kernel, kernel
from slotwise.planner.requests.delta import NEW, RESUMED, RUNNING, Delta, id_end, id_hash
from slotwise.planner.requests.ownership import (
    MAX_WRITER_BYTES,
    NEXT,
    NO_NODE,
    first_holder,
    first_needed,
    first_written,
    link,
    node_at,
    place_of,
    unlink,
)
from slotwise.planner.requests.state import NUM_ROWS, NUM_STEPS, NUM_TABLES, StateArrays, context_len, write_floor

_BY_COPY = -1


@guarded_kernel
def update_state(step: Delta, copies: Int32Grid, order: Int32s, state: StateArrays) -> None:
    owners, last_serial = state.owners, state.counters[NUM_TABLES]
    for row in step.finished_rows:
        _release(state, row)
        state.tracked[row] = False
    for index, row in enumerate(step.rows):
        if step.admission[index] == RESUMED:
            _release(state, row)
    # Copies come before the new blocks, so a request that gets a copy's destination in this step is not marked.
    for copy in range(len(copies)):
        _overwrite(state, copies[copy, 1], NO_NODE, _BY_COPY, last_serial)
    _take_counts(step, order, state)
    _take_blocks(step, state)
    for index, row in enumerate(step.rows):
        if owners.contested[row]:
            owners.contested[row] = _write(state, row, step.num_scheduled_tokens[index], last_serial)
    for group in range(len(owners.spans)):  # These requests have been judged, so their marks are spent.
        for row in step.rows:
            owners.marked_columns[group, row] = 0
    state.counters[NUM_ROWS] = len(order)
    state.counters[NUM_STEPS] += 1


@guarded_kernel
def _release(state: StateArrays, row: int) -> None:
    for group in range(len(state.num_blocks)):
        for column in range(state.num_blocks[group, row]):
            unlink(state.owners, node_at(state.block_ids, group, row, column), state.block_ids[group, row, column])
        state.num_blocks[group, row] = 0


@guarded_kernel
def _take_counts(step: Delta, order: Int32s, state: StateArrays) -> None:
    for seat in range(state.counters[NUM_ROWS]):
        state.num_draft_tokens[state.row_order[seat]] = 0
    id_start = 0
    for index, row in enumerate(step.rows):
        context, prompt, drafts = context_len(step, index), step.num_prompt_tokens[index], step.num_draft_tokens[index]
        outputs = max(step.num_output_tokens[index] - max(step.num_rejected_tokens[index], 0), 0)
        end = context + step.num_scheduled_tokens[index]
        # A row that reaches the end of its tokens samples one more, whether or not a later step says so.
        state.num_output_tokens[row] = max(outputs, end - drafts + 1 - prompt) if end >= prompt + outputs else outputs
        state.owners.write_floors[row] = write_floor(step, state, index)
        state.row_order[index] = step.rows[order[index]]
        state.num_prompt_tokens[row], state.context_lens[row], state.num_draft_tokens[row] = prompt, context, drafts
        if step.admission[index] != RUNNING:
            state.counters[NUM_TABLES] += 1
            state.tracked[row], state.table_serials[row] = True, state.counters[NUM_TABLES]
        if step.admission[index] == NEW:
            req_id = step.new_ids[id_start : id_end(step.new_ids, id_start)]
            for at, byte in enumerate(req_id):
                state.ids[row, at] = byte
            state.id_lens[row], state.id_hashes[row], id_start = (
                len(req_id),
                id_hash(req_id),
                id_start + len(req_id) + 1,
            )


@guarded_kernel
def _take_blocks(step: Delta, state: StateArrays) -> None:
    owners, source = state.owners, 0
    count: Any
    for entry, count in enumerate(step.num_new_blocks.flat):
        if count:
            index, group = divmod(entry, len(state.num_blocks))
            row = step.rows[index]
            for column in range(state.num_blocks[group, row], state.num_blocks[group, row] + count):
                block, source = step.new_block_ids[source], source + 1
                state.block_ids[group, row, column] = block
                if owners.spans[group] and block != owners.null_block:
                    link(owners, state.block_ids, node_at(state.block_ids, group, row, column), block)
            state.num_blocks[group, row] += count
            owners.contested[row] = True


@kernel
def _write(state: StateArrays, row: int, scheduled: int, last_serial: int) -> bool:
    """Mark the other holders of the blocks that a request writes. Returns whether it is still contested."""
    owners, is_contested = state.owners, False
    for group in range(len(owners.spans)):
        if not owners.spans[group]:
            continue
        length = state.num_blocks[group, row]
        first = first_written(owners, group, state.context_lens[row], scheduled, owners.write_floors[row], length)
        for column in range(first, length):
            block, node = state.block_ids[group, row, column], node_at(state.block_ids, group, row, column)
            _overwrite(state, block, node, row, last_serial)
            is_contested |= first_holder(owners, block) != node or owners.links[node, NEXT] != NO_NODE
    return is_contested


@guarded_kernel
def _overwrite(state: StateArrays, block: int, writer_node: int, writer_row: int, last_serial: int) -> None:
    """The other holders lose the block. Tables with a serial above `last_serial` have arrived in this step."""
    owners, following = state.owners, first_holder(state.owners, block)
    while following:
        node, following = following, int(owners.links[following, NEXT])
        if node == writer_node:
            continue
        group, row, column = place_of(state.block_ids, node)
        if state.block_ids[group, row, column] != block:
            continue
        context = state.context_lens[row]
        # A prefix hit on the very tokens that are being written is rightful.
        is_hit = (
            state.table_serials[row] > last_serial and (column + 1) * owners.spans[group] <= owners.write_floors[row]
        )
        if (
            is_hit
            and not owners.num_states[group]
            and writer_node == node_at(state.block_ids, group, writer_row, column)
        ):
            continue
        unlink(owners, node, block)
        if column >= max(owners.marked_columns[group, row], first_needed(owners, group, context, 0)):
            length = 0 if writer_row == _BY_COPY else min(state.id_lens[writer_row], MAX_WRITER_BYTES)
            owners.marked_columns[group, row], owners.writer_lens[group, row] = column + 1, length
            owners.marked_steps[group, row] = state.counters[NUM_STEPS]
            for at in range(length):
                owners.writer_ids[group, row, at] = state.ids[writer_row, at]
