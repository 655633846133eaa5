"""The padded layout's batches: who runs with whom and when, and in which shape."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from slotwise.planner.verifier.compare import equal, require
from slotwise.planner.verifier.padded_arrays import (
    blocks_holding,
    context_block_size,
    context_blocks,
    decode_block_size,
    verify_decode_arrays,
    verify_prefill_arrays,
)
from slotwise.planner.verifier.padded_shape import verify_shape
from slotwise.planner.verifier.requests import verify_requests, written_slots
from slotwise.planner.verifier.row import PHASES, Row

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.layouts.padded.batch import PaddedBatch
    from slotwise.planner.plan import Plan


def verify_padded(config: Config, rows: list[Row], batches: list[PaddedBatch], plan: Plan) -> None:
    launched = [index for batch in batches for index in batch.step_indices.tolist()]
    require(sorted(launched) == list(range(len(rows))), "batches: a request is missing or runs twice")
    fixed_rows = [row for batch in batches for row in batch.idx_mapping.tolist()]
    require(len(set(fixed_rows)) == len(rows), "idx_mapping: each request needs a fixed row of its own")
    require(all(batch.phase == "prefill" for batch in batches[:-1]), "batches: only the last may be a decode")
    written_slots(config, 0, rows)

    by_index = {row.listed_at: row for row in rows}
    groups = [[by_index[index] for index in batch.step_indices.tolist()] for batch in batches]
    _verify_launch_order(config, groups, batches)
    for group, batch in zip(groups, batches, strict=True):
        require(bool(group), "batches: one has no request")
        verify_requests(config, group, batch)
        equal("num_tokens", [batch.num_tokens], [sum(row.scheduled for row in group)])
        if batch.phase == "decode":
            decodes = set(group)
            require(group == [row for row in rows if row in decodes], "req_ids: the decodes are not in row order")
            need = _decode_need(config, group, batch)
        else:
            need = _prefill_need(config, group, batch)
        verify_shape(config, need, group, batch)
        _verify_graph(config, batch)
        _verify_memory(config, batch)
        (verify_decode_arrays if batch.phase == "decode" else verify_prefill_arrays)(config, group, batch)
    _verify_counts(config, batches, plan)


def _verify_launch_order(config: Config, groups: list[list[Row]], batches: list[PaddedBatch]) -> None:
    """A prefill runs after whoever writes its context, and only such a write takes a decode out of its batch."""
    size = config.kv_groups[0].block_size
    writes: dict[int, list[tuple[int, int, Row]]] = {}
    for launch, group in enumerate(groups):
        for row in group:
            for column in range(row.positions.start // size, row.positions[-1] // size + 1):
                first_offset = max(row.positions.start - column * size, 0)
                writes.setdefault(row.tables[0][column], []).append((first_offset, launch, row))

    awaited = set()
    prefills = [(at, row) for at, group in enumerate(groups) if batches[at].phase == "prefill" for row in group]
    for launch, row in prefills:
        for column, block in enumerate(blocks_holding(config, row, row.positions.start, size)):
            for first_offset, written_at, writer in writes.get(block, ()):
                if writer is not row and column * size + first_offset < row.positions.start:
                    require(written_at < launch, f"request {row.id!r}: batches: reads block {block} before its write")
                    awaited.add(writer)
    for _, row in prefills:
        require(not row.fits_decode_pass or row in awaited, f"request {row.id!r}: phase: belongs in the decode batch")


def _prefill_need(config: Config, group: list[Row], batch: PaddedBatch) -> tuple[int, int, int]:
    queries, blocks = [row.scheduled for row in group], [len(context_blocks(config, row)) for row in group]
    require(not batch.contiguous, "contiguous: a prefill never is")
    if len(group) > 1:
        rows, query, _ = batch.shape
        is_cheapest = config.prefill_grouping == "cheapest"
        require(rows <= config.max_prefill_batch_size, f"shape: {rows} rows are above max_prefill_batch_size")
        require(rows * query <= config.max_num_batched_tokens, "shape: a group is padded past the token budget")
        require(not batch.over_budget, "over_budget: only a single request may be")
        is_warmed = batch.bucket_miss is None or not config.prompt_buckets
        require(not is_cheapest or is_warmed, "bucket_miss: cheapest groups only on warmed shapes")
        may_share_context = is_cheapest and config.prefill_memory_budget is not None
        require(may_share_context or not any(blocks), "batches: a request with context must run alone")
    return (1, sum(queries), sum(blocks)) if config.merged_prefill else (len(group), max(queries), max(blocks))


def _decode_need(config: Config, group: list[Row], batch: PaddedBatch) -> tuple[int, int, int]:
    for row in group:
        require(row.fits_decode_pass, f"request {row.id!r}: phase: may not run as a decode")
    size, rows_per_request = decode_block_size(config), max(row.scheduled for row in group)
    equal("contiguous", [batch.contiguous], [config.contiguous_pa and rows_per_request == 1])
    if batch.contiguous:
        blocks = 1 + max(max(blocks_holding(config, row, row.positions.stop, size)) for row in group)
    else:
        blocks = sum(position // size + 1 for row in group for position in row.positions)
    return len(group) * rows_per_request, 1, blocks


def _verify_graph(config: Config, batch: PaddedBatch) -> None:
    rows, query, blocks = batch.shape
    limit = config.max_cudagraph_capture_size
    if config.graph_bypass == "with_context":
        keys = query + blocks * context_block_size(config)
        bypass = batch.phase == "prefill" and rows * keys > (limit or config.max_num_batched_tokens)
    else:
        bypass = limit is not None and rows * query > limit
    equal("graph_mode", [batch.graph_mode], ["NONE" if bypass or config.graph_mode == "NONE" else "FULL"])


def _verify_memory(config: Config, batch: PaddedBatch) -> None:
    rows, query, blocks = batch.shape
    expected = []
    if config.num_kv_heads and config.head_size and batch.phase == "prefill":
        context = blocks * context_block_size(config)
        bias = rows * query * (context + query)
        kv_copies = [2 * rows * keys * config.num_kv_heads * config.head_size for keys in (context, context + query)]
        elements = [
            0 if config.fused_attention and not context and not config.merged_prefill else bias,
            *(kv_copies if context else [0, 0]),
            0 if config.fused_attention else bias * (config.num_heads or 0),
        ]
        expected = [min(count * config.dtype_bytes, 2**63 - 1) for count in elements]
    equal("attention_bytes", list(batch.attention_bytes or ()), expected)
    budget = config.prefill_memory_budget
    equal("over_budget", [batch.over_budget], [budget is not None and sum(expected) > budget])


def _verify_counts(config: Config, batches: list[PaddedBatch], plan: Plan) -> None:
    """Counted from the arrays, which have been verified."""
    tokens: Counter[str] = Counter()
    blocks: Counter[str] = Counter()
    padding_blocks: Counter[str] = Counter()
    for batch in batches:
        rows, query, _ = batch.shape
        num_pads = batch.block_groups.tolist().count(-1)
        num_real = len(batch.block_groups) - num_pads
        phase = "extend" if batch.phase == "prefill" and num_real else batch.phase
        blocks[phase] += num_real
        padding_blocks[phase] += num_pads
        used_rows = batch.num_tokens if batch.phase == "decode" else 1 if config.merged_prefill else batch.num_reqs
        tokens["query"] += used_rows * query - batch.num_tokens
        tokens[batch.phase] += (rows - used_rows) * query
    counts = plan.counts
    equal("counts.kv_blocks", list(counts.kv_blocks), [blocks[phase] for phase in PHASES])
    equal("counts.padding_tokens", list(counts.padding_tokens), [tokens["query"], tokens["prefill"], tokens["decode"]])
    found = list(getattr(counts, "padding_kv_blocks", ()))
    equal("counts.padding_kv_blocks", found, [padding_blocks[phase] for phase in PHASES])
