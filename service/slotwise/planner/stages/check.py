"""Check a step against the config and the state, changing neither. Later kernels index with what passes here."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import ABSENT, Bools, Int32s, Int64s, UInt8s
from slotwise.planner.config import Config
from slotwise.planner.delta import NEW, RESUMED, RUNNING, Columns, Delta
from slotwise.planner.errors import StepError
from slotwise.planner.kernel import kernel
from slotwise.planner.state import RequestState

# A kernel reports (fault, index of the request, KV group, value, bound).
Finding = tuple[int, int, int, int, int]
(
    _SOUND,
    _BAD_FINISHED_ROW,
    _BAD_ROW,
    _UNKNOWN,
    _LISTED_TWICE,
    _TOO_MANY_REQUESTS,
    _EMPTY_PROMPT,
    _NEGATIVE_OUTPUT,
    _NEGATIVE_COMPUTED,
    _NOTHING_SCHEDULED,
    _TOO_MANY_TOKENS,
    _BAD_DRAFTS,
    _REJECTED_MISSING,
    _REJECTED_UNEXPECTED,
    _BAD_REJECTED,
    _PAST_MODEL_LEN,
    _BAD_BLOCK_COUNT,
    _TABLE_TOO_LONG,
    _BLOCK_OUTSIDE,
    _PAST_TABLE,
    _WRITES_NULL_BLOCK,
    _SLOT_TAKEN,
) = range(22)

# Field and problem. "blocks" stands for whichever of block_ids and new_block_ids the request sent.
_MESSAGES = {
    _BAD_FINISHED_ROW: ("finished", "fixed row {value} holds no request"),
    _BAD_ROW: ("id", "fixed row {value} is outside the table or held by another request"),
    _UNKNOWN: ("id", "is unknown: fixed row {value} holds no request"),
    _LISTED_TWICE: ("id", "is listed twice"),
    _TOO_MANY_REQUESTS: ("requests", "the step has {value} requests, above max_num_seqs {bound}"),
    _EMPTY_PROMPT: ("num_prompt_tokens", "must be at least 1, not {value}"),
    _NEGATIVE_OUTPUT: ("num_output_tokens", "{value} is negative"),
    _NEGATIVE_COMPUTED: ("num_computed_tokens", "{value} is negative"),
    _NOTHING_SCHEDULED: ("num_scheduled_tokens", "must be at least 1, not {value}; leave an idle request out"),
    _TOO_MANY_TOKENS: (
        "num_scheduled_tokens",
        "brings the step to {value} tokens, above max_num_batched_tokens {bound}",
    ),
    _BAD_DRAFTS: (
        "num_draft_tokens",
        "{value} is outside 0 to {bound}, the lower of num_spec_tokens and num_scheduled_tokens - 1",
    ),
    _REJECTED_MISSING: (
        "num_rejected_tokens",
        "is required under async_spec, since the request had {bound} drafts in the step before",
    ),
    _REJECTED_UNEXPECTED: ("num_rejected_tokens", "is {value}, but without async_spec the computed count is exact"),
    _BAD_REJECTED: ("num_rejected_tokens", "{value} is outside 0 to {bound}, the drafts that can have been rejected"),
    _PAST_MODEL_LEN: ("num_scheduled_tokens", "brings the request to {value} tokens, above max_model_len {bound}"),
    _BAD_BLOCK_COUNT: ("blocks", "the counts do not add up to the {bound} block ids sent"),
    _TABLE_TOO_LONG: ("blocks", "makes a table of {value} blocks in KV group {group}; max_model_len allows {bound}"),
    _BLOCK_OUTSIDE: ("blocks", "block {value} of KV group {group} is outside the cache of {bound} blocks"),
    _PAST_TABLE: ("block_ids", "position {value} is past the table of {bound} blocks in KV group {group}"),
    _WRITES_NULL_BLOCK: ("block_ids", "position {value} would be written to null block {bound} in KV group {group}"),
    _SLOT_TAKEN: ("block_ids", "slot {value} of KV group {group} is also written by a token of request {other!r}"),
}

_FREE, _TRACKED, _LISTED = range(3)
# A run is the slots that one request writes in one block.
_BLOCK, _FIRST_SLOT, _END_SLOT, _WRITER = range(4)


class _Limits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    num_spec_tokens: int
    async_spec: int
    num_blocks: int
    null_block: int  # -1 for none.


class Checker:
    def __init__(self, config: Config) -> None:
        limits = _Limits(
            config.max_num_seqs,
            config.max_num_batched_tokens,
            config.max_model_len,
            config.num_spec_tokens,
            int(config.async_spec),
            config.num_blocks,
            -1 if config.null_block is None else config.null_block,
        )
        self._limits = tuple(limits)
        self._table_widths = np.array(config.table_widths, np.int32)
        # 0 marks a group without per-token slots.
        self._block_sizes = np.array([0 if each.recurrent else each.block_size for each in config.kv_groups], np.int32)
        self._status = np.empty(config.max_tracked_requests, np.uint8)
        max_runs = 2 * config.max_num_seqs + config.max_num_batched_tokens // min(
            g.block_size for g in config.kv_groups
        )
        self._runs = np.empty((max_runs, 4), np.int64)
        self._buckets = np.empty(8 * max_runs, np.int32)

    def check(self, delta: Delta, state: RequestState) -> None:
        finding = _check(
            tuple(delta.columns),  # Numba takes a plain tuple several times faster than a named one.
            self._limits,
            self._table_widths,
            self._block_sizes,
            state.tracked,
            state.num_draft_tokens,
            state.num_blocks,
            state.block_ids,
            self._status,
            self._runs,
            self._buckets,
        )
        if finding[0] != _SOUND:
            raise _error(delta, *finding)


def _error(delta: Delta, fault: int, index: int, group: int, value: int, bound: int) -> StepError:
    field, problem = _MESSAGES[fault]
    if field == "blocks":
        field = "new_block_ids" if index < 0 or delta.columns.admission[index] == RUNNING else "block_ids"
    other = delta.req_ids[bound] if fault == _SLOT_TAKEN else None
    problem = problem.format(group=group, value=value, bound=bound, other=other)
    return StepError(problem, field, delta.req_ids[index] if index >= 0 else None)


@kernel
def _check(
    columns: tuple[Int32s, ...],
    limit_values: tuple[int, ...],
    table_widths: Int32s,
    block_sizes: Int32s,
    tracked: Bools,
    last_num_draft_tokens: Int32s,
    num_blocks: Int32s,
    block_ids: Int32s,
    status: UInt8s,
    runs: Int64s,
    buckets: Int32s,
) -> Finding:
    """Each check relies on those before it."""
    step, limits = Columns(*columns), _Limits(*limit_values)
    if len(step.rows) > limits.max_num_seqs:
        return _TOO_MANY_REQUESTS, limits.max_num_seqs, 0, len(step.rows), limits.max_num_seqs
    finding = _check_rows(step.finished_rows, step.rows, step.admission, tracked, status)
    if finding[0] == _SOUND:
        finding = _check_counts(step, limits, last_num_draft_tokens)
    if finding[0] == _SOUND:
        finding = _check_new_blocks(step, limits.num_blocks, table_widths, num_blocks)
    for group, size in enumerate(block_sizes):
        if finding[0] == _SOUND and size:
            finding = _check_writes(step, group, size, limits.null_block, num_blocks, block_ids, runs, buckets)
    return finding


@kernel
def _check_rows(finished_rows: Int32s, rows: Int32s, admission: Int32s, tracked: Bools, status: UInt8s) -> Finding:
    for row in range(len(status)):
        status[row] = _TRACKED if tracked[row] else _FREE
    for row in finished_rows:
        if not 0 <= row < len(status) or status[row] == _FREE:
            return _BAD_FINISHED_ROW, -1, 0, row, 0
        status[row] = _FREE
    for index, row in enumerate(rows):
        if not 0 <= row < len(status) or not RUNNING <= admission[index] <= RESUMED:
            return _BAD_ROW, index, 0, row, 0
        if status[row] == _LISTED:
            return _LISTED_TWICE, index, 0, row, 0
        if (status[row] == _FREE) != (admission[index] == NEW):
            return _UNKNOWN if status[row] == _FREE else _BAD_ROW, index, 0, row, 0
        status[row] = _LISTED
    return _SOUND, 0, 0, 0, 0


@kernel
def _check_counts(step: Columns, limits: _Limits, last_num_draft_tokens: Int32s) -> Finding:
    num_tokens = 0
    for index, row in enumerate(step.rows):
        computed, scheduled = step.num_computed_tokens[index], step.num_scheduled_tokens[index]
        if step.num_prompt_tokens[index] < 1:
            return _EMPTY_PROMPT, index, 0, step.num_prompt_tokens[index], 0
        if step.num_output_tokens[index] < 0:
            return _NEGATIVE_OUTPUT, index, 0, step.num_output_tokens[index], 0
        if computed < 0:
            return _NEGATIVE_COMPUTED, index, 0, computed, 0
        if scheduled < 1:
            return _NOTHING_SCHEDULED, index, 0, scheduled, 0
        num_tokens += scheduled
        if num_tokens > limits.max_num_batched_tokens:
            return _TOO_MANY_TOKENS, index, 0, num_tokens, limits.max_num_batched_tokens
        max_drafts = min(limits.num_spec_tokens, scheduled - 1)
        if not 0 <= step.num_draft_tokens[index] <= max_drafts:
            return _BAD_DRAFTS, index, 0, step.num_draft_tokens[index], max_drafts

        rejected, admission = step.num_rejected_tokens[index], step.admission[index]
        in_flight = last_num_draft_tokens[row] if limits.async_spec and admission == RUNNING else 0
        if rejected == ABSENT:
            if in_flight:
                return _REJECTED_MISSING, index, 0, 0, in_flight
        elif rejected and not limits.async_spec:
            return _REJECTED_UNEXPECTED, index, 0, rejected, 0
        else:
            # A request seen for the first time may have a past elsewhere, as in a stateless call.
            max_rejected = min(limits.num_spec_tokens if admission == NEW else in_flight, max(computed - 1, 0))
            if not 0 <= rejected <= max_rejected:
                return _BAD_REJECTED, index, 0, rejected, max_rejected

        seq_len = computed - max(rejected, 0) + scheduled
        if seq_len > limits.max_model_len:
            return _PAST_MODEL_LEN, index, 0, seq_len, limits.max_model_len
    return _SOUND, 0, 0, 0, 0


@kernel
def _check_new_blocks(step: Columns, cache_blocks: int, table_widths: Int32s, num_blocks: Int32s) -> Finding:
    start = 0
    for index, row in enumerate(step.rows):
        for group in range(len(table_widths)):
            count = step.num_new_blocks[index, group]
            if count == 0:
                continue
            if not 0 <= count <= len(step.new_block_ids) - start:
                return _BAD_BLOCK_COUNT, index, group, 0, len(step.new_block_ids)
            length = count + (num_blocks[group, row] if step.admission[index] == RUNNING else 0)
            if length > table_widths[group]:
                return _TABLE_TOO_LONG, index, group, length, table_widths[group]
            for source in range(start, start + count):
                if not 0 <= step.new_block_ids[source] < cache_blocks:
                    return _BLOCK_OUTSIDE, index, group, step.new_block_ids[source], cache_blocks
            start += count
    if start != len(step.new_block_ids):
        return _BAD_BLOCK_COUNT, -1, 0, 0, len(step.new_block_ids)
    return _SOUND, 0, 0, 0, 0


@kernel
def _check_writes(
    step: Columns,
    group: int,
    block_size: int,
    null_block: int,
    num_blocks: Int32s,
    block_ids: Int32s,
    runs: Int64s,
    buckets: Int32s,
) -> Finding:
    """Every token needs a slot of its own, in the table as it will be after this step."""
    num_runs = next_source = 0
    for index, row in enumerate(step.rows):
        source = next_source
        for each in range(step.num_new_blocks.shape[1]):
            source += step.num_new_blocks[index, each] if each < group else 0
            next_source += step.num_new_blocks[index, each]
        kept = num_blocks[group, row] if step.admission[index] == RUNNING else 0
        length = kept + step.num_new_blocks[index, group]
        position = step.num_computed_tokens[index] - max(step.num_rejected_tokens[index], 0)
        end = position + step.num_scheduled_tokens[index]
        if end > length * block_size:
            return _PAST_TABLE, index, group, max(position, length * block_size), length

        column = position // block_size
        while position < end:
            block = block_ids[group, row, column] if column < kept else step.new_block_ids[source + column - kept]
            if block == null_block:
                return _WRITES_NULL_BLOCK, index, group, position, null_block
            run_end = min(end, (column + 1) * block_size)
            runs[num_runs, _FIRST_SLOT] = (block - column) * block_size + position
            runs[num_runs, _END_SLOT] = (block - column) * block_size + run_end
            runs[num_runs, _BLOCK], runs[num_runs, _WRITER] = block, index
            num_runs, position, column = num_runs + 1, run_end, column + 1
    return _check_overlaps(runs[:num_runs], group, buckets)


@kernel
def _check_overlaps(runs: Int64s, group: int, buckets: Int32s) -> Finding:
    """Runs go into a hash table by block, so the cost follows the step's size, not the cache's or the contexts'."""
    bits = 1
    while 1 << bits < 4 * len(runs):
        bits += 1
    for bucket in range(1 << bits):
        buckets[bucket] = -1
    for run in range(len(runs)):
        first_slot, end_slot = runs[run, _FIRST_SLOT], runs[run, _END_SLOT]
        bucket = (runs[run, _BLOCK] * 0x9E3779B1 & 0xFFFFFFFF) >> (32 - bits)
        while buckets[bucket] >= 0:
            other = buckets[bucket]
            if first_slot < runs[other, _END_SLOT] and runs[other, _FIRST_SLOT] < end_slot:
                slot = max(first_slot, runs[other, _FIRST_SLOT])
                return _SLOT_TAKEN, runs[run, _WRITER], group, slot, runs[other, _WRITER]
            bucket = (bucket + 1) & ((1 << bits) - 1)
        buckets[bucket] = run
    return _SOUND, 0, 0, 0, 0
