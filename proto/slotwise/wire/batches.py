"""The packed bytes of a plan's batches. The widest types come first, so that each array is aligned."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from slotwise.planner.arrays import BOOL, INT32, INT64, UINT8
from slotwise.planner.batch import BATCH_PHASES, BUCKET_MISSES, REASONS, AttentionBytes, Batch, FlatBatch, PaddedBatch
from slotwise.planner.config import Config
from slotwise.planner.delta import Delta
from slotwise.planner.errors import WireError
from slotwise.planner.sharded_batch import (
    ASCEND_ARRAYS,
    ATTENTION_STATES,
    SLOT_LAYOUTS,
    AscendBatch,
    ShardedBatch,
    ascend_shapes,
)
from slotwise.planner.step import GRAPH_MODES
from slotwise.wire.reader import Reader, gap

if TYPE_CHECKING:
    from slotwise.planner.block_table import BlockTables

# Tag; mode, reason (0 for none); requests, padded requests, tokens, padded tokens, drafts; 4 bytes unused.
FLAT_BATCH = struct.Struct("<8s7I4x")
# Tag; attention bytes; mode, reason, phase, miss (0 for none), contiguous, over budget; requests, tokens, drafts,
# logits; the shape; the need.
_PADDED_BATCH = struct.Struct("<8s4Q16I")
# Tag; attention state, the backend's, slot layout; decodes, decode tokens, local lengths, rows of all heads; 4 unused.
_ASCEND_PART = struct.Struct("<8s7I4x")
FLAT_BATCH_TAG, _PADDED_BATCH_TAG, _ASCEND_PART_TAG = b"sw1flat.", b"sw1padd.", b"sw1ascd."
REASON_CODES, _MISSES = (None, *REASONS), (None, *BUCKET_MISSES)


def batch_parts(batch: Batch) -> list[Any]:
    if isinstance(batch, PaddedBatch):
        return _padded_batch_parts(batch)
    parts = _flat_batch_parts(batch)
    if isinstance(batch, ShardedBatch):
        parts += batch.local_seq_lens, gap(batch.local_seq_lens.nbytes)
    return parts + _ascend_parts(batch) if isinstance(batch, AscendBatch) else parts


def read_batch(reader: Reader, config: Config, delta: Delta, tables: BlockTables | None) -> Batch:
    if config.layout == "padded":
        return _read_padded_batch(reader, config, delta)
    fields = read_flat_fields(reader, config)
    if not config.uses_acl and config.dcp_size == 1:
        return FlatBatch(delta.req_ids, **fields, _tables=tables)
    fields["local_seq_lens"] = reader.array(INT32, len(fields["seq_lens"]))
    reader.align()
    if not config.uses_acl:
        return ShardedBatch(delta.req_ids, **fields, _tables=tables)
    return AscendBatch(delta.req_ids, **fields, **_read_ascend_fields(reader, config, fields), _tables=tables)


def _flat_batch_parts(batch: FlatBatch) -> list[Any]:
    num_reqs = batch.num_reqs
    header = FLAT_BATCH.pack(
        FLAT_BATCH_TAG,
        GRAPH_MODES.index(batch.graph_mode),
        REASON_CODES.index(batch.reason),
        num_reqs,
        batch.num_reqs_after_padding,
        batch.num_tokens,
        batch.num_tokens_after_padding,
        len(batch.target_logits_indices),
    )
    return [
        header,
        batch.positions,
        batch.token_indices,
        batch.logits_indices,
        batch.target_logits_indices,
        batch.bonus_logits_indices,
        batch.slot_mapping,
        batch.query_start_loc,
        batch.seq_lens,
        batch.step_indices,
        batch.idx_mapping,
        batch.phases,
        batch.discard_mask,
        # All else is a multiple of 8 bytes: query_start_loc has one entry more than seq_lens.
        gap(batch.slot_mapping.nbytes + 4 + 2 * num_reqs),
    ]


def read_flat_fields(reader: Reader, config: Config) -> dict[str, Any]:
    mode, reason, num_reqs, padded_reqs, num_tokens, padded_tokens, drafts = reader.header(FLAT_BATCH, FLAT_BATCH_TAG)
    if padded_reqs < num_reqs:
        raise WireError("is garbled: it pads its requests to fewer", "plan")
    slot_dtype, num_groups = np.dtype(config.slot_dtype), len(config.kv_groups)
    num_slots = config.pcp_size * padded_tokens
    fields = {
        "graph_mode": reader.choice(GRAPH_MODES, mode),
        "reason": reader.choice(REASON_CODES, reason),
        "num_tokens": num_tokens,
        "positions": reader.array(INT64, padded_tokens),
        "token_indices": reader.array(INT64, padded_tokens),
        "logits_indices": reader.array(INT64, num_reqs + drafts),
        "target_logits_indices": reader.array(INT64, drafts),
        "bonus_logits_indices": reader.array(INT64, num_reqs),
        "slot_mapping": reader.array(slot_dtype, num_groups * num_slots).reshape(num_groups, num_slots),
        "query_start_loc": reader.array(INT32, padded_reqs + 1),
        "seq_lens": reader.array(INT32, padded_reqs),
        "step_indices": reader.array(INT32, num_reqs),
        "idx_mapping": reader.array(INT32, num_reqs),
        "phases": reader.array(UINT8, num_reqs),
        "discard_mask": reader.array(BOOL, num_reqs),
    }
    reader.align()
    return fields


def _ascend_parts(batch: AscendBatch) -> list[Any]:
    header = _ASCEND_PART.pack(
        _ASCEND_PART_TAG,
        ATTENTION_STATES.index(batch.attention_state),
        ATTENTION_STATES.index(batch.backend_attention_state),
        SLOT_LAYOUTS.index(batch.slot_layout),
        batch.num_decodes,
        batch.num_decode_tokens,
        len(batch.local_kv_rows),
        len(batch.q_head_idx),
    )
    arrays = [getattr(batch, name) for name in ASCEND_ARRAYS]
    return [header, *arrays, gap(sum(array.nbytes for array in arrays))]


def _read_ascend_fields(reader: Reader, config: Config, flat: dict[str, Any]) -> dict[str, Any]:
    state, backend_state, layout, num_decodes, num_decode_tokens, num_lens, heads = reader.header(
        _ASCEND_PART, _ASCEND_PART_TAG
    )
    fields = {
        "attention_state": reader.choice(ATTENTION_STATES, state),
        "backend_attention_state": reader.choice(ATTENTION_STATES, backend_state),
        "slot_layout": reader.choice(SLOT_LAYOUTS, layout),
        "num_decodes": num_decodes,
        "num_decode_tokens": num_decode_tokens,
    }
    shapes = ascend_shapes(
        config, len(flat["idx_mapping"]), flat["num_tokens"], len(flat["positions"]), num_lens, heads
    )
    for name, shape in zip(ASCEND_ARRAYS, shapes, strict=True):
        fields[name] = reader.array(BOOL if name == "unpad_mask" else INT32, math.prod(shape)).reshape(shape)
    reader.align()
    return fields


def _padded_batch_parts(batch: PaddedBatch) -> list[Any]:
    header = _PADDED_BATCH.pack(
        _PADDED_BATCH_TAG,
        *(batch.attention_bytes or (0, 0, 0, 0)),
        GRAPH_MODES.index(batch.graph_mode),
        REASON_CODES.index(batch.reason),
        BATCH_PHASES.index(batch.phase),
        _MISSES.index(batch.bucket_miss),
        batch.contiguous,
        batch.over_budget,
        batch.num_reqs,
        batch.num_tokens,
        len(batch.target_logits_indices),
        len(batch.logits_indices),
        *batch.shape,
        *batch.need,
    )
    arrays = [
        batch.token_indices,
        batch.slot_mapping,
        batch.positions,
        batch.token_groups,
        batch.query_lens,
        batch.context_lens,
        batch.block_list,
        batch.block_groups,
        batch.block_usage,
        batch.logits_indices,
        batch.target_logits_indices,
        batch.bonus_logits_indices,
        batch.step_indices,
        batch.idx_mapping,
        batch.phases,
        batch.discard_mask,
    ]
    return [header, *arrays, gap(sum(array.nbytes for array in arrays))]


def _read_padded_batch(reader: Reader, config: Config, delta: Delta) -> PaddedBatch:
    *header, needed_rows, needed_query, needed_blocks = reader.header(_PADDED_BATCH, _PADDED_BATCH_TAG)
    *header, num_reqs, num_tokens, drafts, logits, rows, query, blocks = header
    *memory, mode, reason, phase, miss, contiguous, over_budget = header
    is_decode = reader.choice(BATCH_PHASES, phase) == "decode"
    size, num_lens, num_entries = rows * query, max(rows, num_reqs), blocks if is_decode else rows * blocks
    batch = PaddedBatch(
        graph_mode=reader.choice(GRAPH_MODES, mode),
        reason=reader.choice(REASON_CODES, reason),
        phase=BATCH_PHASES[phase],
        need=(needed_rows, needed_query, needed_blocks),
        shape=(rows, query, blocks),
        contiguous=bool(contiguous),
        bucket_miss=reader.choice(_MISSES, miss),
        attention_bytes=AttentionBytes(*memory) if config.num_kv_heads and not is_decode else None,
        over_budget=bool(over_budget),
        num_tokens=num_tokens,
        token_indices=reader.array(INT64, size).reshape(rows, query),
        slot_mapping=reader.array(np.dtype(config.slot_dtype), size).reshape(1, rows, query),
        positions=reader.array(INT32, size).reshape(rows, query),
        token_groups=reader.array(INT32, size).reshape(rows, query),
        query_lens=reader.array(INT32, num_lens),
        context_lens=reader.array(INT32, num_lens),
        block_list=reader.array(INT32, num_entries),
        block_groups=reader.array(INT32, num_entries),
        block_usage=reader.array(INT32, num_entries),
        logits_indices=reader.array(INT32, logits),
        target_logits_indices=reader.array(INT32, drafts),
        bonus_logits_indices=reader.array(INT32, num_reqs),
        step_indices=reader.array(INT32, num_reqs),
        idx_mapping=reader.array(INT32, num_reqs),
        phases=reader.array(UINT8, num_reqs),
        discard_mask=reader.array(BOOL, num_reqs),
        _listed_ids=delta.req_ids,
        _block_size=config.kv_groups[0].block_size,
    )
    reader.align()
    return batch
