"""From the row order to the batches' headers: the prefill groups, then all decodes. Changes no state."""

from typing import Any, NamedTuple

from slotwise.planner.arrays import Int32s, Int64s
from slotwise.planner.counts import DECODE, EXTEND, KV_BLOCKS, PADDING_TOKENS, PREFILL
from slotwise.planner.format import kernel_view
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.batch import PaddedBatch
from slotwise.planner.layouts.padded.buckets.lookup import contiguous_shape, decode_shape, prompt_shape
from slotwise.planner.layouts.padded.buckets.warm_up import is_decode_warmed, is_prompt_warmed
from slotwise.planner.layouts.padded.bypass import WARMED, why_bypass, why_missed
from slotwise.planner.layouts.padded.cut.costs import is_over_budget, whole_attention_bytes
from slotwise.planner.layouts.padded.cut.groups import (
    NO_NEED,
    Need,
    context_blocks,
    group_cheaply,
    group_greedily,
    with_request,
)
from slotwise.planner.layouts.padded.cut.sharing import LAST_WAVE, assign_waves, check_one_reader
from slotwise.planner.layouts.padded.settings import CutScratch, PaddedRules, PaddedSettings
from slotwise.planner.limits import MAX_BLOCK_LIST_ENTRIES, MAX_SLOTS_PER_STEP
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import context_len
from slotwise.planner.settings.bucketing import Bucket
from slotwise.planner.shape import EAGER, FULL
from slotwise.planner.stages import faults
from slotwise.planner.stages.classify import runs_as_decode
from slotwise.planner.stages.faults import NOTHING, SOUND, Finding
from slotwise.planner.stages.pipeline import add_batch
from slotwise.planner.stages.workspace import Workspace
from slotwise.planner.stages.writes import block_at, index_writes

_Header: Any = kernel_view(PaddedBatch, with_arrays=False)
_QUERY_LENGTH, _PREFILL_PAD_ROWS, _DECODE_PAD_ROWS, _PADDING_BLOCKS = range(PADDING_TOKENS, PADDING_TOKENS + 4)


class _Pass(NamedTuple):
    need: Bucket
    shape: Bucket
    is_covered: bool
    contiguous: bool
    num_tokens: int
    num_blocks: int  # Real entries of the block list.
    num_logits: int
    num_drafts: int


@kernel
def cut_passes(step: Delta, work: Workspace, rules: PaddedRules, order: Int32s, _: bool, counts: Int64s) -> Finding:
    """Add the batches in launch order."""
    if step.agreed_tokens:
        return faults.AGREED_UNSUPPORTED, -1, 0, 0, 0
    (settings, cut), state, scratch = rules, work.state, work.scratch
    finding: Finding = NOTHING
    if settings.contiguous_pa:
        finding = check_one_reader(step, state, scratch, settings.block_size, cut.readers)
    if finding[0] == SOUND:
        num_decodes = 0
        for index in range(len(order)):
            num_decodes += runs_as_decode(step, index)
        if num_decodes < len(order):  # Only prefills look up who writes their context.
            index_writes(step, work.settings, state, scratch, 0)
        finding = assign_waves(step, state, scratch, settings.block_size, cut)
    if finding[0] != SOUND:
        return finding

    num_prefills, num_waves = _prefills_first(order, cut.waves, cut.members)
    prefills = cut.members[:num_prefills]
    if settings.is_cheapest:
        num_groups = group_cheaply(step, settings, prefills, cut)
    else:
        num_groups = group_greedily(step, settings, prefills, cut.ends)

    num_tokens = num_entries = 0
    for wave in range(num_waves + 1):
        # After the last wave comes one more group: the decodes.
        is_decode = wave == num_waves
        for group in range(int(num_prefills < len(order)) if is_decode else num_groups):
            if is_decode:
                members = cut.members[num_prefills : len(order)]
                sized = _size_decode(step, work, settings, cut, members)
            elif cut.waves[prefills[cut.ends[group] - 1]] == wave:
                members = cut.members[cut.ends[group - 1] if group else 0 : cut.ends[group]]
                sized = _size_prefill(step, settings, members)
            else:
                continue
            rows, query, blocks = sized.shape
            num_tokens, num_entries = num_tokens + rows * query, num_entries + blocks * (1 if is_decode else rows)
            if num_tokens > MAX_SLOTS_PER_STEP:
                return faults.TOO_MANY_PADDED_TOKENS, members[0], 0, num_tokens, MAX_SLOTS_PER_STEP
            if num_entries > MAX_BLOCK_LIST_ENTRIES:
                return faults.TOO_MANY_LISTED_BLOCKS, members[0], 0, num_entries, MAX_BLOCK_LIST_ENTRIES
            count_pass(counts, is_decode, sized.need[0], sized.shape, sized.num_tokens, sized.num_blocks)
            finding = add_batch(work.out, _header_of(settings, sized, is_decode, len(members)), members)
            if finding[0] != SOUND:
                return finding
    return NOTHING


