"""Check a step against the config and the state, changing neither. Later kernels index with what passes here."""

from typing import Any

from slotwise.planner.arrays import ABSENT, Bools, Int32Grid, Int32s, UInt8s
from slotwise.planner.kernel import kernel
from slotwise.planner.limits import MAX_BLOCK_COPIES
from slotwise.planner.requests.delta import NEW, RESUMED, RUNNING, Delta, count_ids, id_end, id_hash
from slotwise.planner.requests.state import NUM_STEPS, StateArrays
from slotwise.planner.stages import faults
from slotwise.planner.stages.faults import NOTHING, SOUND, Finding
from slotwise.planner.stages.workspace import FREE, LISTED, TRACKED, Scratch, StepSettings
from slotwise.planner.stages.writes import check_coverage, index_writes

_GIVEN_UP = 4  # Added to the status of a finished row while ids are checked.


@kernel
def check(step: Delta, copies: Int32Grid, settings: StepSettings, state: StateArrays, scratch: Scratch) -> Finding:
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
    if finding[0] == SOUND and num_new:
        finding = _check_ids(step, state, scratch)
    if finding[0] == SOUND:
        finding = _check_copies(copies, settings.num_blocks)
    if finding[0] == SOUND:
        finding = _check_counts(step, settings, state.num_draft_tokens)
    if finding[0] == SOUND:
        finding = _check_new_blocks(step, settings, state.num_blocks, scratch.sources)
    for group in range(len(settings.block_sizes)):
        if finding[0] == SOUND and settings.block_sizes[group]:
            finding = check_coverage(step, settings, state, group)
        # The guard finds all that this does, and more, in the groups that it watches.
        if finding[0] == SOUND and settings.block_sizes[group] and not state.owners.spans[group]:
            finding = index_writes(step, settings, state, scratch, group)
    return finding


@kernel
def _check_rows(finished_rows: Int32s, rows: Int32s, admission: Int32s, tracked: Bools, status: UInt8s) -> Finding:
    for row in range(len(status)):
        status[row] = TRACKED if tracked[row] else FREE
    for row in finished_rows:
        if not 0 <= row < len(status) or status[row] == FREE:
            return faults.BAD_FINISHED_ROW, -1, 0, row, 0
        status[row] = FREE
    for index, row in enumerate(rows):
        if not 0 <= row < len(status) or not RUNNING <= admission[index] <= RESUMED:
            return faults.BAD_ROW, index, 0, row, 0
        if status[row] == LISTED:
            return faults.LISTED_TWICE, index, 0, row, 0
        if (status[row] == FREE) != (admission[index] == NEW):
            return faults.UNKNOWN if status[row] == FREE else faults.BAD_ROW, index, 0, row, 0
        status[row] = LISTED
    return NOTHING


@kernel
def _check_ids(step: Delta, state: StateArrays, scratch: Scratch) -> Finding:
    """No new id may be that of a request which stays, or of another new one."""
    starts, hashes, ids, num_new, start = scratch.seats, scratch.regions, step.new_ids, 0, 0
    for row in step.finished_rows:  # Such a row may be listed again, but not under its old id.
        scratch.status[row] += _GIVEN_UP
    finding: Finding = NOTHING
    for index in range(len(step.rows)):
        if step.admission[index] != NEW:
            continue
        req_id = ids[start : id_end(ids, start)]
        its_hash, num_alike = id_hash(req_id), 0
        for row in range(len(state.id_hashes)):  # This loop is vectorised, and the next one hardly ever runs.
            num_alike += state.id_hashes[row] == its_hash
        for row in range(len(state.id_hashes) if num_alike else 0):
            stays = state.tracked[row] and scratch.status[row] < _GIVEN_UP
            if stays and state.id_hashes[row] == its_hash and _are_equal(req_id, state.ids[row, : state.id_lens[row]]):
                finding = faults.ID_TAKEN, index, 0, row, 0
        for other in range(num_new):
            if hashes[other] == its_hash and _are_equal(req_id, ids[starts[other] : id_end(ids, starts[other])]):
                finding = faults.LISTED_TWICE, index, 0, 0, 0
        starts[num_new], hashes[num_new], num_new, start = start, its_hash, num_new + 1, start + len(req_id) + 1
        if finding[0] != SOUND:
            break
    for row in step.finished_rows:
        scratch.status[row] -= _GIVEN_UP
    return finding


@kernel
def _are_equal(one: UInt8s, other: UInt8s) -> bool:
    are_equal = len(one) == len(other)
    for at in range(len(one) if are_equal else 0):
        are_equal &= one[at] == other[at]
    return are_equal


@kernel
def _check_copies(copies: Int32Grid, num_blocks: int) -> Finding:
    if len(copies) > MAX_BLOCK_COPIES:
        return faults.TOO_MANY_COPIES, -1, 0, len(copies), MAX_BLOCK_COPIES
    block: Any
    for block in copies.flat:
        if not 0 <= block < num_blocks:
            return faults.COPY_OUTSIDE, -1, 0, block, num_blocks
    return NOTHING


@kernel
def _check_counts(step: Delta, settings: StepSettings, last_num_draft_tokens: Int32s) -> Finding:
    num_tokens = 0
    for index, row in enumerate(step.rows):
        computed, scheduled = step.num_computed_tokens[index], step.num_scheduled_tokens[index]
        if step.num_prompt_tokens[index] < 1:
            return faults.EMPTY_PROMPT, index, 0, step.num_prompt_tokens[index], 0
        if step.num_prompt_tokens[index] > settings.max_model_len:
            return faults.PROMPT_TOO_LONG, index, 0, step.num_prompt_tokens[index], settings.max_model_len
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
