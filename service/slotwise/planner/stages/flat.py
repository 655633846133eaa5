"""Fill the arrays of the flat layout. Each is new, exactly as long as the shape, and written in full."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.arrays import BOOL, INT32, INT64, UINT8, Bools, Int32s, Int64s, UInt8s
from slotwise.planner.block_table import BlockTables
from slotwise.planner.delta import Delta
from slotwise.planner.kernel import kernel
from slotwise.planner.plan import FlatBatch
from slotwise.planner.stages.classify import Load
from slotwise.planner.stages.graph import Shape
from slotwise.planner.state import RequestState

PAD_SLOT = -1


def fill_flat(state: RequestState, delta: Delta, load: Load, order: Int32s, shape: Shape) -> FlatBatch:
    """`state` has taken in `delta` already."""
    config, step = state.config, delta.columns
    num_reqs, padded_tokens = len(order), shape.num_tokens_after_padding
    padded_reqs = shape.num_reqs_after_padding or num_reqs
    num_drafts = load.num_draft_tokens

    idx_mapping, phases, discard = np.empty(num_reqs, INT32), np.empty(num_reqs, UINT8), np.empty(num_reqs, BOOL)
    query_start_loc, seq_lens = np.empty(padded_reqs + 1, INT32), np.empty(padded_reqs, INT32)
    positions, token_indices = np.empty(padded_tokens, INT64), np.empty(padded_tokens, INT64)
    logits, target = np.empty(num_reqs + num_drafts, INT64), np.empty(num_drafts, INT64)
    bonus = np.empty(num_reqs, INT64)
    _fill_rows(
        order,
        step.rows,
        step.num_prompt_tokens,
        step.num_output_tokens,
        step.num_computed_tokens,
        step.num_rejected_tokens,
        step.num_scheduled_tokens,
        load.phases,
        idx_mapping,
        query_start_loc,
        seq_lens,
        phases,
        discard,
    )
    _fill_tokens(idx_mapping, query_start_loc, seq_lens, config.max_model_len, positions, token_indices)
    _fill_logits(order, step.num_draft_tokens, query_start_loc, logits, target, bonus)

    slot_mapping = []
    for group, kv_group in enumerate(config.kv_groups):
        slots = np.empty(padded_tokens, config.slot_dtype)
        if kv_group.recurrent:
            slots.fill(PAD_SLOT)
        else:
            _fill_slots(state.block_ids, group, kv_group.block_size, idx_mapping, query_start_loc, positions, slots)
        slot_mapping.append(slots)

    # By position, which is measurably quicker than by seventeen keywords.
    return FlatBatch(
        shape.graph_mode,
        shape.reason,
        load.num_tokens,
        order,
        idx_mapping,
        phases,
        discard,
        query_start_loc,
        seq_lens,
        positions,
        token_indices,
        tuple(slot_mapping),
        logits,
        target,
        bonus,
        delta.req_ids,
        BlockTables(state, state.num_steps),
    )


@kernel
def _fill_rows(
    order: Int32s,
    rows: Int32s,
    prompt: Int32s,
    output: Int32s,
    computed: Int32s,
    rejected: Int32s,
    scheduled: Int32s,
    listed_phases: UInt8s,
    idx_mapping: Int32s,
    query_start_loc: Int32s,
    seq_lens: Int32s,
    phases: UInt8s,
    discard_mask: Bools,
) -> None:
    num_tokens = 0
    for row, index in enumerate(order):
        query_start_loc[row] = num_tokens
        num_tokens += scheduled[index]
        # The async-draft correction. Positions and slots follow from `seq_lens`.
        seq_lens[row] = computed[index] - max(rejected[index], 0) + scheduled[index]
        idx_mapping[row], phases[row] = rows[index], listed_phases[index]
        discard_mask[row] = computed[index] + scheduled[index] < prompt[index] + output[index]
    query_start_loc[len(order)] = num_tokens
    for row in range(len(order), len(seq_lens)):
        query_start_loc[row + 1], seq_lens[row] = num_tokens, 0


@kernel
def _fill_tokens(
    idx_mapping: Int32s,
    query_start_loc: Int32s,
    seq_lens: Int32s,
    max_model_len: int,
    positions: Int64s,
    token_indices: Int64s,
) -> None:
    for row, fixed_row in enumerate(idx_mapping):
        start, end = query_start_loc[row], query_start_loc[row + 1]
        to_position = seq_lens[row] - end
        for token in range(np.uint32(start), np.uint32(end)):  # Unsigned indices let the loop be vectorised.
            positions[token] = token + to_position
            token_indices[token] = token + to_position + fixed_row * max_model_len
    for token in range(query_start_loc[-1], len(positions)):
        positions[token] = token_indices[token] = 0


@kernel
def _fill_slots(
    block_ids: Int32s,
    group: int,
    block_size: int,
    idx_mapping: Int32s,
    query_start_loc: Int32s,
    positions: Int64s,
    slots: NDArray[Any],
) -> None:
    """slot = table[position // block_size] * block_size + position % block_size, with one division per row."""
    for row, fixed_row in enumerate(idx_mapping):
        token, end = query_start_loc[row], query_start_loc[row + 1]
        column = positions[token] // block_size
        while token < end:
            to_slot = (block_ids[group, fixed_row, column] - column) * block_size
            column += 1
            while token < end and positions[token] < column * block_size:
                slots[token] = positions[token] + to_slot
                token += 1
    for token in range(query_start_loc[-1], len(slots)):
        slots[token] = PAD_SLOT


@kernel
def _fill_logits(
    order: Int32s, drafts: Int32s, query_start_loc: Int32s, logits: Int64s, target: Int64s, bonus: Int64s
) -> None:
    entry = 0
    for row, index in enumerate(order):
        last = query_start_loc[row + 1] - 1
        for token in range(last - drafts[index], last):
            logits[entry] = token
            target[entry - row] = entry
            entry += 1
        logits[entry] = last
        bonus[row] = entry
        entry += 1
