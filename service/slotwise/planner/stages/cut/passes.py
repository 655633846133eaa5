"""From the row order to sized passes: the prefill groups, then all decodes. Changes no state."""

import numpy as np

from slotwise.planner.arrays import Int32s
from slotwise.planner.buckets.lookup import decode_shape, prompt_shape
from slotwise.planner.delta import Columns
from slotwise.planner.kernel import kernel
from slotwise.planner.limits import MAX_BLOCK_LIST_ENTRIES, MAX_SLOTS_PER_STEP
from slotwise.planner.padded_settings import CutScratch, PaddedSettings, Pass
from slotwise.planner.settings import Scratch
from slotwise.planner.stages import faults
from slotwise.planner.stages.classify import context_len
from slotwise.planner.stages.cut.groups import (
    NO_NEED,
    Need,
    context_blocks,
    group_cheaply,
    group_greedily,
    with_request,
)
from slotwise.planner.stages.cut.sharing import LAST_WAVE, assign_waves, check_one_reader
from slotwise.planner.stages.faults import NOTHING, SOUND, Finding
from slotwise.planner.state import StateArrays


@kernel
def cut_passes(
    step: Columns, settings: PaddedSettings, state: StateArrays, scratch: Scratch, order: Int32s, cut: CutScratch
) -> tuple[Finding, int]:
    """Fill `cut.members` and `cut.passes`, in launch order, and return the number of passes."""
    finding: Finding = NOTHING
    if settings.contiguous_pa:
        finding = check_one_reader(step, state, scratch, settings.block_size, cut.readers)
    if finding[0] == SOUND:
        finding = assign_waves(step, state, scratch, settings.block_size, cut)
    if finding[0] != SOUND:
        return finding, 0

    num_prefills, num_waves = _prefills_first(order, cut.waves, cut.members)
    prefills = cut.members[:num_prefills]
    if settings.is_cheapest:
        num_groups = group_cheaply(step, settings, prefills, cut)
    else:
        num_groups = group_greedily(step, settings, prefills, cut.ends)

    num_passes = num_tokens = num_entries = 0
    for wave in range(num_waves + 1):
        # After the last wave comes one more group: the decodes.
        is_decode = wave == num_waves
        for group in range(int(num_prefills < len(order)) if is_decode else num_groups):
            if is_decode:
                sized = _size_decode(step, settings, cut, num_prefills, len(order))
            elif cut.waves[prefills[cut.ends[group] - 1]] == wave:
                sized = _size_prefill(step, settings, cut.members, cut.ends[group - 1] if group else 0, cut.ends[group])
            else:
                continue
            num_tokens += sized.rows * sized.query
            num_entries += sized.blocks if is_decode else sized.rows * sized.blocks
            if num_tokens > MAX_SLOTS_PER_STEP:
                return (faults.TOO_MANY_PADDED_TOKENS, cut.members[sized.start], 0, num_tokens, MAX_SLOTS_PER_STEP), 0
            if num_entries > MAX_BLOCK_LIST_ENTRIES:
                fault = faults.TOO_MANY_LISTED_BLOCKS
                return (fault, cut.members[sized.start], 0, num_entries, MAX_BLOCK_LIST_ENTRIES), 0
            for field, value in enumerate(sized):
                cut.passes[num_passes, field] = value
            num_passes += 1
    return NOTHING, num_passes


@kernel
def num_prefill_logits(step: Columns, settings: PaddedSettings, index: int) -> int:
    """One for the prompt's last token and each token after it. Drafts are always judged."""
    query, drafts = step.num_scheduled_tokens[index], step.num_draft_tokens[index]
    least = 1 + drafts if drafts or settings.always_one_logit else 0
    count: int = min(max(context_len(step, index) + query - step.num_prompt_tokens[index] + 1, least), query)
    return count


@kernel
def _prefills_first(order: Int32s, waves: Int32s, members: Int32s) -> tuple[int, int]:
    """Returns the numbers of prefills and of waves."""
    num_prefills = num_waves = 0
    for index in order:
        if waves[index] != LAST_WAVE:
            members[num_prefills] = index
            num_prefills, num_waves = num_prefills + 1, max(num_waves, waves[index] + 1)
    at = num_prefills
    for index in order:
        if waves[index] == LAST_WAVE:
            members[at], at = index, at + 1
    return num_prefills, num_waves


@kernel
def _size_prefill(step: Columns, settings: PaddedSettings, members: Int32s, start: int, end: int) -> Pass:
    need: Need = NO_NEED
    num_tokens = num_blocks = num_logits = num_drafts = 0
    for index in members[start:end]:
        need = with_request(need, step, settings, index)
        num_tokens += step.num_scheduled_tokens[index]
        num_blocks += context_blocks(step, settings, index)
        num_logits += num_prefill_logits(step, settings, index)
        num_drafts += step.num_draft_tokens[index]
    rows, query, blocks, is_warmed = prompt_shape(settings, need[0], need[1], need[2])
    return Pass(
        *(_whole(start), _whole(end), _whole(0), _whole(0)),
        *need,
        *(rows, query, blocks, _whole(is_warmed)),
        *(num_tokens, num_blocks, num_logits, num_drafts),
    )


@kernel
def _size_decode(step: Columns, settings: PaddedSettings, cut: CutScratch, start: int, end: int) -> Pass:
    """Each token takes a row and lists the blocks up to its own. Every request gets as many rows as the longest."""
    rows_per_request = num_tokens = num_blocks = 0
    for index in cut.members[start:end]:
        context, query = context_len(step, index), step.num_scheduled_tokens[index]
        for position in range(context, context + query):
            num_blocks += position // settings.block_size + 1
        rows_per_request, num_tokens = max(rows_per_request, query), num_tokens + query

    # A request's drafts read the same blocks from other rows, which one entry per block cannot say.
    contiguous = settings.contiguous_pa and rows_per_request == 1
    needed_rows, needed_blocks = (end - start) * rows_per_request, num_blocks
    if contiguous:
        needed_blocks = len(cut.readers)
        while cut.readers[needed_blocks - 1] < 0 or cut.waves[cut.readers[needed_blocks - 1]] != LAST_WAVE:
            needed_blocks -= 1
    rows, query, blocks, is_warmed = decode_shape(settings, needed_rows, needed_blocks, rows_per_request)
    if contiguous:
        blocks = min(blocks, settings.num_blocks + 1)
    return Pass(
        *(_whole(start), _whole(end), _whole(1), _whole(contiguous)),
        *(needed_rows, _whole(1), needed_blocks),
        *(rows, query, blocks, _whole(is_warmed)),
        *(num_tokens, num_blocks, rows, num_tokens - (end - start)),
    )


@kernel
def _whole(value: int) -> int:
    """Numba can loop only over a tuple whose fields have one type."""
    return np.int64(value)  # type: ignore[return-value]
