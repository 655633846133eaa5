"""The packed bytes of steps, plans and snapshots: a header of sizes, then little-endian arrays end to end.

Every array's length follows from the header, so a buffer of the right size cannot hold arrays that disagree.
docs/protocol.md has the layouts.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.arrays import BOOL, INT32, INT64, UINT8
from slotwise.planner.config import Config
from slotwise.planner.delta import NEW, Columns, Delta, Snapshot
from slotwise.planner.errors import WireError
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.plan import REASONS, Counts, FlatBatch, Plan
from slotwise.planner.step import GRAPH_MODES, Agreed

if TYPE_CHECKING:
    from slotwise.planner.block_table import BlockTables

# Tag, step number; requests, block ids, finished, bytes of ids; agreed tokens (0 for none), agreed mode.
_STEP = struct.Struct("<8sQ6I")
# Tag, steps so far; requests, block ids, rows of the last batch, bytes of ids.
_SNAPSHOT = struct.Struct("<8sQ4I")
# Tag, step number; tokens by phase, KV blocks by phase, padding by cause; requests, swaps, regions, batches.
_PLAN = struct.Struct("<8sQ8Q4I")
# Tag; mode, reason (0 for none); requests, padded requests, tokens, padded tokens, drafts; 4 bytes unused.
_FLAT_BATCH = struct.Struct("<8s7I4x")
_STEP_TAG, _SNAPSHOT_TAG, _PLAN_TAG, _FLAT_BATCH_TAG = b"sw1step.", b"sw1snap.", b"sw1plan.", b"sw1flat."

_NUM_REQUEST_COLUMNS = Columns._fields.index("num_new_blocks")
_REASONS = (None, *REASONS)
_ALIGNMENT = 8


def pack_step(number: int, delta: Delta) -> bytes:
    step, agreed = delta.columns, delta.agreed
    ids = "\0".join(delta.new_req_ids.values()).encode()
    sizes = len(step.rows), len(step.new_block_ids), len(step.finished_rows), len(ids)
    agreement = (agreed.num_tokens, GRAPH_MODES.index(agreed.graph_mode)) if agreed else (0, 0)
    parts: list[Any] = [_STEP.pack(_STEP_TAG, number, *sizes, *agreement), *step, ids]
    return b"".join(parts)


def unpack_step(data: bytes, config: Config, ids_by_row: NDArray[np.object_]) -> tuple[int, Delta]:
    """The step's number and delta. The arrays view a private copy, so the sender cannot change them."""
    reader = _Reader(bytearray(data), "step")
    number, num_reqs, num_block_ids, num_finished, id_bytes, agreed_tokens, mode = reader.header(_STEP, _STEP_TAG)
    if num_reqs > config.max_tracked_requests or num_finished > config.max_tracked_requests:
        raise WireError("lists more requests than max_tracked_requests", "step")
    num_groups = len(config.kv_groups)
    per_request = reader.array(INT32, _NUM_REQUEST_COLUMNS * num_reqs).reshape(_NUM_REQUEST_COLUMNS, num_reqs)
    num_new_blocks = reader.array(INT32, num_reqs * num_groups).reshape(num_reqs, num_groups)
    arrays = *per_request, num_new_blocks, reader.array(INT32, num_block_ids), reader.array(INT32, num_finished)
    columns = Columns._make(arrays)
    new_indices = (columns.admission == NEW).nonzero()[0].tolist()
    new_ids = reader.ids(id_bytes, len(new_indices))
    reader.end()

    req_ids: Any = ids_by_row.take(columns.rows, mode="clip")  # The check stage refuses a row out of range.
    new_req_ids = {}
    for index, req_id in zip(new_indices, new_ids, strict=True):
        req_ids[index] = new_req_ids[int(columns.rows[index])] = req_id
    agreed = Agreed(agreed_tokens, reader.choice(GRAPH_MODES, mode)) if agreed_tokens else None
    return number, Delta(req_ids, new_req_ids, columns, agreed)


def pack_snapshot(snapshot: Snapshot) -> bytes:
    num_steps, req_ids, rows, num_blocks, block_ids, drafts, row_order = snapshot
    ids = "\0".join(req_ids).encode()
    header = _SNAPSHOT.pack(_SNAPSHOT_TAG, num_steps, len(rows), len(block_ids), len(row_order), len(ids))
    parts: list[Any] = [header, rows, num_blocks, block_ids, drafts, row_order, ids]
    return b"".join(parts)


def unpack_snapshot(data: bytes, config: Config) -> Snapshot:
    reader = _Reader(bytearray(data), "snapshot")
    num_steps, num_reqs, num_block_ids, num_rows, id_bytes = reader.header(_SNAPSHOT, _SNAPSHOT_TAG)
    if num_reqs > config.max_tracked_requests or num_rows > config.max_num_seqs:
        raise WireError("holds more requests than the config allows", "snapshot")
    num_groups = len(config.kv_groups)
    rows = reader.array(INT32, num_reqs)
    num_blocks = reader.array(INT32, num_reqs * num_groups).reshape(num_reqs, num_groups)
    block_ids = reader.array(INT32, num_block_ids)
    drafts = reader.array(INT32, num_reqs)
    row_order = reader.array(INT32, num_rows)
    req_ids = reader.ids(id_bytes, num_reqs)
    reader.end()
    return Snapshot(num_steps, req_ids, rows, num_blocks, block_ids, drafts, row_order)


