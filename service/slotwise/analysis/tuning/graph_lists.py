"""The two lists of graphs of vLLM 0.34 and later: decodes by requests, and all other batches by tokens.

A decode above the largest decode graph falls to the token list. The ladder fixes that largest graph, so each list's
load is known beforehand, and each list can be fitted exactly on its own.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from slotwise.analysis.tuning.capture_sizes import cheapest_chain, general_mode, largest_graph
from slotwise.analysis.tuning.ladder import finest_ladder, rungs
from slotwise.analysis.tuning.prices import Prices
from slotwise.planner.config import Config
from slotwise.planner.layouts.flat.capture_sizes import capped
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.settings.bucketing import ceil_div
from slotwise.planner.shape import EAGER, FULL
from slotwise.stats.shapes import ShapeHistogram

PREFILL, DECODE = "prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes"


class GraphList(NamedTuple):
    """What one list has to hold. Its sizes count requests in the decode list, and tokens in the other."""

    tokens_per_size: int
    top: int  # The ladder's highest rung, or 0 if it has none.
    ceiling: int
    passes: Counter[int]  # By the size that they need.
    graph_mode: int

    def ladder(self, budget: int) -> set[int]:
        """The sizes that are kept whatever the load."""
        return finest_ladder(lambda ratio: {*rungs(1, self.top, ratio)} - {0}, budget)

    def fit(self, budget: int, prices: Prices) -> list[int]:
        """No other list of at most `budget` sizes that holds the ladder costs less."""
        ladder = prices.needed_rungs(self.ladder(budget), self.graph_mode, self.tokens_per_size)
        needs, passes = np.array([(0, 0), *sorted(self.passes.items())]).T
        ends = (end // self.tokens_per_size for end in prices.tile_ends(needs * self.tokens_per_size))
        sizes = np.array(sorted({*ladder, *(size for size in (*needs, *ends) if size <= self.ceiling)}))
        last_held = np.searchsorted(needs, sizes, "right") - 1
        eager_costs = (passes.astype(float) * prices.of_sizes(EAGER, needs * self.tokens_per_size)).cumsum()
        costs, held = (
            prices.of_sizes(self.graph_mode, sizes * self.tokens_per_size),
            passes.astype(float).cumsum()[last_held],
        )
        beyond, count = eager_costs[-1] - eager_costs[last_held], min(max(budget, len(ladder)), len(sizes) - 1)
        chosen = cheapest_chain(costs[None], held[None], beyond, np.isin(sizes, list(ladder)), count)
        return [int(sizes[at]) for at in chosen if sizes[at]]


def captured_lists(config: Config) -> list[str]:
    """The lists that the graph mode uses. With a single routine for all batches, decodes take the token list."""
    return {"FULL_AND_PIECEWISE": [PREFILL, DECODE], "FULL_DECODE_ONLY": [DECODE]}.get(config.graph_mode, [PREFILL])


def num_graphs(config: Config) -> dict[str, int]:
    dispatcher = Dispatcher(config)
    counts = {PREFILL: len(dispatcher.general_sizes), DECODE: len(dispatcher.decode_sizes)}
    return {name: counts[name] for name in captured_lists(config)}


def decode_list(load: ShapeHistogram, max_size: int | None) -> GraphList:
    """It reaches the fullest batch, as far as the token budgets and the largest graph allow."""
    config, query_len = load.config, load.config.decode_query_len
    caps = max_size or largest_graph(config), config.max_num_batched_tokens, config.max_decode_cudagraph_capture_tokens
    top = min(config.max_num_seqs, *(cap // query_len for cap in caps if cap is not None))
    passes: Counter[int] = Counter()
    for cell in load.cells("uniform"):
        if cell.query <= top * query_len:
            passes[ceil_div(cell.query, query_len)] += cell.passes
    return GraphList(query_len, top, top, passes, FULL)


def prefill_list(load: ShapeHistogram, max_size: int | None, largest_decode: int) -> GraphList:
    """It also takes the decodes above `largest_decode`, which is the largest decode graph in tokens."""
    config = load.config
    present = max(Dispatcher(config).general_sizes, default=0)
    # vLLM drops a size that no batch could fill, and the loads below it would lose their graph.
    longest_batch = min(config.max_num_batched_tokens, config.max_num_seqs * config.max_model_len)
    ceiling = min(max_size or present or largest_graph(config), longest_batch)
    passes = Counter({cell.query: cell.passes for cell in load.cells("general")})
    passes.update({cell.query: cell.passes for cell in load.cells("uniform") if cell.query > largest_decode})
    return GraphList(1, min(present, ceiling), ceiling, passes, general_mode(config))


def settle_lists(
    load: ShapeHistogram, budgets: dict[str, int], max_size: int | None, min_passes: int
) -> tuple[dict[str, GraphList], dict[str, list[int]]]:
    """Both lists, and the sizes of those that are not fitted, for lack of passes or because they have no graphs."""
    config, present_counts = load.config, num_graphs(load.config)
    lists: dict[str, GraphList] = {}
    unchanged: dict[str, list[int]] = {}

    def settle(name: str, graphs: GraphList) -> int:
        """Returns the list's largest size, in tokens."""
        lists[name], present = graphs, getattr(config, name)
        has_graphs = bool(present_counts.get(name))  # A list that has none gets some only if it is given a budget.
        if graphs.passes.total() >= min_passes if has_graphs else budgets.get(name):
            return graphs.top * graphs.tokens_per_size
        unchanged[name] = list(capped(present, graphs.ceiling) if max_size and name in budgets else present)
        return min(max(unchanged[name], default=0), graphs.ceiling) * graphs.tokens_per_size

    largest_decode = settle(DECODE, decode_list(load, max_size))
    settle(PREFILL, prefill_list(load, max_size, largest_decode if DECODE in budgets else 0))
    return lists, unchanged
