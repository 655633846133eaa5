"""Check a step against the config and the state, changing neither. Later kernels index with what passes here."""

from typing import Any

from slotwise.planner.arrays import ABSENT, Bools, Int32Grid, Int32s, UInt8s
from slotwise.planner.kernel import kernel
from slotwise.planner.requests.delta import NEW, RESUMED, RUNNING, Delta, count_ids
from slotwise.planner.requests.state import NUM_STEPS, StateArrays
from slotwise.planner.stages import faults
from slotwise.planner.stages.faults import NOTHING, SOUND, Finding
from slotwise.planner.stages.workspace import Scratch, StepSettings
from slotwise.planner.stages.writes import check_writes

_FREE, _TRACKED, _LISTED = range(3)


@kernel
def check(step: Delta, settings: StepSettings, state: StateArrays, scratch: Scratch) -> Finding:
    """Each check relies on those before it."""
    if max(step.num_reqs, step.num_finished) > len(state.tracked):
        return faults.TOO_MANY_LISTED, -1, 0, 0, 0
    num_new = 0
    for admission in step.admission:
        num_new += admission == NEW
    if count_ids(step.new_ids) != num_new:
        return faults.GARBLED_IDS, -1, 0, num_new, 0
    if step.number != state.counters[NUM_STEPS]:
        return faults.OUT_OF_TURN, -1, 0, 0, 0
    if len(step.rows) > settings.max_num_seqs:
        return faults.TOO_MANY_REQUESTS, settings.max_num_seqs, 0, len(step.rows), settings.max_num_seqs
    finding = _check_rows(step.finished_rows, step.rows, step.admission, state.tracked, scratch.status)
    if finding[0] == SOUND:
        finding = _check_counts(step, settings, state.num_draft_tokens)
    if finding[0] == SOUND:
        finding = _check_new_blocks(step, settings, state.num_blocks, scratch.sources)
    for group in range(len(settings.block_sizes)):
        if finding[0] == SOUND and settings.block_sizes[group]:
            finding = check_writes(step, settings, state, scratch, group)
    return finding


@kernel
def _check_rows(finished_rows: Int32s, rows: Int32s, admission: Int32s, tracked: Bools, status: UInt8s) -> Finding:
    for row in range(len(status)):
        status[row] = _TRACKED if tracked[row] else _FREE
    for row in finished_rows:
        if not 0 <= row < len(status) or status[row] == _FREE:
            return faults.BAD_FINISHED_ROW, -1, 0, row, 0
        status[row] = _FREE
    for index, row in enumerate(rows):
        if not 0 <= row < len(status) or not RUNNING <= admission[index] <= RESUMED:
            return faults.BAD_ROW, index, 0, row, 0
        if status[row] == _LISTED:
            return faults.LISTED_TWICE, index, 0, row, 0
        if (status[row] == _FREE) != (admission[index] == NEW):
            return faults.UNKNOWN if status[row] == _FREE else faults.BAD_ROW, index, 0, row, 0
        status[row] = _LISTED
    return NOTHING


@kernel
def _check_counts(step: Delta, settings: StepSettings, last_num_draft_tokens: Int32s) -> Finding:
    num_tokens = 0
    for index, row in enumerate(step.rows):
        computed, scheduled = step.num_computed_tokens[index], step.num_scheduled_tokens[index]
        if step.num_prompt_tokens[index] < 1:
            return faults.EMPTY_PROMPT, index, 0, step.num_prompt_tokens[index], 0
        if step.num_output_tokens[index] < 0:
            return faults.NEGATIVE_OUTPUT, index, 0, step.num_output_tokens[index], 0
        if computed < 0:
            return faults.NEGATIVE_COMPUTED, index, 0, computed, 0
        if scheduled < 1:
            return faults.NOTHING_SCHEDULED, index, 0, scheduled, 0
        num_tokens += scheduled
        if num_tokens > settings.max_num_batched_tokens:
            return faults.TOO_MANY_TOKENS, index, 0, num_tokens, settings.max_num_batched_tokens
        max_drafts = min(settings.num_spec_tokens, scheduled - 1)
        if not 0 <= step.num_draft_tokens[index] <= max_drafts:
            return faults.BAD_DRAFTS, index, 0, step.num_draft_tokens[index], max_drafts

        rejected, admission = step.num_rejected_tokens[index], step.admission[index]
        in_flight = last_num_draft_tokens[row] if settings.async_spec and admission == RUNNING else 0
        # Earlier steps are not remembered, so any request past its prompt may still have drafts in flight from them.
        older = settings.max_older_drafts if admission != RESUMED and computed > step.num_prompt_tokens[index] else 0
        if rejected == ABSENT:
            if in_flight:
                return faults.REJECTED_MISSING, index, 0, 0, in_flight
            if older and admission == RUNNING:
                return faults.OLDER_REJECTED_MISSING, index, 0, 0, 0
        elif rejected and not settings.async_spec:
            return faults.REJECTED_UNEXPECTED, index, 0, rejected, 0
        else:
            # A request seen for the first time may have a past elsewhere, as in a stateless call.
            max_rejected = older + (settings.num_spec_tokens if admission == NEW else in_flight)
            max_rejected = min(max_rejected, max(computed - 1, 0))
            if not 0 <= rejected <= max_rejected:
                return faults.BAD_REJECTED, index, 0, rejected, max_rejected

        seq_len = computed - max(rejected, 0) + scheduled
        if seq_len > settings.max_model_len:
            return faults.PAST_MODEL_LEN, index, 0, seq_len, settings.max_model_len
    return NOTHING


@kernel
def _check_new_blocks(step: Delta, settings: StepSettings, num_blocks: Int32Grid, sources: Int32Grid) -> Finding:
    """Also notes in `sources` where each request's new blocks start."""
    start = 0
    count: Any
    for entry, count in enumerate(step.num_new_blocks.flat):
        if count == 0:
            continue
        index, group = divmod(entry, len(num_blocks))
        if not 0 <= count <= len(step.new_block_ids) - start:
            return faults.BAD_BLOCK_COUNT, index, group, 0, len(step.new_block_ids)
        length = count + (num_blocks[group, step.rows[index]] if step.admission[index] == RUNNING else 0)
        if length > settings.table_widths[group]:
            return faults.TABLE_TOO_LONG, index, group, length, settings.table_widths[group]
        for source in range(start, start + count):
            if not 0 <= step.new_block_ids[source] < settings.num_blocks:
                return faults.BLOCK_OUTSIDE, index, group, step.new_block_ids[source], settings.num_blocks
        sources[group, index] = start
        start += count
    if start != len(step.new_block_ids):
        return faults.BAD_BLOCK_COUNT, -1, 0, 0, len(step.new_block_ids)
    return NOTHING
