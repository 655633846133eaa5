"""Dense block tables, gathered from the fixed rows on the worker's side."""

from typing import Any

import numpy as np

from slotwise.planner.arrays import Int32s
from slotwise.planner.batch import FlatBatch
from slotwise.planner.config import Config
from slotwise.planner.errors import StalePlanError
from slotwise.planner.kernel import entry_point, guarded_kernel
from slotwise.planner.state import RequestState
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
            self.gather_into(batch, group, tables[group], np.zeros(num_rows, np.int32))
        return tuple(tables)

    def gather_into(self, batch: FlatBatch, group: int, table: Int32s, num_filled: Int32s) -> None:
        """Overwrite `table`, in whose rows all past `num_filled` is padding already, and update `num_filled`."""
        state = self._state
        if state.num_steps != self._num_steps:
            raise StalePlanError("a later step has changed the blocks: read block_table before planning the next step")
        kv_group = self.config.kv_groups[group]
        # Copies, because a second, read-only array type would be compiled in mid-step.
        idx_mapping = batch.idx_mapping.copy()
        _gather_rows(
            state.arrays.block_ids[group],
            state.arrays.num_blocks[group],
            idx_mapping,
            batch._context_lens().copy() if kv_group.sliding_window else idx_mapping,  # Unused without a window.
            kv_group.block_size * kv_group.num_shards(self.config.cp_size),
            kv_group.kernel_blocks_per_block,
            kv_group.sliding_window or 0,
            pad_block(self.config, group),
            table,
            num_filled,
        )


@entry_point
def _gather_rows(*arguments: Any) -> None:
    _gather(*arguments)


@guarded_kernel
def _gather(
    block_ids: Int32s,
    num_blocks: Int32s,
    idx_mapping: Int32s,
    context_lens: Int32s,
    block_size: int,
    factor: int,
    sliding_window: int,
    pad: int,
    table: Int32s,
    num_filled: Int32s,
) -> None:
    for row in range(len(num_filled)):
        first = end = 0
        if row < len(idx_mapping):
            end = num_blocks[idx_mapping[row]]
            first = min(first_visible_column(context_lens[row], sliding_window, block_size), end)
            _expand(block_ids[idx_mapping[row], first:end], factor, table[row, first * factor : end * factor])
        table[row, : first * factor] = pad
        table[row, end * factor : num_filled[row]] = pad
        num_filled[row] = end * factor


@guarded_kernel
def _expand(blocks: Int32s, factor: int, kernel_blocks: Int32s) -> None:
    for part in range(factor):
        for column in range(len(blocks)):
            kernel_blocks[column * factor + part] = blocks[column] * factor + part
