"""The head-and-tail split of a step's tokens over the PCP ranks. With one rank, every row is simply its token.

Every rank runs all decode tokens. A prefill is cut into twice as many chunks as there are ranks, and each rank
takes an early and a late one, which evens out the cost of causal attention. Once all ranks' rows are
restored to their order, a request has `pcp_size` times its rows on one rank.
"""

from typing import NamedTuple

from slotwise.planner.arrays import Int32Cube, Int32Grid, Int32s
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.ascend.batch import AscendBatch
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import context_len
from slotwise.planner.stages import faults
from slotwise.planner.stages.faults import NOTHING, Finding
from slotwise.planner.stages.order import is_in_first_region
from slotwise.planner.stages.slots import PAD_SLOT, fill_slots, local_len
from slotwise.planner.stages.workspace import StepSettings


class Split(NamedTuple):
    pcp_size: int
    pcp_rank: int
    dcp_size: int
    compacts_slots: bool


@kernel
def measure_split(step: Delta, settings: StepSettings, pcp_size: int, order: Int32s) -> tuple[Finding, int, int, int]:
    """The leading decodes, their tokens, and the rows on each rank."""
    num_decodes = num_decode_tokens = num_rows = 0
    for row, index in enumerate(order):
        scheduled, is_decode = step.num_scheduled_tokens[index], is_in_first_region(step, settings, index)
        if is_decode and row == num_decodes:
            num_decodes, num_decode_tokens = num_decodes + 1, num_decode_tokens + scheduled
        elif is_decode and pcp_size > 1:
            return (faults.DECODE_AFTER_PREFILL, index, 0, row, order[num_decodes]), 0, 0, 0
        num_rows += scheduled if is_decode or pcp_size == 1 else 2 * _chunk_len(scheduled, pcp_size)
    return NOTHING, num_decodes, num_decode_tokens, num_rows


@kernel
def fill_split(
    step: Delta, settings: StepSettings, split: Split, in_decode_graph: bool, block_ids: Int32Cube, out: AscendBatch
) -> None:
    """`out` has its rows and logits as if there were no split."""
    start = 0
    for row, index in enumerate(out.step_indices):
        scheduled = step.num_scheduled_tokens[index]
        num_rows = 2 * _chunk_len(scheduled, split.pcp_size) if _is_cut(split, out, row) else scheduled
        out.context_lens[row], out.num_pads[row] = context_len(step, index), split.pcp_size * num_rows - scheduled
        last, shift = out.bonus_logits_indices[row], split.pcp_size * start + scheduled - out.query_start_loc[row + 1]
        for entry in range(last - step.num_draft_tokens[index], last + 1):
            out.logits_indices[entry] += shift
        start = out.query_start_loc[row + 1] = start + num_rows

    _fill_rows(settings.max_model_len, split, out)
    _fill_restore(split, out)
    _fill_local_lens(settings, split, in_decode_graph, out)
    if split.pcp_size > 1:
        _fill_attention_indices(split, out)
    for group in range(len(settings.block_sizes)):
        _fill_padded_slots(settings, split, group, block_ids[group], out)


@kernel
def _chunk_len(scheduled: int, pcp_size: int) -> int:
    return (scheduled + 2 * pcp_size - 1) // (2 * pcp_size)


@kernel
def _is_cut(split: Split, out: AscendBatch, row: int) -> bool:
    return split.pcp_size > 1 and row >= out.num_decodes


@kernel
def _fill_rows(max_model_len: int, split: Split, out: AscendBatch) -> None:
    """A row that only aligns a prefill keeps its position, but no token stands there."""
    for row, fixed_row in enumerate(out.idx_mapping):
        start, end = out.query_start_loc[row], out.query_start_loc[row + 1]
        chunk = (end - start) // 2 if _is_cut(split, out, row) else 0
        head, tail = split.pcp_rank * chunk, (2 * split.pcp_size - 2 - split.pcp_rank) * chunk
        for at in range(end - start):
            position = out.positions[start + at] = out.context_lens[row] + at + (head if at < chunk else tail)
            is_real = position < out.seq_lens[row]
            out.token_indices[start + at] = fixed_row * max_model_len + position if is_real else 0
            out.token_groups[start + at] = row if is_real else -1
    for token in range(out.num_tokens, len(out.positions)):
        out.positions[token], out.token_indices[token], out.token_groups[token] = 0, 0, -1


