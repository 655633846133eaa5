"""The load to fit for: what was seen, the same blurred, and a little of every load that the config allows."""

from typing import NamedTuple

import numpy as np

from slotwise.analysis.tuning.placement import Grid


class Mix(NamedTuple):
    """The weight of each load, beside the 1 of the load as it was seen."""

    blurs: tuple[tuple[float, float], ...]  # Each blur's width in octaves, and its weight.
    drift: float  # The load at other sizes. As traffic rises and falls, a decode's rows and blocks move together.
    any_load: float


PROMPTS = Mix(((0.15, 1.0), (1.0, 0.15)), 0, 0.02)
DECODES = Mix(((0.15, 1.0),), 0.6, 0.005)
_DRIFT_OCTAVES = 1.5


def demand(mix: Mix, majors: Grid, minors: Grid, passes: Grid, reals: Grid, possible: Grid, floors: Grid) -> Grid:
    """Weights under which a cost is padded work over real work, summed over the terms.

    `reals` has each term's real work in one pass at each point. `floors` is the least that is held against an unseen
    load's padding, since any context would be endless padding for a prompt that has none.
    """
    weights = _per_real(passes, reals)
    for octaves, share in mix.blurs:
        blurred = _blur(majors, octaves) @ passes @ _blur(minors, octaves).T * possible
        weights += share * _per_real(blurred, reals)
    if mix.drift:
        weights += mix.drift * _per_real(_scaled(majors, minors, passes) * possible, reals)
    anywhere = np.outer(_octaves(majors), _octaves(minors)) * possible
    weights += mix.any_load * anywhere / max(anywhere.sum(), 1e-9) / np.maximum(reals, floors)
    return weights


def _scaled(majors: Grid, minors: Grid, passes: Grid) -> Grid:
    """The load at many multiples of its size. Each counts by its real work, and not by its passes."""
    scaled = np.zeros_like(passes)
    for shift in np.arange(-2 * _DRIFT_OCTAVES, 2.01 * _DRIFT_OCTAVES, 0.25):
        moved = _blur(majors, 0.25, shift) @ passes @ _blur(minors, 0.5, shift).T
        scaled += np.exp(-0.5 * (shift / _DRIFT_OCTAVES) ** 2) * 2**-shift * moved
    return scaled


def _per_real(passes: Grid, reals: Grid) -> Grid:
    weights: Grid = passes / np.maximum((passes * reals).sum((1, 2), keepdims=True), 1)
    return weights


def _octaves(values: Grid) -> Grid:
    """The span of needs that each value stands for. The first gets one octave."""
    logs = np.log2(np.maximum(values, 0.5))
    return np.diff(logs, prepend=logs[0] - 1)


def _blur(values: Grid, octaves: float, shift: float = 0) -> Grid:
    """The share of each column's passes that moves to each row. A need of no context is never moved."""
    logs = np.log2(np.maximum(values, 2.0**-16))
    spread = (
        np.exp(-0.5 * ((logs[:, None] - np.clip(logs + shift, logs[0], logs[-1])) / octaves) ** 2)
        * _octaves(values)[:, None]
    )
    shares: Grid = spread / spread.sum(0)
    return shares