@kernel
def count_pass(counts: Int64s, is_decode: bool, needed_rows: int, shape: Bucket, tokens: int, blocks: int) -> None:
    """Blocks count as decode in a decode batch, as extend in a prefill batch with context, and else as prefill."""
    rows, query, width = shape
    if is_decode:
        phase, num_entries = DECODE, width
        counts[_DECODE_PAD_ROWS] += rows - tokens
    else:
        phase, num_entries = EXTEND if blocks else PREFILL, rows * width
        counts[_QUERY_LENGTH] += needed_rows * query - tokens
        counts[_PREFILL_PAD_ROWS] += (rows - needed_rows) * query
    counts[KV_BLOCKS + phase] += blocks
    counts[_PADDING_BLOCKS + phase] += num_entries - blocks


@kernel
def _header_of(settings: PaddedSettings, sized: _Pass, is_decode: bool, num_reqs: int) -> Any:
    (rows, query, blocks), need, reason = sized.shape, sized.need, why_bypass(settings, sized.shape, is_decode)
    largest = settings.largest_decode if is_decode else settings.largest_prompt
    memory = whole_attention_bytes(settings, rows * (settings.kv_width > 0 and not is_decode), query, blocks)
    is_warmed = sized.is_covered and (
        is_decode_warmed(settings, rows, blocks, sized.contiguous)
        if is_decode
        else is_prompt_warmed(settings, rows, query, blocks)
    )
    mode, miss = EAGER if reason else FULL, WARMED if is_warmed else why_missed(largest, need, sized.is_covered)
    over_budget = not is_decode and is_over_budget(settings, rows, query, blocks)
    # In the order of PaddedBatch's fields, since Numba cannot take this many by name.
    kinds = mode, reason, is_decode, miss, sized.contiguous, over_budget
    return _Header(*memory, *kinds, num_reqs, sized.num_tokens, sized.num_drafts, sized.num_logits, *sized.shape, *need)


@kernel
def num_prefill_logits(step: Delta, settings: PaddedSettings, index: int) -> int:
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
def _size_prefill(step: Delta, settings: PaddedSettings, members: Int32s) -> _Pass:
    need: Need = NO_NEED
    num_tokens = num_blocks = num_logits = num_drafts = 0
    for index in members:
        need = with_request(need, step, settings, index)
        num_tokens += step.num_scheduled_tokens[index]
        num_blocks += context_blocks(step, settings, index)
        num_logits += num_prefill_logits(step, settings, index)
        num_drafts += step.num_draft_tokens[index]
    rows, query, blocks, is_covered = prompt_shape(settings, need[0], need[1], need[2])
    return _Pass(need, (rows, query, blocks), is_covered, False, num_tokens, num_blocks, num_logits, num_drafts)


@kernel
def _size_decode(step: Delta, work: Workspace, settings: PaddedSettings, cut: CutScratch, members: Int32s) -> _Pass:
    """Each token takes a row and lists the blocks up to its own. Every request gets as many rows as the longest."""
    rows_per_request = num_tokens = num_blocks = 0
    for index in members:
        context, query = context_len(step, index), step.num_scheduled_tokens[index]
        for position in range(context, context + query):
            num_blocks += position // settings.decode_block_size + 1
        rows_per_request, num_tokens = max(rows_per_request, query), num_tokens + query

    # A request's drafts read the same blocks from other rows, which one entry per block cannot say.
    contiguous = settings.contiguous_pa and rows_per_request == 1
    needed_rows, needed_blocks = len(members) * rows_per_request, num_blocks
    if contiguous:
        needed_blocks = _contiguous_len(step, work, settings, cut)
        rows, query, blocks, is_covered = contiguous_shape(settings, needed_rows, num_blocks, needed_blocks)
    else:
        rows, query, blocks, is_covered = decode_shape(settings, needed_rows, needed_blocks, rows_per_request)
    need, shape = (needed_rows, 1, needed_blocks), (rows, query, blocks)
    return _Pass(need, shape, is_covered, contiguous, num_tokens, num_blocks, rows, num_tokens - len(members))


@kernel
def _contiguous_len(step: Delta, work: Workspace, settings: PaddedSettings, cut: CutScratch) -> int:
    """One more than the highest id that a decode reads."""
    block = len(cut.readers) - 1
    while cut.readers[block] < 0 or cut.waves[cut.readers[block]] != LAST_WAVE:
        block -= 1
    column, last_read = divmod(context_len(step, cut.readers[block]), settings.block_size)
    if block_at(step, work.state, work.scratch, 0, cut.readers[block], column) != block:
        last_read = settings.block_size - 1
    length: int = (block * settings.block_size + last_read) // settings.decode_block_size + 1
    return length
