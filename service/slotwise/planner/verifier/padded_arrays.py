"""A padded batch's arrays, entry by entry. Its shape is known to cover its requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.compare import require
from slotwise.planner.verifier.row import Row

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.layouts.padded.batch import PaddedBatch


def decode_block_size(config: Config) -> int:
    return config.kv_groups[0].kernel_block_size or config.kv_groups[0].block_size


def context_block_size(config: Config) -> int:
    return config.prompt_block_size or decode_block_size(config)


def blocks_holding(config: Config, row: Row, num_tokens: int, size: int) -> Sequence[int]:
    """The blocks of `size` tokens, which may be parts of the cache's, that hold a request's first tokens."""
    parts, count = config.kv_groups[0].block_size // size, -(-num_tokens // size)
    whole = row.tables[0][: -(-count // parts)]
    return whole if parts == 1 else [block * parts + part for block in whole for part in range(parts)][:count]


def context_blocks(config: Config, row: Row) -> Sequence[int]:
    return blocks_holding(config, row, row.positions.start, context_block_size(config))


def verify_prefill_arrays(config: Config, group: list[Row], batch: PaddedBatch) -> None:
    size, (num_rows, width, blocks_per_row) = context_block_size(config), batch.shape
    tokens = _TokenGrid(config, batch, position=-1)
    lists = _BlockLists(num_rows * blocks_per_row, block=-1, usage=0)
    logits: list[int] = []
    target: list[int] = []
    bonus: list[int] = []
    cell = entry = 0
    for request, row in enumerate(group):
        if not config.merged_prefill:
            cell, entry = request * width, request * blocks_per_row
        tokens.place(cell, request, row)
        blocks = context_blocks(config, row)
        lists.place(entry, blocks, request, row.positions.start, size)
        cell, entry = cell + row.scheduled, entry + len(blocks)

        count = len(range(max(row.positions.start, row.prompt - 1), row.positions.stop))
        if row.drafts or config.always_one_logit:
            count = max(count, 1 + row.drafts)
        logits += range(cell - count, cell)
        target += range(len(logits) - 1 - row.drafts, len(logits) - 1)
        bonus.append(len(logits) - 1 if count else -1)

    pads = [0] * (num_rows - len(group))
    lens = [row.scheduled for row in group] + pads, [row.positions.start for row in group] + pads
    _compare(config, group, batch, tokens, lists, lens, (logits, target, bonus))


def verify_decode_arrays(config: Config, group: list[Row], batch: PaddedBatch) -> None:
    size, (num_rows, _, num_entries) = decode_block_size(config), batch.shape
    scratch_block = config.num_blocks * config.kv_groups[0].block_size // size
    tokens = _TokenGrid(config, batch, position=0)
    lists = _BlockLists(num_entries, block=scratch_block, usage=1)
    rows_per_request = max(row.scheduled for row in group)
    target: list[int] = []
    bonus: list[int] = []
    entry = 0
    for request, row in enumerate(group):
        first = request * rows_per_request
        tokens.place(first, request, row)
        target += range(first, first + row.drafts)
        bonus.append(first + row.drafts)
        for reader, position in enumerate(row.positions, first):
            blocks = blocks_holding(config, row, position + 1, size)
            if not batch.contiguous:
                lists.place(entry, blocks, reader, position + 1, size)
                entry += len(blocks)
                continue
            for column, block in enumerate(blocks):
                if lists.groups[block] != -1:
                    raise VerificationError(f"request {row.id!r}: block_list: block {block} has another reader")
                lists.blocks[block], lists.groups[block] = block, reader
                lists.usage[block] = min(position + 1 - column * size, size)

    pad_rows = [row for row in range(num_rows) if tokens.groups[row] == -1]
    for count, pad_row in enumerate(pad_rows):
        tokens.slots[pad_row] = scratch_block * size + count % size
    is_real = [int(request != -1) for request in tokens.groups]
    logits = [index * real for index, real in enumerate(is_real)]
    _compare(config, group, batch, tokens, lists, (is_real, tokens.positions), (logits, target, bonus))


class _TokenGrid:
    """The per-token arrays as they should be, flattened. They start as padding."""

    def __init__(self, config: Config, batch: PaddedBatch, position: int) -> None:
        num_cells = batch.shape[0] * batch.shape[1]
        self._config = config
        self._fixed_rows = batch.idx_mapping.tolist()
        self.positions, self.indices = [position] * num_cells, [0] * num_cells
        self.groups, self.slots = [-1] * num_cells, [-1] * num_cells

    def place(self, first_cell: int, request: int, row: Row) -> None:
        size, table = self._config.kv_groups[0].block_size, row.tables[0]
        cells = slice(first_cell, first_cell + row.scheduled)
        first_index = self._fixed_rows[request] * self._config.max_model_len + row.positions.start
        self.positions[cells] = row.positions
        self.indices[cells] = range(first_index, first_index + row.scheduled)
        self.groups[cells] = [request] * row.scheduled
        self.slots[cells] = [table[position // size] * size + position % size for position in row.positions]


class _BlockLists:
    """The three parallel lists as they should be. They start as padding."""

    def __init__(self, length: int, block: int, usage: int) -> None:
        self.blocks, self.groups, self.usage = [block] * length, [-1] * length, [usage] * length

    def place(self, first_entry: int, blocks: Sequence[int], reader: int, num_tokens: int, size: int) -> None:
        entries = slice(first_entry, first_entry + len(blocks))
        self.blocks[entries] = blocks
        self.groups[entries] = [reader] * len(blocks)
        self.usage[entries] = [size] * (num_tokens // size) + [num_tokens % size] * (num_tokens % size > 0)


def _compare(
    config: Config,
    group: list[Row],
    batch: PaddedBatch,
    tokens: _TokenGrid,
    lists: _BlockLists,
    lens: tuple[list[int], list[int]],
    logits: tuple[list[int], list[int], list[int]],
) -> None:
    def compare(field: str, expected: list[int], dtype: str = "int32", grid: Any = None, owners: Any = ()) -> None:
        array = getattr(batch, field)
        require(array.dtype == dtype, f"{field}: has type {array.dtype}, not {dtype}")
        shape = grid or (len(expected),)
        require(array.shape == shape, f"{field}: has shape {array.shape}, not {shape}")
        found = array.ravel().tolist()
        if found != expected:
            at = next(at for at, value in enumerate(found) if value != expected[at])
            request = f"request {group[owners[at]].id!r}: " if owners and owners[at] >= 0 else ""
            raise VerificationError(f"{request}{field}: entry {at} is {found[at]}, not {expected[at]}")

    grid = tuple(batch.shape[:2])
    compare("token_groups", tokens.groups, "int32", grid, tokens.groups)
    compare("positions", tokens.positions, "int32", grid, tokens.groups)
    compare("token_indices", tokens.indices, "int64", grid, tokens.groups)
    compare("slot_mapping", tokens.slots, config.slot_dtype, (1, *grid), tokens.groups)
    compare("block_list", lists.blocks)
    compare("block_groups", lists.groups)
    compare("block_usage", lists.usage)
    names = "query_lens", "context_lens", "logits_indices", "target_logits_indices", "bonus_logits_indices"
    for name, expected in zip(names, (*lens, *logits), strict=True):
        compare(name, expected)
