"""Which of Ascend's attention kernels a step runs. A state says little about the requests: count none from it."""

from typing import NamedTuple

from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.ascend.batch import ATTENTION_STATES
from slotwise.planner.requests.delta import Delta

_NO_CACHE, _CACHE_HIT, _DECODE_ONLY, _CHUNKED_PREFILL, _SPEC_DECODING = range(len(ATTENTION_STATES))


class AttentionRule(NamedTuple):
    decode_query_len: int
    is_mtp: bool
    is_310p: bool
    chunked_prefill: bool


@kernel
def attention_states(step: Delta, rule: AttentionRule) -> tuple[int, int, bool]:
    """The step's state, the one for the attention backend, and whether the step may run in a graph."""
    # What holds for every request, before any split. An idle rank's step is like a uniform decode.
    no_context, one_token = len(step.rows) > 0, len(step.rows) > 0 or rule.decode_query_len == 1
    one_token_besides_drafts = whole_decodes = True
    for index, scheduled in enumerate(step.num_scheduled_tokens):
        no_context &= step.num_computed_tokens[index] == 0
        one_token &= scheduled == 1
        one_token_besides_drafts &= scheduled - step.num_draft_tokens[index] == 1
        whole_decodes &= scheduled == rule.decode_query_len

    speculates_on_310p = rule.is_310p and rule.decode_query_len > 1
    if no_context:
        return _NO_CACHE, _NO_CACHE, not speculates_on_310p
    if speculates_on_310p and whole_decodes:
        return _SPEC_DECODING, _SPEC_DECODING, True
    if one_token and not rule.is_mtp:
        return _DECODE_ONLY, _DECODE_ONLY, not speculates_on_310p
    if one_token_besides_drafts:
        return _SPEC_DECODING, _SPEC_DECODING if rule.is_mtp else _CHUNKED_PREFILL, not rule.is_310p
    state = _CHUNKED_PREFILL if rule.chunked_prefill else _CACHE_HIT
    return state, state, not rule.is_310p
