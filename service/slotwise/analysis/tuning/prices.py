"""What a pass costs a fit: its padded work as counted, or its time by a cost model."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from slotwise.analysis.tuning.placement import Grid
from slotwise.planner.shape import EAGER, FULL
from slotwise.stats.cost_model import CostModel
from slotwise.stats.timed_steps import DECODES, MIXED, PROMPT

# Where the model sees no difference, less padding is still the better bet. A token adds this share of its mean price.
_TIE_BREAK = 0.0005


def flat_passes(modes: Any, tokens: Any) -> Grid:
    """For a cost model. What no size of graph changes, such as the context, is left out."""
    return _passes(MIXED, modes, tokens, 0, 0)


def padded_passes(is_decode: bool, is_bypassed: Any, shapes: Any, block_size: int) -> Grid:
    rows, query, blocks = np.asarray(shapes, float)
    modes = np.where(is_bypassed, EAGER, FULL)
    if is_decode:
        return _passes(DECODES, modes, rows, blocks, 0)
    return _passes(PROMPT, modes, rows * query, rows * blocks, rows * query * (blocks * block_size + query))


def _passes(family: int, modes: Any, tokens: Any, blocks: Any, pairs: Any) -> Grid:
    columns = np.broadcast_arrays(family, modes, 0, 0, 0, 0, tokens, blocks, pairs)
    return np.stack(columns, axis=-1).reshape(-1, len(columns)).astype(float)


class Prices(NamedTuple):
    no_graph_cost: int  # In tokens. Only counting needs it.
    model: CostModel | None = None

    def of_sizes(self, modes: Any, sizes: Grid) -> Grid:
        """Of flat passes, in tokens or in microseconds."""
        if self.model is None:
            counted: Grid = sizes + float(self.no_graph_cost) * (np.asarray(modes) == EAGER)
            return counted
        # A mode that has never run is priced as the nearest that has.
        known = self.model.terms.graph_modes(MIXED) or [EAGER]
        modes = np.where((np.asarray(modes) == EAGER) | np.isin(modes, known), modes, known[0])
        at_512 = self.model.extrapolate(flat_passes(known[0], 512))[0]
        timed: Grid = 1e6 * (self.model.extrapolate(flat_passes(modes, sizes)) + _TIE_BREAK * at_512 / 512 * sizes)
        return timed

    def of_buckets(self, is_decode: bool, is_bypassed: Grid, shapes: Grid, block_size: int) -> Grid:
        """[2, ...]: of each shape's tokens, and of its blocks."""
        rows, query, blocks = shapes
        if self.model is None:
            return np.stack([rows * query + self.no_graph_cost * is_bypassed, blocks]).astype(float)
        whole, bare = (
            1e6 * self.model.extrapolate(padded_passes(is_decode, is_bypassed, each, block_size)).reshape(rows.shape)
            for each in (shapes, [rows, query, 0 * blocks])
        )
        nudge = _TIE_BREAK * np.median(whole) / np.array([np.median(rows * query), max(np.median(blocks), 1)])
        return np.stack([bare + nudge[0] * rows * query, whole - bare + nudge[1] * blocks])

    def needed_rungs(self, ladder: set[int], mode: int, tokens_per_size: int = 1) -> set[int]:
        """Where times are known, a rung is left out if no load would take twice its own time without it."""
        if self.model is None:
            return ladder
        kept, sizes = set(), sorted(ladder)
        smallest = 1  # Of the loads that the rung holds.
        for rung, above in pairwise(sizes):
            own, padded = self.of_sizes(mode, tokens_per_size * np.array([smallest, above]))
            if padded > 2 * own:
                kept.add(rung)
                smallest = rung + 1
        return kept | {*sizes[-1:]}

    def tile_ends(self, needs: Any) -> set[int]:
        """The sizes that cost no more than these needs do."""
        tile = self.model.terms.form.tile if self.model else 1
        return {int(need + -need % tile) for need in needs}
