"""Decode buckets for contiguous attention, where rows and blocks are looked up one after the other.

A shape is then warmed only if each number of rows has a chain of block counts that ends at the whole cache. Given a
price for each bucket, the best rows and the best chain for each follow by dynamic programming. The price is then
bisected until the buckets fit the budget.
"""

import numpy as np

from slotwise.analysis.tuning.placement import Grid

_NUM_BISECTIONS = 12
_LOWEST_PRICE, _HIGHEST_PRICE = 1e-6, 1e3


def best_chains(weights: Grid, rows: Grid, blocks: Grid, budget: int) -> Grid:
    """Which points are buckets. `rows` and `blocks` are what each costs, and `weights` has a term for each."""
    starts, ends = np.triu_indices(len(rows))  # Each run of row counts that one number of rows might serve.
    sums = np.pad(weights.cumsum(1).cumsum(2), ((0, 0), (1, 0), (1, 0)))
    row_costs = (sums[0, ends + 1, -1] - sums[0, starts, -1]) * rows[ends]
    held = np.ascontiguousarray((sums[1, ends + 1] - sums[1, starts]).T, np.float32)  # [blocks + 1, runs]

    def at_price(price: float) -> Grid:
        chain_costs, previous = _chains(held, blocks, price)
        run_costs = np.full((len(rows), len(rows)), np.inf)
        run_costs[starts, ends] = row_costs + chain_costs
        costs, first = np.zeros(len(rows) + 1), np.zeros(len(rows), int)
        for end in range(len(rows)):
            first[end] = (costs[:-1] + run_costs[:, end]).argmin()
            costs[end + 1] = costs[first[end]] + run_costs[first[end], end]
        chosen, end = np.zeros(weights.shape[1:], bool), len(rows) - 1
        while end >= 0:
            run, link = np.flatnonzero((starts == first[end]) & (ends == end))[0], len(blocks)
            while link:
                chosen[end, link - 1], link = True, previous[link, run]
            end = first[end] - 1
        return chosen

    low, high = _LOWEST_PRICE, _HIGHEST_PRICE
    best = np.zeros(weights.shape[1:], bool)
    best[-1, -1] = True
    for _ in range(_NUM_BISECTIONS):
        if (chosen := at_price(price := (low * high) ** 0.5)).sum() <= budget:
            best, high = chosen, price
        else:
            low = price
    return best


def _chains(held: Grid, blocks: Grid, price: float) -> tuple[Grid, Grid]:
    """For each run at once, the cost of its best chain, and the link before each link."""
    costs, previous = np.zeros_like(held), np.zeros(held.shape, int)
    for link, size in enumerate(blocks.tolist(), 1):
        totals = costs[:link] - size * held[:link]
        previous[link] = totals.argmin(0)
        costs[link] = np.take_along_axis(totals, previous[link, None], 0)[0] + size * held[link] + price
    return costs[-1], previous
