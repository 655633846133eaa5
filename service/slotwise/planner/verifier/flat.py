"""The flat layout's batch, token by token."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from slotwise.planner.verifier.ascend import verify_ascend
from slotwise.planner.verifier.block_table import verify_block_tables
from slotwise.planner.verifier.compare import equal, equal_array, require
from slotwise.planner.verifier.graph import verify_shape
from slotwise.planner.verifier.requests import stored_on, verify_requests, written_slots
from slotwise.planner.verifier.row import PHASES, Row, oldest_position
from slotwise.planner.verifier.split import Split

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.layouts.flat.batch import FlatBatch
    from slotwise.planner.plan import Plan
    from slotwise.planner.settings.kv_group import KVGroup


def verify_flat(config: Config, rows: list[Row], batches: list[FlatBatch], plan: Plan) -> None:
    require(len(batches) == 1 or not (rows or batches), "batches: the flat layout has exactly one")
    for batch in batches:
        verify_requests(config, rows, batch)
        split = Split(config, rows)
        require(batch.num_tokens == split.starts[-1], "num_tokens: is not the number scheduled")
        verify_shape(config, rows, batch)
        _verify_rows(config, split, batch)
        _verify_tokens(config, split, batch)
        require(len(batch.slot_mapping) == len(config.kv_groups), "slot_mapping: needs one array per KV group")
        for group in range(len(config.kv_groups)):
            _verify_slots(config, group, split, batch)
        if config.uses_acl:
            verify_ascend(config, split, batch, plan)
        verify_block_tables(config, rows, batch)
    _verify_counts(config, rows, plan)


def _verify_rows(config: Config, split: Split, batch: FlatBatch) -> None:
    rows, starts = split.rows, split.starts
    logits: list[int] = []
    target: list[int] = []
    bonus: list[int] = []
    for row, start in zip(rows, starts, strict=False):
        end = config.pcp_size * start + row.scheduled
        target += range(len(logits), len(logits) + row.drafts)
        logits += range(end - row.drafts - 1, end)
        bonus.append(len(logits) - 1)
    num_pads = batch.num_reqs_after_padding - len(rows)
    # In an ACL graph, the padding requests share the padding tokens.
    per_pad = (batch.num_tokens_after_padding - starts[-1]) // max(num_pads, 1) if config.uses_acl else 0
    pad_starts = [starts[-1] + per_pad * (1 + pad) for pad in range(num_pads)]
    seq_lens = [row.positions.stop for row in rows] + [0] * num_pads

    equal_array("query_start_loc", batch.query_start_loc, "int32", starts + pad_starts)
    equal_array("seq_lens", batch.seq_lens, "int32", seq_lens, rows)
    equal_array("logits_indices", batch.logits_indices, "int64", logits)
    equal_array("target_logits_indices", batch.target_logits_indices, "int64", target)
    equal_array("bonus_logits_indices", batch.bonus_logits_indices, "int64", bonus)
    if config.uses_acl or config.dcp_size > 1:
        require(hasattr(batch, "local_seq_lens"), "local_seq_lens: is missing")
        local = [stored_on(config, config.pcp_rank * config.dcp_size + config.dcp_rank, each) for each in seq_lens]
        equal_array("local_seq_lens", getattr(batch, "local_seq_lens", None), "int32", local, rows)


def _verify_tokens(config: Config, split: Split, batch: FlatBatch) -> None:
    """Each token appears once, at its own position."""
    positions: list[int] = []
    token_indices: list[int] = []
    for number, fixed_row in enumerate(batch.idx_mapping.tolist()):
        row = split.rows[number]
        first = fixed_row * config.max_model_len + row.positions.start
        for offsets in split.offsets(number, config.pcp_rank):
            positions += range(row.positions.start + offsets.start, row.positions.start + offsets.stop)
            real = range(first + offsets.start, first + min(offsets.stop, row.scheduled))
            token_indices += [*real, *[0] * (len(offsets) - len(real))]
    pads = [0] * (batch.num_tokens_after_padding - len(positions))
    equal_array("positions", batch.positions, "int64", positions + pads, split.rows, split.lens)
    equal_array("token_indices", batch.token_indices, "int64", token_indices + pads, split.rows, split.lens)


def _verify_slots(config: Config, group: int, split: Split, batch: FlatBatch) -> None:
    """Each token is written to its own slot if this rank stores it, and padding to none."""
    slots = [] if config.kv_groups[group].recurrent else written_slots(config, group, split.rows)
    lens = [config.pcp_size * length for length in split.lens]
    if config.pcp_size > 1 and slots:
        real = iter(slots)
        slots = [next(real) if is_real else -1 for is_real in split.unpad_mask()]
        if config.mla:
            decodes = slice(config.pcp_size * split.num_decode_tokens)
            kept = slots[decodes][:: config.pcp_size]
            slots[decodes] = kept + [-1] * (decodes.stop - len(kept))
            lens[: split.num_decodes] = split.lens[: split.num_decodes]
            lens[max(split.num_decodes - 1, 0)] += decodes.stop - len(kept)
    slots += [-1] * (config.pcp_size * batch.num_tokens_after_padding - len(slots))
    equal_array(f"slot_mapping[{group}]", batch.slot_mapping[group], config.slot_dtype, slots, split.rows, lens)


def _verify_counts(config: Config, rows: list[Row], plan: Plan) -> None:
    blocks: Counter[str] = Counter()
    for row in rows:
        for group in config.kv_groups:
            blocks[row.phase] += _blocks_read(group, config.pcp_size * config.dcp_size, row)
    equal("counts.kv_blocks", list(plan.counts.kv_blocks), [blocks[phase] for phase in PHASES])
    padded = config.pcp_size * sum(batch.num_tokens_after_padding for batch in plan.batches)
    padding = padded - sum(row.scheduled for row in rows)
    by_cause = plan.counts.padding_tokens
    require(sum(by_cause) == padding and min(by_cause) >= 0, f"counts.padding_tokens: should add up to {padding}")


def _blocks_read(group: KVGroup, cp_size: int, row: Row) -> int:
    if group.recurrent:
        return 0
    oldest = oldest_position(group, row.positions.start)
    span = group.block_size * (cp_size if group.sharded else 1)
    return row.positions[-1] // span - oldest // span + 1