def pack_plan(number: int, plan: Plan) -> bytes:
    counts = plan.counts
    num_reqs, num_regions = len(plan.step_indices), len(plan.region_sizes)
    sizes = num_reqs, len(plan.swaps), num_regions, len(plan.batches)
    header = _PLAN.pack(_PLAN_TAG, number, *counts.tokens, *counts.kv_blocks, *counts.padding_tokens, *sizes)
    parts: list[Any] = [header, plan.step_indices, plan.swaps, plan.region_sizes, _gap(4 * (num_reqs + num_regions))]
    for batch in plan.batches:
        parts += _flat_batch_parts(batch)
    return b"".join(parts)


def unpack_plan(data: bytes, config: Config, number: int, delta: Delta, tables: BlockTables | None) -> Plan:
    """The plan that answers step `number`, as read-only views of `data`."""
    reader = _Reader(data, "plan")
    answers, *counts, num_reqs, num_swaps, num_regions, num_batches = reader.header(_PLAN, _PLAN_TAG)
    if answers != number or num_reqs != len(delta.req_ids):
        raise WireError(f"does not answer step {number}", "plan")
    step_indices = reader.array(INT32, num_reqs)
    swaps = reader.array(INT32, 2 * num_swaps).reshape(num_swaps, 2)
    region_sizes = reader.array(INT32, num_regions)
    reader.align()
    batches = [_read_flat_batch(reader, config, delta, tables) for _ in range(num_batches)]
    reader.end()
    totals = Counts(tuple(counts[:3]), tuple(counts[3:6]), tuple(counts[6:]))
    return Plan(step_indices, swaps, region_sizes, batches, totals, delta.req_ids)


def _flat_batch_parts(batch: FlatBatch) -> list[Any]:
    """The widest types come first, so that each array is aligned."""
    num_reqs = batch.num_reqs
    header = _FLAT_BATCH.pack(
        _FLAT_BATCH_TAG,
        GRAPH_MODES.index(batch.graph_mode),
        _REASONS.index(batch.reason),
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
        _gap(batch.slot_mapping.nbytes + 4 + 2 * num_reqs),
    ]


def _read_flat_batch(reader: _Reader, config: Config, delta: Delta, tables: BlockTables | None) -> FlatBatch:
    mode, reason, num_reqs, padded_reqs, num_tokens, padded_tokens, drafts = reader.header(_FLAT_BATCH, _FLAT_BATCH_TAG)
    slot_dtype, num_groups = np.dtype(config.slot_dtype), len(config.kv_groups)
    batch = FlatBatch(
        graph_mode=reader.choice(GRAPH_MODES, mode),
        reason=reader.choice(_REASONS, reason),
        num_tokens=num_tokens,
        positions=reader.array(INT64, padded_tokens),
        token_indices=reader.array(INT64, padded_tokens),
        logits_indices=reader.array(INT64, num_reqs + drafts),
        target_logits_indices=reader.array(INT64, drafts),
        bonus_logits_indices=reader.array(INT64, num_reqs),
        slot_mapping=reader.array(slot_dtype, num_groups * padded_tokens).reshape(num_groups, padded_tokens),
        query_start_loc=reader.array(INT32, padded_reqs + 1),
        seq_lens=reader.array(INT32, padded_reqs),
        step_indices=reader.array(INT32, num_reqs),
        idx_mapping=reader.array(INT32, num_reqs),
        phases=reader.array(UINT8, num_reqs),
        discard_mask=reader.array(BOOL, num_reqs),
        _listed_ids=delta.req_ids,
        _tables=tables,
    )
    reader.align()
    return batch


def _gap(num_bytes: int) -> bytes:
    return bytes(-num_bytes % _ALIGNMENT)


class _Reader:
    """Walks a buffer, and refuses to step past its end."""

    def __init__(self, data: bytes | bytearray, name: str) -> None:
        self._data = data
        self._name = name
        self._offset = 0

    def header(self, layout: struct.Struct, tag: bytes) -> tuple[Any, ...]:
        fields = layout.unpack_from(self._data, self._advance(layout.size))
        if fields[0] != tag:
            raise WireError(f"is garbled: found {fields[0]!r} in place of the tag {tag!r}", self._name)
        return fields[1:]

    def array(self, dtype: np.dtype[Any], length: int) -> NDArray[Any]:
        return np.frombuffer(self._data, dtype, length, self._advance(length * dtype.itemsize))

    def ids(self, num_bytes: int, count: int) -> list[str]:
        if not count and not num_bytes:
            return []
        start = self._advance(num_bytes)
        try:
            ids = self._data[start : self._offset].decode().split("\0", count)
        except UnicodeDecodeError:
            raise WireError("is garbled: the request ids are not UTF-8", self._name) from None
        if len(ids) != count or not all(1 <= len(req_id) <= MAX_ID_LENGTH for req_id in ids):
            raise WireError(f"is garbled: it does not hold {count} request ids", self._name)
        return ids

    def choice(self, options: tuple[Any, ...], code: int) -> Any:
        if code >= len(options):
            raise WireError(f"is garbled: {code} stands for none of {options}", self._name)
        return options[code]

    def align(self) -> None:
        self._advance(-self._offset % _ALIGNMENT)

    def end(self) -> None:
        if self._offset != len(self._data):
            raise WireError(f"is garbled: it has {len(self._data) - self._offset} bytes too many", self._name)

    def _advance(self, num_bytes: int) -> int:
        start = self._offset
        self._offset = start + num_bytes
        if self._offset > len(self._data):
            raise WireError(f"is short: it has {len(self._data)} bytes and needs at least {self._offset}", self._name)
        return start
