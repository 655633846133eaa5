"""What the check stage can find, and how it is put to the worker."""

from slotwise.planner.delta import RUNNING, Delta
from slotwise.planner.errors import StepError, brief

# A kernel reports (fault, index of the request, KV group, value, bound).
Finding = tuple[int, int, int, int, int]
(
    SOUND,
    BAD_FINISHED_ROW,
    BAD_ROW,
    UNKNOWN,
    LISTED_TWICE,
    TOO_MANY_REQUESTS,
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
) = range(28)
NOTHING = SOUND, 0, 0, 0, 0

# Field and problem. "blocks" stands for whichever of block_ids and new_block_ids the request sent.
_MESSAGES = {
    BAD_FINISHED_ROW: ("finished", "fixed row {value} holds no request"),
    BAD_ROW: ("id", "fixed row {value} is outside the table or held by another request"),
    UNKNOWN: ("id", "is unknown: fixed row {value} holds no request"),
    LISTED_TWICE: ("id", "is listed twice"),
    TOO_MANY_REQUESTS: ("requests", "the step has {value} requests, above max_num_seqs {bound}"),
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
}


def step_error(delta: Delta, fault: int, index: int, group: int, value: int, bound: int) -> StepError:
    field, problem = _MESSAGES[fault]
    if field == "blocks":
        field = "new_block_ids" if index < 0 or delta.columns.admission[index] == RUNNING else "block_ids"
    other = brief(delta.req_ids[bound]) if "{other}" in problem else None
    problem = problem.format(group=group, value=value, bound=bound, other=other)
    return StepError(problem, field, delta.req_ids[index] if index >= 0 else None)
