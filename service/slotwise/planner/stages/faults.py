"""What the stages can find wrong with a step, and how it is put to the worker."""

from slotwise.planner.errors import InputError, NoRoomError, OutOfTurnError, StepError, WireError, brief
from slotwise.planner.requests.delta import RUNNING, Delta
from slotwise.planner.shape import GRAPH_MODES

# A kernel reports (fault, index of the request, KV group, value, bound).
Finding = tuple[int, int, int, int, int]
(
    SOUND,
    SHORT_STEP,
    GARBLED_STEP,
    GARBLED_IDS,
    TOO_MANY_LISTED,
    OUT_OF_TURN,
    BAD_FINISHED_ROW,
    BAD_ROW,
    UNKNOWN,
    LISTED_TWICE,
    ID_TAKEN,
    TOO_MANY_REQUESTS,
    TOO_MANY_COPIES,
    COPY_OUTSIDE,
    PROMPT_TOO_LONG,
    CACHE_FAULTS,
    EMPTY_PROMPT,
    NEGATIVE_OUTPUT,
    NEGATIVE_COMPUTED,
    NOTHING_SCHEDULED,
    TOO_MANY_TOKENS,
    BAD_DRAFTS,
    REJECTED_MISSING,
    OLDER_REJECTED_MISSING,
    REJECTED_UNEXPECTED,
    BAD_REJECTED,
    PAST_MODEL_LEN,
    BAD_BLOCK_COUNT,
    TABLE_TOO_LONG,
    BLOCK_OUTSIDE,
    PAST_TABLE,
    WRITES_NULL_BLOCK,
    SLOT_TAKEN,
    BLOCK_SHARED,
    CIRCULAR_CONTEXT,
    TOO_MANY_PADDED_TOKENS,
    TOO_MANY_LISTED_BLOCKS,
    DECODE_AFTER_PREFILL,
    PLAN_TOO_LARGE,
    NO_ROOM,
    AGREED_UNSUPPORTED,
    AGREED_OUTSIDE,
    AGREED_UNALIGNED,
    AGREED_STATE_HAS_NO_GRAPH,
    AGREED_NOT_UNIFORM,
    AGREED_NOT_CAPTURED,
) = range(46)
NOTHING = SOUND, 0, 0, 0, 0

