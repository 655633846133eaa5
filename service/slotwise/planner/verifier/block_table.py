"""A flat batch's dense block tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from slotwise.planner.errors import StalePlanError, VerificationError
from slotwise.planner.verifier.compare import equal, require
from slotwise.planner.verifier.row import Row, oldest_position, tokens_per_block

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.layouts.flat.batch import FlatBatch


def verify_block_tables(config: Config, rows: list[Row], batch: FlatBatch) -> None:
    try:
        tables = batch.block_table
    except StalePlanError:  # The tables are not in a plan's bytes. Only a planner's latest plan can gather them.
        return
    require(len(tables) == len(config.kv_groups), "block_table: needs one array per KV group")
    for group, table in enumerate(tables):
        _verify_table(config, group, rows, batch.num_reqs_after_padding, table)


def _verify_table(config: Config, group: int, rows: list[Row], num_rows: int, table: Any) -> None:
    kv_group, field, span = config.kv_groups[group], f"block_table[{group}]", tokens_per_block(config, group)
    parts = kv_group.block_size // (kv_group.kernel_block_size or kv_group.block_size)
    pad = -1 if config.null_block is None else config.null_block * parts
    shape = num_rows, config.table_widths[group] * parts
    require(table.dtype == "int32", f"{field}: has type {table.dtype}, not int32")
    require(table.shape == shape, f"{field}: has shape {table.shape}, not {shape}")

    # Most of a table is padding, which is too wide for a loop, so the array compares that part itself.
    stray = table != pad
    for number, row in enumerate(rows):
        first = oldest_position(kv_group, row.positions.start) // span
        expected = list(row.tables[group][first:])
        if parts > 1:
            expected = [block * parts + part for block in expected for part in range(parts)]
        live = slice(first * parts, first * parts + len(expected))
        if (found := table[number, live].tolist()) != expected:
            hidden = [pad] * live.start
            equal(f"request {row.id!r}: {field}", hidden + found, hidden + expected)
        stray[number, live] = False
    if stray.any():
        number, column = divmod(int(stray.argmax()), shape[1])
        owner = f"request {rows[number].id!r}: {field}" if number < len(rows) else f"{field}: padding row {number}"
        raise VerificationError(f"{owner}: entry {column} is {table[number, column]}, not {pad}")
