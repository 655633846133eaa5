"""The flat layout's batch, token by token."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.compare import equal, equal_array, require
from slotwise.planner.verifier.requests import verify_requests, written_slots
from slotwise.planner.verifier.row import PHASES, Row

if TYPE_CHECKING:
    from slotwise.planner.batch import FlatBatch
    from slotwise.planner.config import Config
    from slotwise.planner.kv_group import KVGroup
    from slotwise.planner.plan import Plan


def verify_flat(config: Config, rows: list[Row], batches: list[FlatBatch], plan: Plan) -> None:
    require(len(batches) == 1 or not (rows or batches), "batches: the flat layout has exactly one")
    for batch in batches:
        _verify_shape(config, rows, batch)
        verify_requests(config, rows, batch)
        _verify_rows(rows, batch)
        _verify_tokens(config, rows, batch)
        require(len(batch.slot_mapping) == len(config.kv_groups), "slot_mapping: needs one array per KV group")
        for group in range(len(config.kv_groups)):
            _verify_slots(config, group, rows, batch)
    _verify_counts(config, rows, plan)


def _verify_shape(config: Config, rows: list[Row], batch: FlatBatch) -> None:
    """The shape covers the need, and is a captured one or says why not."""
    size, mode, query_len = batch.num_tokens_after_padding, batch.graph_mode, 1 + config.num_spec_tokens
    require(batch.num_tokens <= size <= config.max_num_batched_tokens, f"shape: {size} tokens do not fit the step")

    decode_graph = mode == "FULL" and config.graph_mode != "FULL"
    padded_reqs = len(rows)
    if mode != "NONE":
        require(mode in config.graph_mode, f"graph_mode: {config.graph_mode} captures no {mode} graph")
        rounded = decode_graph or (config.graph_rule == "v1" and "FULL" in config.graph_mode)
        require(
            _is_captured(config, size, query_len if rounded else 1), f"shape: no graph of {size} tokens is captured"
        )
    if mode == "FULL":
        padded_reqs = size // query_len if decode_graph else min(size, config.max_num_seqs)
        require(padded_reqs <= config.max_num_seqs, f"shape: no decode graph of {size} tokens is captured")
    require(batch.num_reqs_after_padding == padded_reqs, f"seq_lens: needs {padded_reqs} rows")

    for row in rows if decode_graph else ():
        fits = row.phase != "prefill" and row.scheduled == query_len
        if config.graph_rule == "v2" and row.phase == "extend":
            fits = fits and row.scheduled == row.drafts + 1
        if not fits:
            raise VerificationError(f"request {row.id!r}: graph_mode: may not run in a decode graph")


def _is_captured(config: Config, size: int, multiple: int) -> bool:
    if size % multiple or size > max(config.capture_sizes, default=0):
        return False
    if any(size - multiple < captured <= size for captured in config.capture_sizes):
        return True
    # When every size rounds up past the largest, vLLM's V1 runner captures a single decode.
    usable = max(config.capture_sizes) // multiple * multiple
    return config.graph_rule == "v1" and size == multiple and min(config.capture_sizes) > usable


def _verify_rows(rows: list[Row], batch: FlatBatch) -> None:
    starts = [0]
    logits: list[int] = []
    target: list[int] = []
    bonus: list[int] = []
    for row in rows:
        starts.append(starts[-1] + row.scheduled)
        target += range(len(logits), len(logits) + row.drafts)
        logits += range(starts[-1] - row.drafts - 1, starts[-1])
        bonus.append(len(logits) - 1)
    num_pads = batch.num_reqs_after_padding - len(rows)

    equal_array("query_start_loc", batch.query_start_loc, "int32", starts + starts[-1:] * num_pads)
    equal_array("seq_lens", batch.seq_lens, "int32", [row.positions.stop for row in rows] + [0] * num_pads, rows)
    equal_array("logits_indices", batch.logits_indices, "int64", logits)
    equal_array("target_logits_indices", batch.target_logits_indices, "int64", target)
    equal_array("bonus_logits_indices", batch.bonus_logits_indices, "int64", bonus)


def _verify_tokens(config: Config, rows: list[Row], batch: FlatBatch) -> None:
    """Each token appears once, at its own position."""
    positions: list[int] = []
    token_indices: list[int] = []
    for row, fixed_row in zip(rows, batch.idx_mapping.tolist(), strict=True):
        positions += row.positions
        first = fixed_row * config.max_model_len + row.positions.start
        token_indices += range(first, first + row.scheduled)
    pads = [0] * (batch.num_tokens_after_padding - len(positions))
    equal_array("positions", batch.positions, "int64", positions + pads, rows, per_token=True)
    equal_array("token_indices", batch.token_indices, "int64", token_indices + pads, rows, per_token=True)


def _verify_slots(config: Config, group: int, rows: list[Row], batch: FlatBatch) -> None:
    """Each token is written to its own slot, and padding to none."""
    field = f"slot_mapping[{group}]"
    slots = [] if config.kv_groups[group].recurrent else written_slots(config, group, rows)
    slots += [-1] * (batch.num_tokens_after_padding - len(slots))
    equal_array(field, batch.slot_mapping[group], config.slot_dtype, slots, rows, per_token=True)


def _verify_counts(config: Config, rows: list[Row], plan: Plan) -> None:
    blocks: Counter[str] = Counter()
    for row in rows:
        for group in config.kv_groups:
            blocks[row.phase] += _blocks_read(group, row)
    equal("counts.kv_blocks", list(plan.counts.kv_blocks), [blocks[phase] for phase in PHASES])
    padding = sum(batch.num_tokens_after_padding - batch.num_tokens for batch in plan.batches)
    by_cause = plan.counts.padding_tokens
    require(sum(by_cause) == padding and min(by_cause) >= 0, f"counts.padding_tokens: should add up to {padding}")


def _blocks_read(group: KVGroup, row: Row) -> int:
    if group.recurrent:
        return 0
    oldest = max(row.positions.start - group.sliding_window + 1, 0) if group.sliding_window else 0
    return row.positions[-1] // group.block_size - oldest // group.block_size + 1
