"""The packed bytes of steps, plans and snapshots: a header of sizes, then little-endian arrays end to end.

Every array's length follows from the header, so a buffer of the right size cannot hold arrays that disagree.
docs/protocol.md has the layouts.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.arrays import INT32
from slotwise.planner.config import Config
from slotwise.planner.counts import FlatCounts, PaddedCounts, causes_of
from slotwise.planner.delta import NEW, NUM_REQUEST_COLUMNS, Delta, Snapshot
from slotwise.planner.errors import WireError
from slotwise.planner.plan import Plan
from slotwise.planner.step import GRAPH_MODES, Agreed
from slotwise.wire.batches import batch_parts, read_batch
from slotwise.wire.reader import Reader, gap

if TYPE_CHECKING:
    from slotwise.planner.block_table import BlockTables

# Tag, step number; requests, block ids, finished, bytes of ids; agreed tokens (0 for none), agreed mode.
STEP = struct.Struct("<8sQ6I")
# Tag, steps so far; requests, block ids, rows of the last batch, bytes of ids.
_SNAPSHOT = struct.Struct("<8sQ4I")
# Tag, step number; the layout's counts; requests, swaps, regions, batches. By the number of counts.
PLANS = {count: struct.Struct(f"<8sQ{count}Q4I") for count in (8, 10, 12)}
STEP_TAG, _SNAPSHOT_TAG, PLAN_TAG = b"sw1step.", b"sw1snap.", b"sw1plan."


def pack_step(number: int, delta: Delta) -> bytes:
    (values, num_reqs, _, num_block_ids, num_finished), agreed = delta.packed, delta.agreed
    ids = "\0".join(delta.new_req_ids.values()).encode()
    tokens, mode = (agreed.num_tokens, GRAPH_MODES.index(agreed.graph_mode)) if agreed else (0, 0)
    header = STEP.pack(STEP_TAG, number, num_reqs, num_block_ids, num_finished, len(ids), tokens, mode)
    parts: tuple[Any, ...] = header, values, ids
    return b"".join(parts)


def unpack_step(data: Any, config: Config, ids_by_row: NDArray[np.object_]) -> tuple[int, Delta]:
    """The step's number and delta. `data` is bytes, or a private array, which the delta views."""
    reader = Reader(bytearray(data) if isinstance(data, bytes) else data, "step")
    number, num_reqs, num_block_ids, num_finished, id_bytes, agreed_tokens, mode = reader.header(STEP, STEP_TAG)
    if num_reqs > config.max_tracked_requests or num_finished > config.max_tracked_requests:
        raise WireError("lists more requests than max_tracked_requests", "step")
    num_groups = len(config.kv_groups)
    values = reader.array(INT32, (NUM_REQUEST_COLUMNS + num_groups) * num_reqs + num_block_ids + num_finished)
    rows, admission = values[:num_reqs], values[num_reqs : 2 * num_reqs]
    new_indices = (admission == NEW).nonzero()[0].tolist()
    new_ids = reader.ids(id_bytes, len(new_indices))
    reader.end()

    req_ids: Any = ids_by_row.take(rows, mode="clip")  # The check stage refuses a row out of range.
    new_req_ids = {}
    for index, req_id in zip(new_indices, new_ids, strict=True):
        req_ids[index] = new_req_ids[rows.item(index)] = req_id
    agreed = Agreed(agreed_tokens, reader.choice(GRAPH_MODES, mode)) if agreed_tokens else None
    return number, Delta(req_ids, new_req_ids, (values, num_reqs, num_groups, num_block_ids, num_finished), agreed)


def pack_snapshot(snapshot: Snapshot) -> bytes:
    num_steps, req_ids, rows, num_blocks, block_ids, drafts, row_order = snapshot
    ids = "\0".join(req_ids).encode()
    header = _SNAPSHOT.pack(_SNAPSHOT_TAG, num_steps, len(rows), len(block_ids), len(row_order), len(ids))
    parts: list[Any] = [header, rows, num_blocks, block_ids, drafts, row_order, ids]
    return b"".join(parts)


def unpack_snapshot(data: Any, config: Config) -> Snapshot:
    reader = Reader(bytearray(data), "snapshot")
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
    counts: tuple[int, ...] = sum(plan.counts, ())
    num_reqs, num_regions = len(plan.step_indices), len(plan.region_sizes)
    sizes = num_reqs, len(plan.swaps), num_regions, len(plan.batches)
    header = PLANS[len(counts)].pack(PLAN_TAG, number, *counts, *sizes)
    parts: list[Any] = [header, plan.step_indices, plan.swaps, plan.region_sizes, gap(4 * (num_reqs + num_regions))]
    for batch in plan.batches:
        parts += batch_parts(batch)
    return b"".join(parts)


def unpack_plan(data: Any, config: Config, number: int, delta: Delta, tables: BlockTables | None) -> Plan:
    """The plan that answers step `number`, as views of `data`."""
    reader = Reader(data, "plan")
    is_flat = config.layout == "flat"
    header = reader.header(PLANS[6 + len(causes_of(config)) + (0 if is_flat else 3)], PLAN_TAG)
    answers, counts, (num_reqs, num_swaps, num_regions, num_batches) = header[0], header[1:-4], header[-4:]
    if answers != number or num_reqs != len(delta.req_ids):
        raise WireError(f"does not answer step {number}", "plan")
    step_indices = reader.array(INT32, num_reqs)
    swaps = reader.array(INT32, 2 * num_swaps).reshape(num_swaps, 2)
    region_sizes = reader.array(INT32, num_regions)
    reader.align()
    batches = [read_batch(reader, config, delta, tables) for _ in range(num_batches)]
    reader.end()
    real = counts[:3], counts[3:6]
    totals = FlatCounts(*real, counts[6:]) if is_flat else PaddedCounts(*real, counts[6:9], counts[9:])
    return Plan(step_indices, swaps, region_sizes, batches, totals, delta.req_ids)
