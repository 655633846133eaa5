"""All that the views remember of one config's steps. Its size is bounded, however many there are."""

import copy
import math
from typing import NamedTuple

from slotwise.planner.config import Config
from slotwise.planner.counts import COMPOSITIONS, PHASES, Dimensions, StepStats
from slotwise.planner.layouts import PADDING_CAUSES, layout_of
from slotwise.stats.tally import Tally
from slotwise.views.timeline import Timeline, Totals

MAX_SHAPES = 1024  # For each kind of pass, among the warmed shapes and again among the missed.
# The names of the timeline's totals.
SERIES = (
    *COMPOSITIONS,
    *PADDING_CAUSES,
    *(f"{phase}_blocks" for phase in PHASES),
    *("real_tokens", "real_blocks", "passes", "no_graph"),
)


class Uses(NamedTuple):
    """Passes, real tokens and real blocks, for each shape."""

    warmed: dict[Dimensions, tuple[int, int, int]]
    missed: dict[Dimensions, tuple[int, int, int]]


class Activity:
    def __init__(self, config: Config, window_s: float = math.inf) -> None:
        """The timeline keeps about the last `window_s`. Everything else is since the first step."""
        self.config = config
        self.layout = layout_of(config)
        self.tally = Tally()
        self.timeline = Timeline(window_s)
        self.num_steps = 0
        self.is_timed = False
        self.warmed = self.layout.warmed_shapes
        self.uses = {kind: Uses({}, {}) for kind in self.warmed}
        self.num_unlisted = 0  # Passes whose shape was first seen after MAX_SHAPES others.
        self.most_padded: StepStats | None = None
        self._most_padding = -1

    def add(self, stats: StepStats, at_s: float | None = None) -> None:
        """Give `at_s` for every step or for none. Without it, the timeline counts steps."""
        at = self.num_steps if at_s is None else at_s
        if at >= self.timeline.end:
            self.is_timed = at_s is not None
            self.timeline.advance(at, self.totals)
        self.num_steps += 1
        self.tally.add(stats)
        for each in stats.passes:
            if listing := self.layout.listing_of(each):
                name, is_miss, shape = listing
                uses = self.uses[name][is_miss]
                passes, tokens, blocks = uses.get(shape, (0, 0, 0))
                if passes or len(uses) < MAX_SHAPES:
                    uses[shape] = passes + 1, tokens + each.num_tokens, blocks + each.num_blocks
                else:
                    self.num_unlisted += 1
        padding = sum(stats.counts.padding_tokens)
        if padding > self._most_padding and stats.passes:
            rows = stats.rows()  # Taken now, or the stats would keep its plan and the worker's state alive.
            self.most_padded, self._most_padding = stats._replace(rows=lambda: rows), padding

    def totals(self) -> Totals:
        """In the order of SERIES."""
        tally = self.tally
        return (
            *tally.steps.values(),
            *tally.padding_tokens.values(),
            *tally.padding_kv_blocks.values(),
            sum(tally.tokens.values()),
            sum(tally.kv_blocks.values()),
            sum(tally.forward_passes.values()),
            sum(tally.without_graph.values()),
        )

    def copy(self) -> "Activity":
        """A copy to draw from, while steps are still added to the original."""
        twin = copy.copy(self)
        twin.tally, twin.timeline = Tally(), self.timeline.copy()
        twin.tally.merge(self.tally)
        twin.uses = {kind: Uses(each.warmed.copy(), each.missed.copy()) for kind, each in self.uses.items()}
        return twin