NO_DATA_PARALLEL = "ranks can agree on a shape only in the flat layout"
_WIRE_PROBLEMS = {
    SHORT_STEP: "is short: its header implies more than its {value} bytes",
    GARBLED_STEP: "is garbled: its tag, its header or its length of {value} bytes is wrong",
    GARBLED_IDS: "is garbled: it does not hold {value} request ids in UTF-8",
    TOO_MANY_LISTED: "lists more requests than max_tracked_requests",
}
# Field and problem. "blocks" stands for whichever of block_ids and new_block_ids the request sent.
_MESSAGES = {
    BAD_FINISHED_ROW: ("finished", "fixed row {value} holds no request"),
    BAD_ROW: ("id", "fixed row {value} is outside the table or held by another request"),
    UNKNOWN: ("id", "is unknown: fixed row {value} holds no request"),
    LISTED_TWICE: ("id", "is listed twice"),
    TOO_MANY_REQUESTS: ("requests", "the step has {value} requests, above max_num_seqs {bound}"),
    ID_TAKEN: ("id", "is already that of fixed row {value}"),
    TOO_MANY_COPIES: ("block_copies", "has {value} pairs, above the limit of {bound}"),
    COPY_OUTSIDE: ("block_copies", "block {value} is outside the cache of {bound} blocks"),
    PROMPT_TOO_LONG: ("num_prompt_tokens", "{value} is above max_model_len {bound}"),
    EMPTY_PROMPT: ("num_prompt_tokens", "must be at least 1, not {value}"),
    NEGATIVE_OUTPUT: ("num_output_tokens", "{value} is negative"),
    NEGATIVE_COMPUTED: ("num_computed_tokens", "{value} is negative"),
    NOTHING_SCHEDULED: ("num_scheduled_tokens", "must be at least 1, not {value}; leave an idle request out"),
    TOO_MANY_TOKENS: (
        "num_scheduled_tokens",
        "brings the step to {value} tokens, above max_num_batched_tokens {bound}",
    ),
    BAD_DRAFTS: (
        "num_draft_tokens",
        "{value} is outside 0 to {bound}, the lower of num_spec_tokens and num_scheduled_tokens - 1",
    ),
    REJECTED_MISSING: (
        "num_rejected_tokens",
        "is required under async_spec, since the request had {bound} drafts in the step before",
    ),
    OLDER_REJECTED_MISSING: (
        "num_rejected_tokens",
        "is required of every request past its prompt when async_scheduling_depth is above 2; send 0 for none",
    ),
    REJECTED_UNEXPECTED: ("num_rejected_tokens", "is {value}, but without async_spec the computed count is exact"),
    BAD_REJECTED: ("num_rejected_tokens", "{value} is outside 0 to {bound}, the drafts that can have been rejected"),
    PAST_MODEL_LEN: ("num_scheduled_tokens", "brings the request to {value} tokens, above max_model_len {bound}"),
    BAD_BLOCK_COUNT: ("blocks", "the counts do not add up to the {bound} block ids sent"),
    TABLE_TOO_LONG: ("blocks", "makes a table of {value} blocks in KV group {group}; max_model_len allows {bound}"),
    BLOCK_OUTSIDE: ("blocks", "block {value} of KV group {group} is outside the cache of {bound} blocks"),
    PAST_TABLE: ("block_ids", "position {value} is past the table of {bound} blocks in KV group {group}"),
    WRITES_NULL_BLOCK: ("block_ids", "position {value} would be written to null block {bound} in KV group {group}"),
    SLOT_TAKEN: ("block_ids", "slot {value} of KV group {group} is also written by a token of request {other}"),
    BLOCK_SHARED: (
        "block_ids",
        "block {value} is also read by request {other}, but under contiguous_pa a block has one reader; "
        "turn off either that or prefix caching",
    ),
    CIRCULAR_CONTEXT: (
        "block_ids",
        "its context in block {value} is written in this step by request {other}, which must run after it",
    ),
    DECODE_AFTER_PREFILL: (
        "order",
        "puts this decode in row {value}, behind prefill {other}, but the PCP split needs all decodes first",
    ),
    TOO_MANY_PADDED_TOKENS: ("num_scheduled_tokens", "pads the step to {value} tokens, above the limit of {bound}"),
    TOO_MANY_LISTED_BLOCKS: ("block_ids", "pads the step's lists to {value} blocks, above the limit of {bound}"),
    PLAN_TOO_LARGE: ("requests", "would make a plan of more than {bound} bytes"),
    AGREED_UNSUPPORTED: ("agreed", NO_DATA_PARALLEL),
    AGREED_OUTSIDE: (
        "agreed.num_tokens",
        "{value} is outside {group} (this rank's tokens) to {bound} (the longest batch)",
    ),
    AGREED_UNALIGNED: ("agreed.num_tokens", "{value} is no multiple of sequence_parallel_size"),
    AGREED_STATE_HAS_NO_GRAPH: ("agreed.graph_mode", "this step's attention state has no graph"),
    AGREED_NOT_UNIFORM: ("agreed.graph_mode", "FULL graphs take only uniform decodes, and this step is none"),
    AGREED_NOT_CAPTURED: ("agreed.num_tokens", "no {mode} graph of {value} tokens is captured"),
}


def refusal(delta: Delta, fault: int, index: int, group: int, value: int, bound: int) -> InputError:
    if fault == OUT_OF_TURN:
        return OutOfTurnError("is not the next one", "step")
    if fault == NO_ROOM:
        return NoRoomError(value)
    if fault in _WIRE_PROBLEMS:
        return WireError(_WIRE_PROBLEMS[fault].format(value=value), "step")
    field, problem = _MESSAGES[fault]
    if field == "blocks":
        field = "new_block_ids" if index < 0 or delta.admission[index] == RUNNING else "block_ids"
    other = brief(delta.req_ids[bound]) if "{other}" in problem else None
    problem = problem.format(group=group, value=value, bound=bound, other=other, mode=GRAPH_MODES[delta.agreed_mode])
    return StepError(problem, field, delta.req_ids[index] if index >= 0 else None)
