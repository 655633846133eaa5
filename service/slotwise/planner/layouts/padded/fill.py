"""Fill the arrays of a padded batch. Every entry is written, padding too."""

import numpy as np

from slotwise.planner.arrays import Int32Grid
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.batch import PaddedBatch
from slotwise.planner.layouts.padded.cut.groups import context_blocks
from slotwise.planner.layouts.padded.cut.passes import num_prefill_logits
from slotwise.planner.layouts.padded.settings import PaddedRules, PaddedSettings
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import context_len
from slotwise.planner.stages.workspace import Workspace


@kernel
def fill_padded(step: Delta, work: Workspace, rules: PaddedRules, out: PaddedBatch) -> None:
    settings, block_ids = rules.settings, work.state.block_ids[0]
    if out.phase:  # Kernels see its index, which is 1 for a decode.
        _fill_decode_rows(step, settings, block_ids, out.needed_rows // out.num_reqs, out)
        _fill_decode_blocks(settings, block_ids, out.contiguous, out)
    else:
        _fill_prefill_tokens(step, settings, block_ids, out)
        _fill_context_blocks(step, settings, block_ids, out.blocks, out)


@kernel
def _fill_prefill_tokens(step: Delta, settings: PaddedSettings, block_ids: Int32Grid, out: PaddedBatch) -> None:
    size, (num_rows, width) = settings.block_size, out.positions.shape
    for row in range(num_rows):
        for token in range(width):
            out.positions[row, token] = out.token_groups[row, token] = out.slot_mapping[0, row, token] = -1
            out.token_indices[row, token] = 0
        out.query_lens[row] = out.context_lens[row] = 0

    row = token = num_logits = num_drafts = 0
    for request, index in enumerate(out.step_indices):
        fixed_row, context, query = step.rows[index], context_len(step, index), step.num_scheduled_tokens[index]
        out.query_lens[request], out.context_lens[request] = query, context
        if not settings.merged_prefill:
            row, token = request, 0
        column, offset = divmod(context, size)
        for position in range(context, context + query):
            out.positions[row, token], out.token_groups[row, token] = position, request
            out.token_indices[row, token] = fixed_row * settings.max_model_len + position
            out.slot_mapping[0, row, token] = block_ids[fixed_row, column] * size + offset
            token, offset = token + 1, offset + 1
            if offset == size:
                column, offset = column + 1, 0

        count = num_prefill_logits(step, settings, index)
        for back in range(count, 0, -1):
            out.logits_indices[num_logits], num_logits = row * width + token - back, num_logits + 1
        for back in range(step.num_draft_tokens[index], 0, -1):
            out.target_logits_indices[num_drafts], num_drafts = num_logits - 1 - back, num_drafts + 1
        out.bonus_logits_indices[request] = num_logits - 1 if count else -1


@kernel
def _fill_context_blocks(
    step: Delta, settings: PaddedSettings, block_ids: Int32Grid, blocks_per_row: int, out: PaddedBatch
) -> None:
    _pad_blocks(0, -1, 0, out)
    size, entry = settings.context_block_size, 0
    parts = settings.block_size // size
    for request, index in enumerate(out.step_indices):
        if not settings.merged_prefill:
            entry = request * blocks_per_row
        for at in range(context_blocks(step, settings, index)):
            out.block_list[entry] = _kernel_block(block_ids, step.rows[index], at, parts)
            out.block_groups[entry], out.block_usage[entry] = request, min(out.context_lens[request] - at * size, size)
            entry += 1


@kernel
def _fill_decode_rows(
    step: Delta, settings: PaddedSettings, block_ids: Int32Grid, rows_per_request: int, out: PaddedBatch
) -> None:
    """The rows that a request with fewer drafts leaves over are padding like any other."""
    size = settings.block_size
    for row in range(len(out.query_lens)):
        out.query_lens[row] = 0
    num_drafts = 0
    for request, index in enumerate(out.step_indices):
        fixed_row, first_row = step.rows[index], request * rows_per_request
        last_row = out.bonus_logits_indices[request] = first_row + step.num_draft_tokens[index]
        for row in range(first_row, last_row + 1):
            position = out.positions[row, 0] = out.context_lens[row] = context_len(step, index) + row - first_row
            out.query_lens[row], out.token_groups[row, 0], out.logits_indices[row] = 1, request, row
            out.token_indices[row, 0] = fixed_row * settings.max_model_len + position
            column, offset = divmod(position, size)
            out.slot_mapping[0, row, 0] = block_ids[fixed_row, column] * size + offset
            if row < last_row:
                out.target_logits_indices[num_drafts], num_drafts = row, num_drafts + 1

    num_pads = 0
    for row, is_real in enumerate(out.query_lens):
        if not is_real:
            out.positions[row, 0] = out.token_indices[row, 0] = out.context_lens[row] = out.logits_indices[row] = 0
            out.token_groups[row, 0] = -1
            first_slot = settings.scratch_block * settings.decode_block_size
            out.slot_mapping[0, row, 0], num_pads = first_slot + num_pads % settings.decode_block_size, num_pads + 1


@kernel
def _fill_decode_blocks(settings: PaddedSettings, block_ids: Int32Grid, contiguous: int, out: PaddedBatch) -> None:
    size, entry = settings.decode_block_size, 0
    parts = settings.block_size // size
    if contiguous:
        _pad_blocks(0, settings.scratch_block, 1, out)
    for row, is_real in enumerate(out.query_lens):
        if not is_real:
            continue
        fixed_row = out.idx_mapping[out.token_groups[row, 0]]
        last_column, offset = divmod(out.context_lens[row], size)
        at = np.uint32(0)  # Unsigned indices save a test for negative ones.
        for column in range(np.uint32(last_column + 1)):
            block = _kernel_block(block_ids, fixed_row, column, parts)
            at = np.uint32(block if contiguous else entry + column)
            out.block_list[at], out.block_groups[at], out.block_usage[at] = block, row, size
        out.block_usage[at], entry = offset + 1, entry + last_column + 1
    if not contiguous:
        _pad_blocks(entry, settings.scratch_block, 1, out)


@kernel
def _kernel_block(block_ids: Int32Grid, fixed_row: int, column: int, parts: int) -> int:
    """The id of a request's block, where each block of the cache counts as `parts` of them."""
    table = block_ids[np.uint32(fixed_row)]
    block: int = table[np.uint32(column)] if parts == 1 else table[column // parts] * parts + column % parts
    return block


@kernel
def _pad_blocks(start: int, block: int, usage: int, out: PaddedBatch) -> None:
    for entry in range(np.uint32(start), np.uint32(len(out.block_list))):
        out.block_list[entry], out.block_groups[entry], out.block_usage[entry] = block, -1, usage