@kernel
def _fill_restore(split: Split, out: AscendBatch) -> None:
    """A decode's restored rows go rank by rank, but its entries of the mask go token by token."""
    size = split.pcp_size
    for row in range(len(out.idx_mapping)):
        start, num_rows = out.query_start_loc[row], out.query_start_loc[row + 1] - out.query_start_loc[row]
        first, chunk = size * start, num_rows // 2 if _is_cut(split, out, row) else 0
        for rank in range(size):
            head, tail = rank * chunk, (2 * size - 2 - rank) * chunk if chunk else rank * num_rows
            for at in range(num_rows):
                out.restore_idx[first + at + (head if at < chunk else tail)] = rank * out.num_tokens + start + at
        for at in range(size * num_rows):
            out.unpad_mask[first + at] = at < size * num_rows - out.num_pads[row] if chunk else at % size == 0


@kernel
def _fill_local_lens(settings: StepSettings, split: Split, in_decode_graph: bool, out: AscendBatch) -> None:
    """Each decode token is a request of its own to attention. A prefill reads only its context from the cache."""
    shards, interleave, entry = split.pcp_size * split.dcp_size, settings.cp_interleave, 0
    for row, context in enumerate(out.context_lens):
        # On an unsharded cache, a short chunk of a prompt may be in a decode graph too.
        is_decode = row < out.num_decodes or in_decode_graph
        first, last = (context + 1, out.seq_lens[row]) if is_decode else (context + 0, context)
        for length in range(first, last + 1):
            for pcp_rank in range(split.pcp_size):
                for dcp_rank in range(split.dcp_size):
                    rank = pcp_rank * split.dcp_size + dcp_rank
                    out.local_kv_lens[entry, pcp_rank, dcp_rank] = local_len(length, rank, shards, interleave)
            out.local_kv_rows[entry], entry = row, entry + 1
    for pad in range(entry, len(out.local_kv_rows)):
        out.local_kv_rows[pad] = pad // (1 + settings.num_spec_tokens)
        for pcp_rank in range(split.pcp_size):
            for dcp_rank in range(split.dcp_size):
                out.local_kv_lens[pad, pcp_rank, dcp_rank] = 0


@kernel
def _fill_attention_indices(split: Split, out: AscendBatch) -> None:
    head_number, tail_number = split.pcp_rank, 2 * split.pcp_size - 1 - split.pcp_rank
    before = 0  # One chunk of each earlier prefill.
    for row in range(out.num_decodes, len(out.idx_mapping)):
        chunk = (out.query_start_loc[row + 1] - out.query_start_loc[row]) // 2
        query, key = 2 * before, 2 * split.pcp_size * before
        _count_up(out.q_head_idx, before, chunk, query)
        _count_up(out.q_tail_idx, before, chunk, query + chunk)
        _count_up(out.q_full_idx, query, chunk, before)
        _count_up(out.q_full_idx, query + chunk, chunk, len(out.q_head_idx) + before)
        _count_up(out.kv_head_nomask_idx, head_number * before, head_number * chunk, key)
        _count_up(out.kv_head_mask_idx, before, chunk, key + head_number * chunk)
        _count_up(out.kv_tail_nomask_idx, tail_number * before, tail_number * chunk, key)
        _count_up(out.kv_tail_mask_idx, before, chunk, key + tail_number * chunk)
        before += chunk


@kernel
def _count_up(indices: Int32s, start: int, count: int, first: int) -> None:
    for at in range(count):
        indices[start + at] = first + at


@kernel
def _fill_padded_slots(
    settings: StepSettings, split: Split, group: int, block_ids: Int32Grid, out: AscendBatch
) -> None:
    """Compacted decode slots are written straight to the front, in mixed batches as in any other."""
    slots, shards = out.slot_mapping[group], settings.num_shards[group]
    block_size = settings.block_sizes[group] // shards
    for entry in range(len(slots)):
        slots[entry] = PAD_SLOT
    for row in range(len(out.idx_mapping) if block_size else 0):
        start, context = out.query_start_loc[row], out.context_lens[row]
        stride = 1 if _is_cut(split, out, row) or split.compacts_slots else split.pcp_size
        first = start * (split.pcp_size if _is_cut(split, out, row) else stride)
        its_slots = slots[first : first + (out.seq_lens[row] - context) * stride : stride]
        table = block_ids[out.idx_mapping[row]]
        fill_slots(table, block_size, shards, settings.cp_interleave, settings.cp_rank, context, its_slots)
