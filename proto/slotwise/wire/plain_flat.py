"""Packed plans of the commonest kind, read and written in place: flat, unsharded, with 64-bit slots.

Python costs more than planning does, so these skip the objects that batches.py makes. The bytes are the same.
"""

import struct
from typing import Any

import numpy as np

from slotwise.planner.arrays import Int32s, Int64s, UInt8s
from slotwise.planner.config import Config
from slotwise.planner.delta import PackedColumns, columns_of
from slotwise.planner.kernel import Fields, entry_point, kernel
from slotwise.planner.stages.flat import FlatArrays
from slotwise.planner.state import StateArrays, update_state
from slotwise.planner.step import GRAPH_MODES
from slotwise.wire.batches import FLAT_BATCH, FLAT_BATCH_TAG, REASON_CODES
from slotwise.wire.packed import PLAN_TAG, PLANS

_NUM_MODES, _NUM_REASONS = len(GRAPH_MODES), len(REASON_CODES)
_PLAN_BYTES, _BATCH_BYTES = PLANS[8].size, FLAT_BATCH.size
_PLAN_TAG, _BATCH_TAG = struct.unpack("<2q", PLAN_TAG + FLAT_BATCH_TAG)

# Requests, padded requests, padded tokens, drafts, KV groups.
Sizes = tuple[int, int, int, int, int]
# Where the batch starts; its mode, reason and real tokens; its sizes.
Frame = tuple[int, int, int, int, Sizes]


def is_plain_flat(config: Config) -> bool:
    return config.layout == "flat" and not config.uses_acl and config.dcp_size == 1 and config.slot_dtype == "int64"


