"""The capture sizes with the least cost for a load, by dynamic programming, where one list serves all batches."""

import math
from typing import NamedTuple

import numpy as np

from slotwise.analysis.tuning.ladder import finest_ladder, rungs
from slotwise.analysis.tuning.placement import Grid
from slotwise.analysis.tuning.prices import Prices
from slotwise.planner.config import Config
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.layouts.flat.graph_lists import rounds_to_decodes
from slotwise.planner.shape import EAGER, FULL, PIECEWISE
from slotwise.stats.shapes import ShapeHistogram


class _Rules(NamedTuple):
    """What the dispatcher does with a list of sizes."""

    unit: int  # A size that is no multiple of this is rounded, or takes no decodes.
    top: int  # The largest load that has a graph now. It keeps one.
    ceiling: int
    fullest_decode: int  # The largest decode graph, or 0 if there are none.


def capture_ladder(config: Config, budget: int, max_size: int | None = None) -> set[int]:
    """The sizes that are kept whatever the load."""
    rules = _rules(config, max_size)
    return finest_ladder(lambda ratio: {*rungs(1, rules.top, ratio, rules.unit), rules.fullest_decode} - {0}, budget)


def fit_capture_sizes(load: ShapeHistogram, budget: int, prices: Prices, max_size: int | None = None) -> list[int]:
    """No other list of at most `budget` sizes that holds the ladder costs less."""
    config, rules = load.config, _rules(load.config, max_size)
    ladder = prices.needed_rungs(
        capture_ladder(config, budget, max_size), FULL if rules.fullest_decode else general_mode(config)
    )
    ladder |= {rules.fullest_decode} - {0}
    kinds = ["uniform"] if config.graph_mode == "FULL_DECODE_ONLY" else ["uniform", "general"]
    # A size can always be lowered until it just holds some load. For a decode graph that is before rounding.
    slack = {"general": [0], "uniform": [0, config.decode_query_len - 1] if rules.fullest_decode else [0]}
    needs = {max(cell.query - less, 1) for kind in kinds for cell in load.cells(kind) for less in slack[kind]}
    whole = {need + -need % rules.unit for need in needs | prices.tile_ends(needs)}
    sizes = np.array(sorted({0, *ladder, *(size for size in whole if size <= rules.ceiling)}))

    costs, held, eager = np.zeros((3, len(kinds), len(sizes)))
    for index, kind in enumerate(kinds):
        rounded = sizes + -sizes % config.decode_query_len
        in_decode_graph = (rounded <= rules.fullest_decode) & (kind == "uniform")
        run_sizes = np.where(in_decode_graph, rounded, sizes)
        costs[index] = prices.of_sizes(np.where(in_decode_graph, FULL, general_mode(config)), run_sizes)
        tokens, passes = np.array([(0, 0), *((cell.query, cell.passes) for cell in load.cells(kind))], float).T
        last_held = np.searchsorted(tokens, run_sizes, "right") - 1
        eager_costs = (passes * prices.of_sizes(EAGER, tokens + -tokens % config.sequence_parallel_size)).cumsum()
        held[index], eager[index] = passes.cumsum()[last_held], eager_costs[-1] - eager_costs[last_held]
    is_rung = np.isin(sizes, list(ladder))
    chosen = cheapest_chain(costs, held, eager.sum(0), is_rung, min(max(budget, len(ladder)), len(sizes) - 1))
    return [int(sizes[at]) for at in chosen]


def cheapest_chain(prices: Grid, held: Grid, beyond: Grid, is_rung: Grid, budget: int) -> list[int]:
    """`costs[count, end]` is the least for the loads up to size `end`, if that is the last of `count` sizes."""
    costs = np.full((budget + 1, len(is_rung)), np.inf)
    previous = np.zeros(costs.shape, np.int32)
    costs[0, 0] = last_rung = 0
    for end in range(1, len(is_rung)):
        totals = costs[:-1, last_rung:end] + prices[:, end] @ (held[:, end, None] - held[:, last_rung:end])
        best = totals.argmin(1)
        costs[1:, end], previous[1:, end] = totals[np.arange(budget), best], last_rung + best
        last_rung = end if is_rung[end] else last_rung
    # Of equal costs the first has the fewest sizes.
    count, end = divmod(int((costs + beyond)[:, last_rung:].argmin()), len(is_rung) - last_rung)
    chain = [last_rung + end]
    for remaining in range(count, 1, -1):
        chain.append(int(previous[remaining, chain[-1]]))
    return chain[::-1]


def general_mode(config: Config) -> int:
    return FULL if config.graph_mode == "FULL" else PIECEWISE


def largest_graph(config: Config) -> int:
    """In tokens, or 0 if nothing runs in a graph."""
    dispatcher = Dispatcher(config)
    shapes = (dispatcher.dispatch(size, uniform) for size in dispatcher.thresholds() for uniform in (True, False))
    return max((shape.num_tokens_after_padding for shape in shapes if not shape.reason), default=0)


def _rules(config: Config, max_size: int | None) -> _Rules:
    has_decode_graphs = config.graph_mode in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY")
    kept = math.lcm(config.sequence_parallel_size, config.capture_size_multiple)
    whole_decodes = math.lcm(config.decode_query_len, kept)
    unit, top = whole_decodes if rounds_to_decodes(config) else kept, largest_graph(config)
    ceiling = min(max_size or top, config.max_num_batched_tokens)
    most = min(config.max_num_seqs * config.decode_query_len, ceiling) if has_decode_graphs else 0
    fullest_decode = most - most % whole_decodes
    if config.graph_mode == "FULL_DECODE_ONLY":
        ceiling = fullest_decode
    if top % unit and top + -top % unit <= config.max_num_batched_tokens:  # The engine has rounded it.
        top, ceiling = top + -top % unit, ceiling if max_size else top + -top % unit
    return _Rules(
        unit, top if top <= ceiling and not top % unit else max(ceiling - ceiling % unit, unit), ceiling, fullest_decode
    )
