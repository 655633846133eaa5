"""Pick the padded shape and the graph."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from slotwise.planner.batch import Reason
from slotwise.planner.capture_sizes import at_most, whole_decodes
from slotwise.planner.config import Config
from slotwise.planner.errors import StepError, brief
from slotwise.planner.step import GRAPH_MODES, Agreed, GraphMode


class Shape(NamedTuple):
    """How a load runs. Between data-parallel ranks, this is a rank's proposal."""

    graph_mode: GraphMode
    num_tokens: int
    num_tokens_after_padding: int
    num_reqs_after_padding: int | None  # Set where the graph fixes the number of requests.
    uniform_decode: bool
    reason: Reason | None  # Set exactly when `graph_mode` is NONE.


class Dispatcher:
    """A config's captured graphs: FULL ones for uniform decodes, and general ones for any batch."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._query_len = query_len = config.decode_query_len
        sizes = config.capture_sizes
        rounded = whole_decodes(sizes, query_len)
        if config.has_two_graph_lists:
            most_tokens = config.max_num_seqs * config.max_model_len
            sizes = at_most(config.prefill_cudagraph_capture_token_sizes or (), most_tokens)
            rounded = config.decode_graph_token_sizes
        elif config.graph_rule == "v1" and "FULL" in config.graph_mode:
            sizes = rounded = rounded or at_most([query_len], max(sizes, default=0))
        elif config.uses_acl:  # A size that the worker did not name has no graph.
            sizes = tuple(size for size in sizes if size % config.sequence_parallel_size == 0)
            rounded = tuple(size for size in sizes if size % query_len == 0)
        self._has_decode_graphs = config.graph_mode in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY")
        self.decode_sizes = at_most(rounded, config.max_num_seqs * query_len) if self._has_decode_graphs else ()
        self.general_sizes = () if config.graph_mode == "FULL_DECODE_ONLY" else sizes
        has_own_list = config.has_two_graph_lists and not self.general_sizes
        self._largest_size = max(self.decode_sizes if has_own_list else sizes, default=0)
        self._general_mode: GraphMode = "FULL" if config.graph_mode == "FULL" else "PIECEWISE"

    def dispatch(self, num_tokens: int, uniform_decode: bool, state_allows_graph: bool = True) -> Shape:
        if num_tokens == 0:
            # An idle rank proposes one dummy decode, which holds no other rank back.
            num_tokens, uniform_decode = self._query_len, True
        if not state_allows_graph and self._config.capture_sizes:
            return self._eager(num_tokens, uniform_decode, "attention_state")
        if uniform_decode and (size := _smallest_fit(self.decode_sizes, num_tokens)):
            return Shape("FULL", num_tokens, size, size // self._query_len, True, None)
        if size := _smallest_fit(self.general_sizes, num_tokens):
            return self._general(num_tokens, size, uniform_decode)
        return self._eager(num_tokens, uniform_decode, self._why_eager(num_tokens, uniform_decode))

    def thresholds(self) -> list[int]:
        """Loads above one of these, and up to the next, all run in the same graph or for the same reason in none."""
        sizes = {*self.decode_sizes, *self.general_sizes, self._largest_size, self._config.max_batch_len}
        return sorted(sizes - {0})

    def follow(self, agreed: Agreed, own: Shape, num_tokens: int) -> Shape:
        """The shape on which the ranks agreed, provided that this rank, which proposed `own`, can run it."""
        size, mode, limit = agreed.num_tokens, agreed.graph_mode, self._config.max_batch_len
        if not num_tokens <= size <= limit:
            problem = f"{size} is outside {num_tokens} (this rank's tokens) to {limit} (the longest batch)"
            raise StepError(problem, "agreed.num_tokens")
        if size % self._config.sequence_parallel_size:
            raise StepError(f"{size} is no multiple of sequence_parallel_size", "agreed.num_tokens")
        if mode != "NONE" and own.reason == "attention_state":
            raise StepError("this step's attention state has no graph", "agreed.graph_mode")
        if mode == "NONE":
            return Shape("NONE", num_tokens, size, None, own.uniform_decode, own.reason or "data_parallel")
        if mode == "FULL" and self._has_decode_graphs:
            if not own.uniform_decode:
                raise StepError("FULL graphs take only uniform decodes, and this step is none", "agreed.graph_mode")
            if size in self.decode_sizes:
                return Shape("FULL", num_tokens, size, size // self._query_len, True, None)
        elif mode == self._general_mode and size in self.general_sizes:
            return self._general(num_tokens, size, own.uniform_decode)
        raise StepError(f"no {mode} graph of {size} tokens is captured", "agreed.num_tokens")

    def warnings(self) -> tuple[str, ...]:
        config = self._config
        num_reqs = max(min(config.max_num_seqs, config.max_num_batched_tokens // self._query_len), 1)
        fullest = self.dispatch(num_reqs * self._query_len, True)
        if fullest.graph_mode != "NONE" or config.graph_mode == "NONE":
            return ()
        remedy = (
            f"{fullest.num_tokens_after_padding} to capture_sizes and raise any max_cudagraph_capture_size to match"
        )
        if config.has_two_graph_lists and self._has_decode_graphs:
            remedy = f"{num_reqs} to decode_cudagraph_capture_request_sizes and raise any cap on them to match"
        elif config.has_two_graph_lists:
            remedy = f"{fullest.num_tokens} to prefill_cudagraph_capture_token_sizes and raise any cap on them to match"
        return (
            f"the fullest decode batch ({num_reqs} requests, {fullest.num_tokens} tokens) has no graph "
            f"({fullest.reason}), so the busiest steps run eagerly: lower max_num_seqs, or add {remedy}",
        )

    def _general(self, num_tokens: int, size: int, uniform_decode: bool) -> Shape:
        pads_requests = self._general_mode == "FULL" and not self._config.uses_acl
        num_reqs = min(size, self._config.max_num_seqs) if pads_requests else None
        return Shape(self._general_mode, num_tokens, size, num_reqs, uniform_decode, None)

    def _eager(self, num_tokens: int, uniform_decode: bool, reason: Reason) -> Shape:
        size = num_tokens + -num_tokens % self._config.sequence_parallel_size
        return Shape("NONE", num_tokens, size, None, uniform_decode, reason)

    def _why_eager(self, num_tokens: int, uniform_decode: bool) -> Reason:
        if not self._config.capture_sizes or (self._config.has_two_graph_lists and not self._largest_size):
            return "graphs_disabled"
        if num_tokens > self._largest_size:
            return "above_max_capture_size"
        return "no_decode_graph" if uniform_decode else "not_uniform_decode"


def dispatch(config: Config, num_tokens: int, uniform_decode: bool = False) -> Shape:
    """How a load would run on its own. Stateless. An idle rank passes 0 tokens."""
    if config.layout != "flat":
        raise no_data_parallel("config")
    if type(num_tokens) is not int or not 0 <= num_tokens <= config.max_batch_len:
        problem = f"must be an int from 0 to max_num_batched_tokens, not {brief(num_tokens)}"
        raise StepError(problem, "num_tokens")
    # Only the requests could tell whether any other load has an attention state with a graph.
    is_safe = uniform_decode or not num_tokens or config.graph_rule != "acl_310p"
    return Dispatcher(config).dispatch(num_tokens, uniform_decode, is_safe)


def agree(config: Config, proposals: Sequence[Shape]) -> list[Agreed]:
    """What each data-parallel rank runs, from all ranks' proposals, by vLLM's rule."""
    if not proposals:
        raise StepError("needs one entry per rank", "proposals")
    mode = min((proposal.graph_mode for proposal in proposals), key=GRAPH_MODES.index)
    if mode == "NONE" and config.sequence_parallel_size == 1:
        keeps_padding = config.graph_rule == "v1"
        return [Agreed(each.num_tokens_after_padding if keeps_padding else each.num_tokens, mode) for each in proposals]
    if config.graph_rule != "v2":
        return [Agreed(max(each.num_tokens_after_padding for each in proposals), mode)] * len(proposals)
    largest = max(each.num_tokens for each in proposals)
    common = dispatch(config, largest, all(each.uniform_decode for each in proposals))
    if common.graph_mode == "NONE":  # Under two lists, the largest load may have had a decode graph only.
        return [Agreed(each.num_tokens, "NONE") for each in proposals]
    return [Agreed(common.num_tokens_after_padding, common.graph_mode)] * len(proposals)


def no_data_parallel(field: str) -> StepError:
    return StepError("ranks can agree on a shape only in the flat layout", field)


def _smallest_fit(sizes: tuple[int, ...], num_tokens: int) -> int | None:
    index = bisect_left(sizes, num_tokens)
    return sizes[index] if index < len(sizes) else None
