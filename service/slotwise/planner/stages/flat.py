"""Fill the arrays of the flat layout. Each is new, exactly as long as the shape, and written in full."""

from typing import Any, NamedTuple

import numpy as np

from slotwise.planner.arrays import BOOL, INT32, INT64, UINT8, Bools, Int32s, Int64s, UInt8s
from slotwise.planner.delta import Columns
from slotwise.planner.kernel import kernel
from slotwise.planner.settings import Settings
from slotwise.planner.stages.slots import PAD_SLOT, fill_slots


class FlatArrays(NamedTuple):
    """The arrays of a FlatBatch, in its order. Slots are always computed in 64 bits."""

    idx_mapping: Int32s
    phases: UInt8s
    discard_mask: Bools
    query_start_loc: Int32s
    seq_lens: Int32s
    positions: Int64s
    token_indices: Int64s
    slot_mapping: Int64s
    logits_indices: Int64s
    target_logits_indices: Int64s
    bonus_logits_indices: Int64s


def allocate_flat(
    num_reqs: int, num_drafts: int, padded_reqs: int, padded_tokens: int, slots_shape: tuple[int, int]
) -> tuple[Any, ...]:
    """The fields of FlatArrays."""
    return (
        np.empty(num_reqs, INT32),
        np.empty(num_reqs, UINT8),
        np.empty(num_reqs, BOOL),
        np.empty(padded_reqs + 1, INT32),
        np.empty(padded_reqs, INT32),
        np.empty(padded_tokens, INT64),
        np.empty(padded_tokens, INT64),
        np.empty(slots_shape, INT64),
        np.empty(num_reqs + num_drafts, INT64),
        np.empty(num_drafts, INT64),
        np.empty(num_reqs, INT64),
    )


@kernel
def fill_flat(
    step: Columns, settings: Settings, block_ids: Int32s, phases: UInt8s, order: Int32s, out: FlatArrays
) -> None:
    """`block_ids` has taken in the step already."""
    fill_rows(step, phases, order, out)
    _fill_tokens(settings.max_model_len, out)
    fill_logits(step.num_draft_tokens, order, out)
    for group in range(len(settings.block_sizes)):
        _fill_slots(settings, group, block_ids[group], out, out.slot_mapping[group])


@kernel
def fill_rows(step: Columns, phases: UInt8s, order: Int32s, out: FlatArrays) -> None:
    num_tokens = out.query_start_loc[0] = 0
    for row, index in enumerate(order):
        scheduled = step.num_scheduled_tokens[index]
        optimistic_len = step.num_computed_tokens[index] + scheduled
        num_tokens += scheduled
        out.query_start_loc[row + 1] = num_tokens
        # The async-draft correction. Positions and slots follow from `seq_lens`.
        out.seq_lens[row] = optimistic_len - max(step.num_rejected_tokens[index], 0)
        out.discard_mask[row] = optimistic_len < step.num_prompt_tokens[index] + step.num_output_tokens[index]
        out.idx_mapping[row], out.phases[row] = step.rows[index], phases[index]
    for row in range(len(order), len(out.seq_lens)):
        out.query_start_loc[row + 1], out.seq_lens[row] = num_tokens, 0


@kernel
def _fill_tokens(max_model_len: int, out: FlatArrays) -> None:
    for row, fixed_row in enumerate(out.idx_mapping):
        start, end = out.query_start_loc[row], out.query_start_loc[row + 1]
        to_position = out.seq_lens[row] - end
        for token in range(np.uint32(start), np.uint32(end)):  # Unsigned indices let the loop be vectorised.
            out.positions[token] = token + to_position
            out.token_indices[token] = token + to_position + fixed_row * max_model_len
    for token in range(out.query_start_loc[-1], len(out.positions)):
        out.positions[token] = out.token_indices[token] = 0


@kernel
def fill_logits(drafts: Int32s, order: Int32s, out: FlatArrays) -> None:
    entry = 0
    for row, index in enumerate(order):
        last = out.query_start_loc[row + 1] - 1
        for token in range(last - drafts[index], last):
            out.logits_indices[entry], out.target_logits_indices[entry - row] = token, entry
            entry += 1
        out.logits_indices[entry], out.bonus_logits_indices[row] = last, entry
        entry += 1


@kernel
def _fill_slots(settings: Settings, group: int, block_ids: Int32s, out: FlatArrays, slots: Int64s) -> None:
    shards, interleave, token = settings.num_shards[group], settings.cp_interleave, 0
    block_size = settings.block_sizes[group] // shards
    for row in range(len(out.idx_mapping) if block_size else 0):
        table, end = block_ids[out.idx_mapping[row]], out.query_start_loc[row + 1]
        fill_slots(table, block_size, shards, interleave, settings.cp_rank, out.positions[token], slots[token:end])
        token = end
    for pad in range(token, len(slots)):
        slots[pad] = PAD_SLOT
