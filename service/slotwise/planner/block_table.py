"""Dense block tables, gathered from the fixed rows on the worker's side."""

import numpy as np

from slotwise.planner.arrays import Int32s
from slotwise.planner.batch import FlatBatch
from slotwise.planner.config import Config
from slotwise.planner.errors import StalePlanError, WireError
from slotwise.planner.kernel import entry_point, kernel
from slotwise.planner.state import RequestState, StateArrays
from slotwise.planner.window import first_visible_column


def table_shape(config: Config, group: int, num_rows: int) -> tuple[int, int]:
    return num_rows, config.table_widths[group] * config.kv_groups[group].kernel_blocks_per_block


def pad_block(config: Config, group: int) -> int:
    """The null block. Without one every block may be live, so padding is -1."""
    return -1 if config.null_block is None else config.null_block * config.kv_groups[group].kernel_blocks_per_block


class BlockTables:
    """The block tables as one step left them."""

    def __init__(self, state: RequestState, num_steps: int) -> None:
        self.config = state.config
        self._state = state
        self._num_steps = num_steps

    def gather(self, batch: FlatBatch) -> tuple[Int32s, ...]:
        config, num_rows = self.config, batch.num_reqs_after_padding
        tables = []
        for group in range(len(config.kv_groups)):
            tables.append(np.full(table_shape(config, group, num_rows), pad_block(config, group), np.int32))
            # A copy, because a second, read-only array type would be compiled in mid-step.
            DenseTable(config, group, tables[group]).fill(self.current(), batch, batch.idx_mapping.copy())
        return tuple(tables)

    def current(self) -> StateArrays:
        if self._state.num_steps != self._num_steps:
            raise StalePlanError("a later step has changed the blocks: read block_table before planning the next step")
        return self._state.arrays


class DenseTable:
    """One KV group's table, in an array that starts as padding and may be filled again and again."""

    def __init__(self, config: Config, group: int, array: Int32s) -> None:
        kv_group = config.kv_groups[group]
        self._window = kv_group.sliding_window or 0, kv_group.attention_chunk_size or 0
        num_filled = np.zeros(len(array), np.int32)  # Past this, each row is padding already.
        block_size, factor = config.tokens_per_block[group], kv_group.kernel_blocks_per_block
        self._arguments = group, block_size, factor, *self._window, pad_block(config, group), array, num_filled

    def fill(self, state: StateArrays, batch: FlatBatch, idx_mapping: Int32s) -> None:
        context_lens = batch._context_lens().copy() if any(self._window) else idx_mapping  # Else unused.
        if not _gather(state.block_ids, state.num_blocks, idx_mapping, context_lens, *self._arguments):
            raise WireError("names rows that this worker's tables do not have", "plan")


@entry_point
def _gather(
    block_ids: Int32s,
    num_blocks: Int32s,
    idx_mapping: Int32s,
    context_lens: Int32s,
    group: int,
    block_size: int,
    factor: int,
    sliding_window: int,
    chunk_size: int,
    pad: int,
    table: Int32s,
    num_filled: Int32s,
) -> bool:
    """The rows come on the sidecar's word, so each is checked. The loops over blocks then need no checks."""
    if not len(idx_mapping) <= min(len(table), len(context_lens)):
        return False
    for row in range(len(table)):
        first = end = 0
        if row < len(idx_mapping):
            fixed_row = idx_mapping[row]
            if not 0 <= fixed_row < num_blocks.shape[1] or num_blocks[group, fixed_row] * factor > table.shape[1]:
                return False
            end = num_blocks[group, fixed_row]
            first = min(first_visible_column(context_lens[row], sliding_window, chunk_size, block_size), end)
            _expand(block_ids[group, fixed_row], first, end, factor, table[row])
        for column in range(first * factor):
            table[row, column] = pad
        for column in range(end * factor, num_filled[row]):
            table[row, column] = pad
        num_filled[row] = end * factor
    return True


@kernel
def _expand(blocks: Int32s, first: int, end: int, factor: int, kernel_blocks: Int32s) -> None:
    if factor == 1:
        for column in range(np.uint32(first), np.uint32(end)):  # Unsigned indices let the loop be vectorised.
            kernel_blocks[column] = blocks[column]
    for part in range(factor if factor > 1 else 0):
        for column in range(first, end):
            kernel_blocks[column * factor + part] = blocks[column] * factor + part
