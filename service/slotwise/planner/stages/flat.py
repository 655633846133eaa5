"""Fill the arrays of the flat layout. Each is new, exactly as long as the shape, and written in full."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.arrays import Bools, Int32s, Int64s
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
    idx_mapping = state.row_order.copy()  # The caller may write to a plan, and kernels trust the state.

    query_start_loc, seq_lens = np.empty(padded_reqs + 1, np.int32), np.empty(padded_reqs, np.int32)
    discard_mask = np.empty(num_reqs, np.bool_)
    _fill_rows(
        order,
        step.num_prompt_tokens,
        step.num_output_tokens,
        step.num_computed_tokens,
        step.num_rejected_tokens,
        step.num_scheduled_tokens,
        query_start_loc,
        seq_lens,
        discard_mask,
    )

    positions, token_indices = np.empty(padded_tokens, np.int64), np.empty(padded_tokens, np.int64)
    _fill_tokens(idx_mapping, query_start_loc, seq_lens, config.max_model_len, positions, token_indices)

    slot_mapping = []
    for group, kv_group in enumerate(config.kv_groups):
        slots = np.empty(padded_tokens, config.slot_dtype)
        if kv_group.recurrent:
            slots.fill(PAD_SLOT)
        else:
            _fill_slots(state.block_ids[group], kv_group.block_size, idx_mapping, query_start_loc, positions, slots)
        slot_mapping.append(slots)

    logits = np.empty(num_reqs + load.num_draft_tokens, np.int64)
    target, bonus = np.empty(load.num_draft_tokens, np.int64), np.empty(num_reqs, np.int64)
    _fill_logits(order, step.num_draft_tokens, query_start_loc, logits, target, bonus)

    return FlatBatch(
        graph_mode=shape.graph_mode,
        reason=shape.reason,
        num_tokens=load.num_tokens,
        step_indices=order,
        idx_mapping=idx_mapping,
        phases=load.phases.take(order),
        discard_mask=discard_mask,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        positions=positions,
        token_indices=token_indices,
        slot_mapping=tuple(slot_mapping),
        logits_indices=logits,
        target_logits_indices=target,
        bonus_logits_indices=bonus,
        _listed_ids=delta.req_ids,
        _tables=BlockTables(state, state.num_steps),
    )


@kernel
def _fill_rows(
    order: Int32s,
    prompt: Int32s,
    output: Int32s,
    computed: Int32s,
    rejected: Int32s,
    scheduled: Int32s,
    query_start_loc: Int32s,
    seq_lens: Int32s,
    discard_mask: Bools,
) -> None:
    num_tokens = 0
    for row, index in enumerate(order):
        query_start_loc[row] = num_tokens
        num_tokens += scheduled[index]
        # The async-draft correction. Positions and slots follow from `seq_lens`.
        seq_lens[row] = computed[index] - max(rejected[index], 0) + scheduled[index]
        discard_mask[row] = computed[index] + scheduled[index] < prompt[index] + output[index]
    query_start_loc[len(order) :] = num_tokens
    seq_lens[len(order) :] = 0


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
    positions[query_start_loc[-1] :] = 0
    token_indices[query_start_loc[-1] :] = 0


@kernel
def _fill_slots(
    block_ids: Int32s,
    block_size: int,
    idx_mapping: Int32s,
    query_start_loc: Int32s,
    positions: Int64s,
    slots: NDArray[Any],
) -> None:
    """slot = table[position // block_size] * block_size + position % block_size, with one division per row."""
    for row, fixed_row in enumerate(idx_mapping):
        column, offset = divmod(positions[query_start_loc[row]], block_size)
        for token in range(query_start_loc[row], query_start_loc[row + 1]):
            slots[token] = block_ids[fixed_row, column] * block_size + offset
            offset += 1
            if offset == block_size:
                column, offset = column + 1, 0
    slots[query_start_loc[-1] :] = PAD_SLOT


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
