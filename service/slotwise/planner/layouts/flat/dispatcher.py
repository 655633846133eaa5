"""A flat config's graphs, for Python: the shape that any load would take, and the one on which ranks agree."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slotwise.planner.errors import StepError, brief
from slotwise.planner.layouts.flat.capture_sizes import at_most, whole_decodes
from slotwise.planner.layouts.flat.config import decode_graph_token_sizes
from slotwise.planner.layouts.flat.graph import Choice, Graphs, choose
from slotwise.planner.settings.fields import Settings
from slotwise.planner.shape import FULL, GRAPH_MODES, PIECEWISE, REASON_CODES, Shape
from slotwise.planner.stages.faults import NO_DATA_PARALLEL
from slotwise.planner.step import Agreed


def shape_of(choice: Choice, num_tokens: int, uniform_decode: bool) -> Shape:
    mode, reason, size, num_reqs = choice
    return Shape(GRAPH_MODES[mode], num_tokens, size, num_reqs or None, uniform_decode, REASON_CODES[reason])


class Dispatcher:
    def __init__(self, config: Settings) -> None:
        self._config = config
        self._query_len = query_len = config.decode_query_len
        sizes = config.capture_sizes
        rounded = whole_decodes(sizes, query_len)
        if config.has_two_graph_lists:
            most_tokens = config.max_num_seqs * config.max_model_len
            sizes = at_most(config.prefill_cudagraph_capture_token_sizes or (), most_tokens)
            rounded = decode_graph_token_sizes(config)
        elif config.graph_rule == "v1" and "FULL" in config.graph_mode:
            sizes = rounded = rounded or at_most([query_len], max(sizes, default=0))
        elif config.uses_acl:
            kept = math.lcm(config.sequence_parallel_size, config.capture_size_multiple)
            sizes = rounded = tuple(size for size in sizes if size % kept == 0)
            if "FULL" in config.graph_mode and query_len > 1:
                unit = math.lcm(query_len, config.sequence_parallel_size)
                sizes = rounded = whole_decodes(sizes, unit) or at_most([unit], max(sizes, default=0))
        self._has_decode_graphs = config.graph_mode in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY")
        self.decode_sizes = at_most(rounded, config.max_num_seqs * query_len) if self._has_decode_graphs else ()
        self.general_sizes = () if config.graph_mode == "FULL_DECODE_ONLY" else sizes
        has_own_list = config.has_two_graph_lists and not self.general_sizes
        self._largest_size = max(self.decode_sizes if has_own_list else sizes, default=0)
        is_full = config.graph_mode == "FULL"
        lists: Any = self.decode_sizes, self.general_sizes  # Uncompiled, tuples are quicker than arrays.
        self._graphs = Graphs(
            decode_sizes=lists[0],
            general_sizes=lists[1],
            largest_size=self._largest_size,
            is_enabled=bool(self._largest_size if config.has_two_graph_lists else config.capture_sizes),
            has_decode_graphs=self._has_decode_graphs,
            general_mode=FULL if is_full else PIECEWISE,
            max_general_reqs=config.max_num_seqs if is_full and not config.uses_acl else 0,
            decode_query_len=query_len,
            alignment=config.sequence_parallel_size,
            max_batch_len=config.max_batch_len,
            proposal=np.zeros(6, np.int64),
        )

    def for_kernels(self) -> Graphs:
        decode_sizes, general_sizes = (np.array(sizes, np.int64) for sizes in (self.decode_sizes, self.general_sizes))
        return self._graphs._replace(decode_sizes=decode_sizes, general_sizes=general_sizes)

    def dispatch(self, num_tokens: int, uniform_decode: bool, state_allows_graph: bool = True) -> Shape:
        if num_tokens == 0:  # An idle rank proposes one dummy decode.
            num_tokens, uniform_decode = self._query_len, True
        return shape_of(
            choose(self._graphs, num_tokens, uniform_decode, state_allows_graph), num_tokens, uniform_decode
        )

    def thresholds(self) -> list[int]:
        """Loads above one of these, and up to the next, all run in the same graph or for the same reason in none."""
        sizes = {*self.decode_sizes, *self.general_sizes, self._largest_size, self._config.max_batch_len}
        return sorted(sizes - {0})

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


def dispatch(config: Settings, num_tokens: int, uniform_decode: bool = False) -> Shape:
    """How a load would run on its own. Stateless. An idle rank passes 0 tokens."""
    if config.layout != "flat":
        raise StepError(NO_DATA_PARALLEL, "config")
    if type(num_tokens) is not int or not 0 <= num_tokens <= config.max_batch_len:
        problem = f"must be an int from 0 to max_num_batched_tokens, not {brief(num_tokens)}"
        raise StepError(problem, "num_tokens")
    # Only the requests could tell whether any other load has an attention state with a graph.
    is_safe = uniform_decode or not num_tokens or config.graph_rule != "acl_310p"
    return Dispatcher(config).dispatch(num_tokens, uniform_decode, is_safe)


def agree(config: Settings, proposals: Sequence[Shape]) -> list[Agreed]:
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