@kernel
def batch_start(num_reqs: int, num_swaps: int, num_regions: int) -> int:
    return _PLAN_BYTES + 8 * ((num_reqs + 2 * num_swaps + num_regions + 1) // 2)


@kernel
def batch_bytes(sizes: Sizes) -> int:
    num_reqs, padded_reqs, padded_tokens, drafts, num_groups = sizes
    longs = (2 + num_groups) * padded_tokens + 2 * (num_reqs + drafts) + padded_reqs + num_reqs
    return _BATCH_BYTES + 8 * (longs + (4 + 2 * num_reqs + 7) // 8)


@kernel
def batch_arrays(data: UInt8s, start: int, sizes: Sizes) -> tuple[FlatArrays, Int32s]:
    """Views of the batch at `start`: its arrays, and its step indices."""
    num_reqs, padded_reqs, padded_tokens, drafts, num_groups = sizes
    at = start + _BATCH_BYTES
    positions, at = _longs(data, at, padded_tokens)
    token_indices, at = _longs(data, at, padded_tokens)
    logits, at = _longs(data, at, num_reqs + drafts)
    target, at = _longs(data, at, drafts)
    bonus, at = _longs(data, at, num_reqs)
    slots, at = _longs(data, at, num_groups * padded_tokens)
    query_start_loc, at = _ints(data, at, padded_reqs + 1)
    seq_lens, at = _ints(data, at, padded_reqs)
    step_indices, at = _ints(data, at, num_reqs)
    idx_mapping, at = _ints(data, at, num_reqs)
    phases, discard_mask = data[at : at + num_reqs], data[at + num_reqs : at + 2 * num_reqs].view(np.bool_)
    per_row = idx_mapping, phases, discard_mask, query_start_loc, seq_lens
    per_token = positions, token_indices, slots.reshape((num_groups, padded_tokens))
    return FlatArrays(*per_row, *per_token, logits, target, bonus), step_indices


@kernel
def write_frame(
    data: UInt8s, number: int, order: Int32s, swaps: Int32s, region_sizes: Int32s, sizes: Sizes, graph: Fields
) -> int:
    """All but the counts and the batch's arrays. `graph` is its mode, reason and real tokens. Returns its start."""
    num_reqs, padded_reqs, padded_tokens, drafts, _ = sizes
    start = batch_start(num_reqs, len(swaps), len(region_sizes))
    longs, ints = data.view(np.int64), data.view(np.int32)
    longs[start // 8 - 1] = longs[(start + batch_bytes(sizes)) // 8 - 1] = 0  # The gaps that align.
    longs[0], longs[1], longs[start // 8] = _PLAN_TAG, number, _BATCH_TAG
    at = _PLAN_BYTES // 4
    ints[at - 4], ints[at - 3], ints[at - 2], ints[at - 1] = num_reqs, len(swaps), len(region_sizes), 1
    at = _put(ints, _put(ints, at, order), swaps.reshape(2 * len(swaps)))
    _put(ints, at, region_sizes)
    mode, reason, num_tokens = graph
    for offset, value in enumerate((mode, reason, num_reqs, padded_reqs, num_tokens, padded_tokens, drafts, 0 * mode)):
        ints[start // 4 + 2 + offset] = value
    return start


@kernel
def write_counts(data: UInt8s, counts: Fields) -> None:
    longs = data.view(np.int64)
    for offset, value in enumerate(counts):
        longs[2 + offset] = value


@kernel
def _longs(data: UInt8s, at: int, count: int) -> tuple[Int64s, int]:
    return data[at : at + 8 * count].view(np.int64), at + 8 * count


@kernel
def _ints(data: UInt8s, at: int, count: int) -> tuple[Int32s, int]:
    return data[at : at + 4 * count].view(np.int32), at + 4 * count


@kernel
def _put(ints: Int32s, at: int, values: Int32s) -> int:
    for index in range(len(values)):
        ints[np.uint32(at + index)] = values[index]
    return at + len(values)


@kernel
def read_frame(data: UInt8s, number: int, num_reqs: int, num_groups: int) -> Frame:
    """Its start is 0 unless `data` is exactly one plain batch that answers this step, with an order in range."""
    unsound = 0, 0, 0, 0, (0, 0, 0, 0, 0)
    if len(data) < _PLAN_BYTES or len(data) % 8:
        return unsound
    longs, ints, at = data.view(np.int64), data.view(np.uint32), _PLAN_BYTES // 4
    start = batch_start(num_reqs, ints[at - 3], ints[at - 2])
    if longs[0] != _PLAN_TAG or longs[1] != number or ints[at - 4] != num_reqs or ints[at - 1] != 1:
        return unsound
    if start + _BATCH_BYTES > len(data) or longs[start // 8] != _BATCH_TAG:
        return unsound
    header = ints[start // 4 + 2 :]
    mode, reason, num_tokens = int(header[0]), int(header[1]), int(header[4])
    sizes = num_reqs, int(header[3]), int(header[5]), int(header[6]), num_groups
    is_sound = header[2] == num_reqs <= header[3] and mode < _NUM_MODES and reason < _NUM_REASONS
    for index in ints[at : at + num_reqs]:
        is_sound &= index < num_reqs
    if not is_sound or start + batch_bytes(sizes) != len(data):
        return unsound
    return start, mode, reason, num_tokens, sizes


@entry_point
def take_in(data: UInt8s, number: int, packed: PackedColumns, state_fields: Fields, updates_state: bool) -> Frame:
    """Read the frame and, if it is sound and that is asked for, bring the state up to date."""
    frame = read_frame(data, number, packed[1], packed[2])
    if frame[0] and updates_state:
        order = data[_PLAN_BYTES : _PLAN_BYTES + 4 * packed[1]].view(np.int32)
        update_state(columns_of(*packed), order, StateArrays(*state_fields))
    return frame


@entry_point
def load_batch(data: UInt8s, start: int, sizes: Sizes, buffers: Fields, lengths: Int64s) -> bool:
    """Copy into the fields of FlatArrays, if it fits. `lengths` says how far each is filled, and is updated."""
    (batch, _), out = batch_arrays(data, start, sizes), FlatArrays(*buffers)
    num_reqs, padded_reqs, padded_tokens, drafts, num_groups = sizes
    fits = num_reqs <= padded_reqs <= len(out.seq_lens) and drafts <= len(out.target_logits_indices)
    if not (fits and padded_tokens <= len(out.positions) and num_groups == len(out.slot_mapping)):
        return False
    if num_reqs + drafts > len(out.logits_indices):
        return False
    lengths[0] = _load(batch.idx_mapping, out.idx_mapping, lengths[0], 0)
    lengths[2] = _load(batch.discard_mask, out.discard_mask, lengths[2], 0)
    # The running sum must not fall, however far past the batch a kernel reads.
    lengths[3] = _load(batch.query_start_loc, out.query_start_loc, len(out.query_start_loc), batch.query_start_loc[-1])
    lengths[4] = _load(batch.seq_lens, out.seq_lens, lengths[4], 0)
    lengths[5] = _load(batch.positions, out.positions, lengths[5], 0)
    lengths[6] = _load(batch.token_indices, out.token_indices, lengths[6], 0)
    for group in range(num_groups):
        _load(batch.slot_mapping[group], out.slot_mapping[group], lengths[7], -1)
    lengths[7] = padded_tokens
    lengths[8] = _load(batch.logits_indices, out.logits_indices, lengths[8], 0)
    lengths[9] = _load(batch.target_logits_indices, out.target_logits_indices, lengths[9], 0)
    lengths[10] = _load(batch.bonus_logits_indices, out.bonus_logits_indices, lengths[10], 0)
    return True


@kernel
def _load(values: Any, buffer: Any, num_filled: int, pad: int) -> int:
    for index in range(len(values)):
        buffer[index] = values[index]
    for index in range(np.uint32(len(values)), np.uint32(num_filled)):
        buffer[index] = pad
    return len(values)
