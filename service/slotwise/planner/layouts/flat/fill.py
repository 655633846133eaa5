"""Fill the arrays of a flat batch, and count the blocks that it reads. Every entry is written, padding too."""

import numpy as np

from slotwise.planner.arrays import Int32Grid, Int32s, Int64s, UInt8s
from slotwise.planner.counts import KV_BLOCKS
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.flat.batch import FlatBatch, ShardedBatch
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import context_len
from slotwise.planner.requests.window import first_visible_column
from slotwise.planner.stages.slots import PAD_SLOT, fill_slots, local_len
from slotwise.planner.stages.workspace import StepSettings, Workspace


@kernel
def fill_flat(step: Delta, work: Workspace, _: object, out: ShardedBatch) -> None:
    settings = work.settings
    fill_rows(step, settings, out)
    _fill_tokens(settings.max_model_len, out)
    for group in range(len(settings.block_sizes)):
        _fill_slots(settings, group, work.state.block_ids[group], out, out.slot_mapping[group])


@kernel
def fill_rows(step: Delta, settings: StepSettings, out: ShardedBatch) -> None:
    """The arrays that have an entry for each request, and the logits."""
    num_tokens = out.query_start_loc[0] = 0
    for row, index in enumerate(out.step_indices):
        num_tokens += step.num_scheduled_tokens[index]
        out.query_start_loc[row + 1] = num_tokens
        out.seq_lens[row] = context_len(step, index) + step.num_scheduled_tokens[index]
    for row in range(out.num_reqs, len(out.seq_lens)):
        out.query_start_loc[row + 1], out.seq_lens[row] = num_tokens, 0
    for row in range(len(out.local_seq_lens)):  # It is empty in a batch that is not sharded.
        out.local_seq_lens[row] = local_len(
            out.seq_lens[row], settings.cp_rank, settings.cp_size, settings.cp_interleave
        )
    _fill_logits(step.num_draft_tokens, out.step_indices, out)


@kernel
def _fill_tokens(max_model_len: int, out: FlatBatch) -> None:
    for row, fixed_row in enumerate(out.idx_mapping):
        start, end = out.query_start_loc[row], out.query_start_loc[row + 1]
        to_position = out.seq_lens[row] - end
        for token in range(np.uint32(start), np.uint32(end)):  # Unsigned indices let the loop be vectorised.
            out.positions[token] = token + to_position
            out.token_indices[token] = token + to_position + fixed_row * max_model_len
    for token in range(out.num_tokens, len(out.positions)):
        out.positions[token] = out.token_indices[token] = 0


@kernel
def _fill_logits(drafts: Int32s, order: Int32s, out: FlatBatch) -> None:
    entry = 0
    for row, index in enumerate(order):
        last = out.query_start_loc[row + 1] - 1
        for token in range(last - drafts[index], last):
            out.logits_indices[entry], out.target_logits_indices[entry - row] = token, entry
            entry += 1
        out.logits_indices[entry], out.bonus_logits_indices[row] = last, entry
        entry += 1


@kernel
def _fill_slots(settings: StepSettings, group: int, block_ids: Int32Grid, out: FlatBatch, slots: Int64s) -> None:
    shards, interleave, token = settings.num_shards[group], settings.cp_interleave, 0
    block_size = settings.block_sizes[group] // shards
    for row in range(len(out.idx_mapping) if block_size else 0):
        table, end = block_ids[out.idx_mapping[row]], out.query_start_loc[row + 1]
        fill_slots(table, block_size, shards, interleave, settings.cp_rank, out.positions[token], slots[token:end])
        token = end
    for pad in range(token, len(slots)):
        slots[pad] = PAD_SLOT


@kernel
def count_blocks(step: Delta, settings: StepSettings, phases: UInt8s, counts: Int64s) -> None:
    """The KV blocks that attention reads, on each rank."""
    for group, block_size in enumerate(settings.block_sizes):
        window, chunk_size = settings.sliding_windows[group], settings.chunk_sizes[group]
        for index in range(len(step.rows) if block_size else 0):
            context = context_len(step, index)
            last = (context + step.num_scheduled_tokens[index] - 1) // block_size
            counts[KV_BLOCKS + phases[index]] += (
                last - first_visible_column(context, window, chunk_size, block_size) + 1
            )
