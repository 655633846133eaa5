"""Dense block tables for the last step's batch. They are made from the worker's own state, and never sent."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import Int32Grid, Int32s, Int64s
from slotwise.planner.compiler import compiled
from slotwise.planner.errors import StalePlanError, WireError
from slotwise.planner.kernel import Pinned, kernel, view
from slotwise.planner.requests.state import NUM_ROWS, RequestState, StateArrays
from slotwise.planner.requests.window import first_visible_column
from slotwise.planner.settings.fields import Settings


class _Table(NamedTuple):
    group: int
    block_size: int
    factor: int  # Kernel blocks in a block.
    sliding_window: int
    chunk_size: int
    pad: int
    entries: Int32Grid
    # What each row holds: the columns from `first` to `end` of the table with this serial, and elsewhere padding.
    serials: Int64s
    firsts: Int32s
    ends: Int32s


def table_shape(config: Settings, group: int, num_rows: int) -> tuple[int, int]:
    return num_rows, config.table_widths[group] * config.kv_groups[group].kernel_blocks_per_block


def pad_block(config: Settings, group: int) -> int:
    """The null block. Without one every block may be live, so padding is -1."""
    return -1 if config.null_block is None else config.null_block * config.kv_groups[group].kernel_blocks_per_block


def state_after(state: RequestState | None, step_number: int) -> RequestState:
    if state is None:
        raise StalePlanError("this plan is not attached to the blocks of a planner")
    if state.num_steps != step_number + 1:
        raise StalePlanError("a later step has changed the blocks: read block_table before planning the next step")
    return state


class DenseTable:
    """One KV group's table, in an array that starts as padding. Each `update` writes only what has changed."""

    def __init__(self, config: Settings, group: int, entries: Int32Grid) -> None:
        kv_group, num_rows = config.kv_groups[group], len(entries)
        self._table = Pinned(
            _Table(
                group=group,
                block_size=config.tokens_per_block[group],
                factor=kv_group.kernel_blocks_per_block,
                sliding_window=kv_group.sliding_window or 0,
                chunk_size=kv_group.attention_chunk_size or 0,
                pad=pad_block(config, group),
                entries=entries,
                serials=np.zeros(num_rows, np.int64),
                firsts=np.zeros(num_rows, np.int32),
                ends=np.zeros(num_rows, np.int32),
            )
        )
        self._state: RequestState | None = None
        self._update = compiled(update_table)

    def update(self, state: RequestState) -> None:
        if state is not self._state:  # Each planner counts its serials from 1.
            self._table.record.serials[:], self._state = 0, state
        if not self._update(self._table.address, state.pinned.address):
            raise WireError("has rows that this worker's tables do not", "plan")


def update_table(table_address: int, state_address: int) -> bool:
    table, state = view(_Table, table_address), view(StateArrays, state_address)
    num_rows, factor = state.counters[NUM_ROWS], table.factor
    if num_rows > len(table.entries):
        return False
    for row in range(len(table.entries)):
        fixed_row = serial = first = end = 0
        if row < num_rows:
            fixed_row = state.row_order[row]
            serial, end = state.table_serials[fixed_row], state.num_blocks[table.group, fixed_row]
            if end * factor > table.entries.shape[1]:
                return False
            context = state.context_lens[fixed_row]
            first = min(first_visible_column(context, table.sliding_window, table.chunk_size, table.block_size), end)
        old_first, old_end, is_same = table.firsts[row], table.ends[row], serial == table.serials[row]
        if is_same and first == old_first and end == old_end:
            continue
        entries, blocks = table.entries[row], state.block_ids[table.group, fixed_row]
        _pad(entries, old_first * factor, min(first, old_end) * factor, table.pad)
        _pad(entries, max(end, old_first) * factor, old_end * factor, table.pad)
        _expand(blocks, max(first, old_end) if is_same and first >= old_first else first, end, factor, entries)
        table.serials[row], table.firsts[row], table.ends[row] = serial, first, end
    return True


@kernel
def _pad(entries: Int32s, start: int, end: int, pad: int) -> None:
    for column in range(np.uint32(start), np.uint32(end)):  # Unsigned indices let the loop be vectorised.
        entries[column] = pad


@kernel
def _expand(blocks: Int32s, first: int, end: int, factor: int, kernel_blocks: Int32s) -> None:
    if factor == 1:
        for column in range(np.uint32(first), np.uint32(end)):
            kernel_blocks[column] = blocks[column]
    for part in range(factor if factor > 1 else 0):
        for column in range(first, end):
            kernel_blocks[column * factor + part] = blocks[column] * factor + part
