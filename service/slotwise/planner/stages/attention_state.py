"""Which of Ascend's attention kernels a step runs. A state says little about the requests: count none from it."""

from typing import NamedTuple

from slotwise.planner.config import Config
from slotwise.planner.delta import Columns
from slotwise.planner.kernel import kernel
from slotwise.planner.sharded_batch import AttentionState


class Likeness(NamedTuple):
    """What holds for every request of a step, before any split."""

    no_context: bool
    one_token: bool
    one_token_besides_drafts: bool
    decode_query_len: bool


@kernel
def likeness(step: Columns, decode_query_len: int) -> tuple[bool, bool, bool, bool]:
    """An idle rank's step is like a uniform decode."""
    no_context, one_token = len(step.rows) > 0, len(step.rows) > 0 or decode_query_len == 1
    besides_drafts = same_len = True
    for index, scheduled in enumerate(step.num_scheduled_tokens):
        no_context &= step.num_computed_tokens[index] == 0
        one_token &= scheduled == 1
        besides_drafts &= scheduled - step.num_draft_tokens[index] == 1
        same_len &= scheduled == decode_query_len
    return no_context, one_token, besides_drafts, same_len


def attention_states(config: Config, every: Likeness) -> tuple[AttentionState, AttentionState]:
    """The step's state, and the one for the attention backend."""
    speculates = config.num_spec_tokens > 0
    is_mtp = speculates and config.spec_method == "mtp"
    if every.no_context:
        return "PrefillNoCache", "PrefillNoCache"
    if config.graph_rule == "acl_310p" and speculates and every.decode_query_len:
        return "SpecDecoding", "SpecDecoding"
    if every.one_token and not is_mtp:
        return "DecodeOnly", "DecodeOnly"
    if every.one_token_besides_drafts:
        return "SpecDecoding", "SpecDecoding" if is_mtp else "ChunkedPrefill"
    return ("ChunkedPrefill", "ChunkedPrefill") if config.chunked_prefill else ("PrefillCacheHit", "PrefillCacheHit")


def state_allows_graph(config: Config, every: Likeness, backend_state: AttentionState) -> bool:
    if config.graph_rule != "acl_310p":
        return True
    if config.num_spec_tokens:
        return backend_state == "SpecDecoding" and every.decode_query_len
    return backend_state in ("PrefillNoCache", "DecodeOnly")
