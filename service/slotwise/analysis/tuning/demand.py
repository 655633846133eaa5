"""The load to fit for: what was seen, the same blurred, and a little of every load that the config allows."""

import numpy as np

from slotwise.analysis.tuning.placement import Grid

# Each blur's width in octaves, and its weight beside the 1 of the load as it was seen.
BLURS = ((0.15, 1.0), (1.0, 0.15))
ANY_LOAD = 0.02


def demand(majors: Grid, minors: Grid, passes: Grid, reals: Grid, possible: Grid, floors: Grid) -> Grid:
    """Weights under which a cost is padded work over real work, summed over the terms.

    `reals` has each term's real work in one pass at each point. `floors` is the least that is held against an unseen
    load's padding, since any context would be endless padding for a prompt that has none.
    """
    weights = _per_real(passes, reals)
    for octaves, share in BLURS:
        blurred = _blur(majors, octaves) @ passes @ _blur(minors, octaves).T * possible
        weights += share * _per_real(blurred, reals)
    anywhere = np.outer(_octaves(majors), _octaves(minors)) * possible
    weights += ANY_LOAD * anywhere / max(anywhere.sum(), 1e-9) / np.maximum(reals, floors)
    return weights


def _per_real(passes: Grid, reals: Grid) -> Grid:
    weights: Grid = passes / np.maximum((passes * reals).sum((1, 2), keepdims=True), 1)
    return weights


def _octaves(values: Grid) -> Grid:
    """The span of needs that each value stands for. The first gets one octave."""
    logs = np.log2(np.maximum(values, 0.5))
    return np.diff(logs, prepend=logs[0] - 1)


def _blur(values: Grid, octaves: float) -> Grid:
    """The share of each column's passes that moves to each row. A need of no context is never moved."""
    logs = np.log2(np.maximum(values, 2.0**-16))
    spread = np.exp(-0.5 * ((logs[:, None] - logs) / octaves) ** 2) * _octaves(values)[:, None]
    shares: Grid = spread / spread.sum(0)
    return shares
