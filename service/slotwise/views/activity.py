"""All that the views remember of one config's steps. Its size is bounded, however many there are."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from slotwise.planner.config import Config
from slotwise.planner.counts import COMPOSITIONS, PHASES, PassStats, StepStats
from slotwise.planner.layouts import PADDING_CAUSES, layout_of
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.settings.bucketing import ceil_div
from slotwise.planner.shape import GraphMode, Reason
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
_TOO_LARGE = ("above_max_capture_size", "no_decode_graph")

Dimensions = tuple[int, ...]  # A bucket, or a capture size alone.
_Kind = tuple[GraphMode, Reason | None, str | None, bool]  # Then the phase, if it missed, and whether over budget.


class Uses(NamedTuple):
    """Passes, real tokens and real blocks, for each shape."""

    warmed: dict[Dimensions, tuple[int, int, int]]
    missed: dict[Dimensions, tuple[int, int, int]]


class Activity:
    def __init__(self, config: Config, window_s: float = math.inf) -> None:
        """The timeline keeps about the last `window_s`. Everything else is since the first step."""
        self.config = config
        self.timeline = Timeline(window_s)
        self.num_steps = 0
        self.is_timed = False
        self.warmed = _warmed(config)
        self.uses = {kind: Uses({}, {}) for kind in self.warmed}
        self.num_unlisted = 0  # Passes whose shape came after the limit.
        self.most_padded: StepStats | None = None
        self._most_padding = -1
        # Plainer than a Tally, which takes twice as long to add to. The sidecar adds between a worker's steps.
        num_counts = 2 * len(PHASES) + len(layout_of(config).causes) + len(PHASES) * (config.layout == "padded")
        self._counts = (0,) * num_counts  # The fields of Counts, end to end.
        self._steps: dict[str | None, int] = dict.fromkeys([*COMPOSITIONS, None], 0)
        self._passes: dict[_Kind, int] = defaultdict(int)
        self._decode_batch_tokens = 0

    def add(self, stats: StepStats, at_s: float | None = None) -> None:
        """Give `at_s` for every step or for none. Without it, the timeline counts steps."""
        at = self.num_steps if at_s is None else at_s
        if at >= self.timeline.end:
            self.is_timed = at_s is not None
            self.timeline.advance(at, self.totals)
        self.num_steps += 1
        counts = stats.counts
        self._counts = tuple(map(add, self._counts, sum(counts[:-1], ())))
        self._steps[counts.composition] += 1
        for each in stats.passes:
            self._add_pass(each)
        padding = sum(counts.padding_tokens)
        if padding > self._most_padding and stats.passes:
            rows = stats.rows()  # Taken now, or the stats would keep its plan and the worker's state alive.
            self.most_padded, self._most_padding = stats._replace(rows=lambda: rows), padding

    @property
    def tally(self) -> Tally:
        """The totals so far, without swaps and histograms."""
        tally, counts = Tally(), iter(self._counts)
        for totals in (tally.tokens, tally.kv_blocks):
            totals.update(zip(PHASES, counts, strict=False))
        tally.padding_tokens.update(zip(layout_of(self.config).causes, counts, strict=False))
        tally.padding_kv_blocks.update(zip(PHASES, counts, strict=False))
        tally.steps = {composition: self._steps[composition] for composition in COMPOSITIONS}
        tally.decode_batch_tokens = self._decode_batch_tokens
        for (graph_mode, reason, missed_phase, over_budget), count in self._passes.items():
            tally.forward_passes[graph_mode, reason] += count
            tally.over_budget += count * over_budget
            if missed_phase:
                tally.bucket_misses[missed_phase] += count
        return tally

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
            sum(count for (_, reason), count in tally.forward_passes.items() if reason),
        )

    def copy(self) -> "Activity":
        """One to draw from while steps are still added to this one."""
        twin = copy.copy(self)
        twin._steps, twin._passes, twin.timeline = self._steps.copy(), self._passes.copy(), self.timeline.copy()
        twin.uses = {kind: Uses(each.warmed.copy(), each.missed.copy()) for kind, each in self.uses.items()}
        return twin

    def _add_pass(self, each: PassStats) -> None:
        shape: Dimensions
        if each.phase:
            graph_mode, reason, _, num_tokens, _, shape, _, phase, num_blocks, is_miss, over_budget = each
            self._passes[graph_mode, reason, phase if is_miss else None, over_budget] += 1
            self._decode_batch_tokens += num_tokens if phase == "decode" else 0
            uses = self.uses[phase][is_miss]
        else:
            graph_mode, reason, _, num_tokens, _, (_, size, _) = each[:6]
            self._passes[graph_mode, reason, None, False] += 1
            if reason and reason not in _TOO_LARGE:
                return
            kind, need = self._list_of(graph_mode), num_tokens
            if kind == "requests":
                need, size = (ceil_div(tokens, self.config.decode_query_len) for tokens in (num_tokens, size))
                if reason and not each.uniform_decode:  # No decode graph of any size would take it.
                    return
            # Those without a graph come in every size, so they are kept by the next power of two.
            shape, num_blocks = (1 << (need - 1).bit_length() if reason else size,), 0
            uses = self.uses[kind][bool(reason)]
        passes, tokens, blocks = uses.get(shape, (0, 0, 0))
        if passes or len(uses) < MAX_SHAPES:
            uses[shape] = passes + 1, tokens + num_tokens, blocks + num_blocks
        else:
            self.num_unlisted += 1

    def _list_of(self, graph_mode: GraphMode) -> str:
        """The list that a flat pass ran in or missed. A decode that is too large for its own falls to the tokens."""
        if "requests" in self.uses and (graph_mode == "FULL" or "tokens" not in self.uses):
            return "requests"
        return "tokens" if "tokens" in self.uses else "flat"


def _warmed(config: Config) -> dict[str, Sequence[Dimensions]]:
    """Each list of shapes that the config uses. Two lists of graphs go by what their sizes count."""
    if config.layout == "padded":
        return {"prefill": config.prompt_buckets, "decode": config.decode_buckets}
    if not config.has_two_graph_lists:
        return {"flat": _captured(config)}
    dispatcher = Dispatcher(config)
    lists: dict[str, Sequence[Dimensions]] = {}
    if config.graph_mode != "FULL_DECODE_ONLY":
        lists["tokens"] = [(size,) for size in dispatcher.general_sizes]
    if config.graph_mode in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"):
        lists["requests"] = [(size // config.decode_query_len,) for size in dispatcher.decode_sizes]
    return lists


def _captured(config: Config) -> list[Dimensions]:
    """Not quite `config.capture_sizes`, which are rounded to whole decodes and may be too large for a decode graph."""
    dispatcher = Dispatcher(config)

    def has_graph(size: int) -> bool:
        shapes = (dispatcher.dispatch(size, is_uniform) for is_uniform in (True, False))
        return any(not shape.reason and shape.num_tokens_after_padding == size for shape in shapes)

    sizes = dispatcher.thresholds()  # Only the last two can be limits that are not sizes.
    return [(size,) for size in (*sizes[:-2], *filter(has_graph, sizes[-2:]))]
