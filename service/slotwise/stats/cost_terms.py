"""The terms whose weighted sum is a pass's time. With no weight negative, more work never takes less time."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.shape import EAGER, GRAPH_MODES
from slotwise.stats.least_squares import Floats
from slotwise.stats.timed_steps import DECODES, Work

# The columns of an array of passes.
FAMILY, MODE, REQS, REAL_TOKENS, REAL_BLOCKS, REAL_PAIRS, TOKENS, BLOCKS, PAIRS = range(len(Work._fields))
_FAR = 2  # A shape is too far from those that were timed if it is more than this many times off.


class Form(NamedTuple):
    """The kind of curve that a device has."""

    tile: int = 1  # It works in whole tiles of this many tokens.
    fades: bool = True  # A longer pass hides more of its launches, so that a missing graph costs less.
    free_tokens: int = 0  # Up to here a pass is bound by memory, and its tokens cost nothing.


class Terms:
    """For the families, modes and sizes of some timed passes."""

    def __init__(self, passes: Floats, form: Form) -> None:
        self.form = form
        self._families = {
            family: _Family(passes[passes[:, FAMILY] == family], form) for family in np.unique(passes[:, FAMILY])
        }

    def of(self, passes: Floats) -> Floats:
        """[passes, terms]"""
        parts = [each.terms(passes) * (passes[:, FAMILY, None] == family) for family, each in self._families.items()]
        return np.concatenate(parts, axis=1)

    def are_near(self, passes: Floats) -> Floats:
        is_near = np.zeros(len(passes), bool)
        for family, each in self._families.items():
            is_near |= (passes[:, FAMILY] == family) & each.are_near(passes)
        return is_near

    def graph_modes(self, family: int) -> list[int]:
        """Those of its timed passes that had a graph, weakest first."""
        return [mode for mode in self._families[family].modes if mode != EAGER] if family in self._families else []


class _Family:
    def __init__(self, passes: Floats, form: Form) -> None:
        self._form, self._sizes, self._most = form, np.unique(passes[:, TOKENS]), passes.max(0)
        self.modes = [int(mode) for mode in np.unique(passes[:, MODE])]
        graphed = passes[passes[:, MODE] != EAGER, TOKENS]
        lowest, top = self._tiled(self._sizes[0]), self._tiled(graphed.max() if len(graphed) else self._sizes[-1])
        # Up to the largest graph the time may follow any rising curve. Beyond it only passes without a graph were
        # timed, so the curve may not flatten there: what they take above it is the cost of having no graph.
        knots = top / 2 ** np.arange(0.5, max(float(np.log2(top / lowest)), 0) + 1, 0.25)
        # Each knot is a timed size: between two of those the times say nothing, and a straight line is the best guess.
        timed = np.unique(self._tiled(self._sizes))
        self._knots = np.unique(timed[np.maximum(np.searchsorted(timed, knots, "right") - 1, 0)])
        self._widths = np.append(np.diff(self._knots), np.inf)
        has_both = len(graphed) and EAGER in self.modes
        self._beyond = top * np.array([1.5, 2, 3, 4, 8] if has_both else [])
        # Where the graph mode already says whether a pass has prompts, a term for that would take the mode's time.
        self._tells_prompts = len(np.unique(2 * passes[:, MODE] + (passes[:, PAIRS] > 0))) > len(self.modes)

    def terms(self, passes: Floats) -> Floats:
        tokens, is_eager = self._tiled(passes[:, TOKENS, None]), passes[:, MODE, None] == EAGER
        is_decode = passes[:, FAMILY] == DECODES
        return np.column_stack(
            [
                passes[:, MODE, None] == np.arange(len(GRAPH_MODES)),
                np.clip(tokens - self._knots, 0, self._widths) * (self._knots + self._widths > self._form.free_tokens),
                np.maximum(tokens - self._beyond, 0),
                np.maximum(self._beyond - tokens, 0) * is_eager * self._form.fades,
                passes[:, TOKENS] * (self._form.tile > 1 and len(self._sizes) > 1),
                passes[:, REQS] * ~is_decode,  # A padded decode does the same work whoever is in its rows.
                passes[:, BLOCKS],
                passes[:, PAIRS],
                (passes[:, PAIRS] > 0) * self._tells_prompts,
            ]
        )

    def are_near(self, passes: Floats) -> Floats:
        tokens, sizes = np.maximum(passes[:, TOKENS], 1), self._sizes
        above = np.minimum(np.searchsorted(sizes, tokens), len(sizes) - 1)
        octaves = np.minimum(
            *(np.abs(np.log2(np.maximum(sizes[at], 1) / tokens)) for at in (above, np.maximum(above - 1, 0)))
        )
        has_context = (passes[:, [BLOCKS, PAIRS]] <= _FAR * self._most[[BLOCKS, PAIRS]]).all(1)
        is_near: Floats = (octaves <= np.log2(_FAR)) & has_context & np.isin(passes[:, MODE], self.modes)
        return is_near

    def _tiled(self, tokens: Floats) -> Floats:
        tiled: Floats = np.ceil(tokens / self._form.tile) * self._form.tile
        return tiled
