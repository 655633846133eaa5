"""Waste, composition and graphs over time."""

from collections.abc import Sequence
from typing import NamedTuple

from slotwise.planner.counts import PHASES
from slotwise.views.activity import SERIES, Activity
from slotwise.views.charts import Stack, Tick, round_step, stack

_LEAST_LIVE_BINS = 30
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_HOUR_S = 3600


class History(NamedTuple):
    charts: dict[str, Stack]  # By title.
    num_bins: int
    x_ticks: list[Tick]
    x_label: str
    is_idle: bool


def history_of(activity: Activity, now_s: float | None = None) -> History:
    """With `now_s` the axis counts back from then."""
    timeline = activity.timeline.copy()
    if now_s is not None:
        timeline.advance(now_s, activity.totals)
    added = timeline.bins(activity.totals())
    first, last = min(added, default=0), max(added, default=0)
    if now_s is not None:
        first = min(first, last + 1 - _LEAST_LIVE_BINS)
    num_bins = last + 1 - first
    bins = {index - first: dict(zip(SERIES, totals, strict=True)) for index, totals in added.items()}

    def shares(parts: Sequence[str], whole: Sequence[str], top: float = 0) -> Stack:
        wholes = {index: sum(map(each.__getitem__, whole)) or 1 for index, each in bins.items()}
        series = {part: {index: bins[index][part] / total for index, total in wholes.items()} for part in parts}
        return stack(series, num_bins, top)

    causes, blocks = activity.layout.causes, [f"{phase}_blocks" for phase in PHASES]
    compositions = "decode_only", "mixed", "prefill_only"
    charts = {"Padding, of tokens run": shares(causes, [*causes, "real_tokens"])}
    if activity.layout.pads_blocks:
        charts["Padding, of KV blocks listed"] = shares(blocks, [*blocks, "real_blocks"])
    else:
        charts["Steps without a graph"] = shares(["no_graph"], ["passes"])
    charts["Steps by composition"] = shares(compositions, compositions, top=1)

    start, span = first * timeline.width, num_bins * timeline.width
    is_idle = not any(each["passes"] for each in bins.values())
    if now_s is not None:
        back = [Tick(100 - at, f"-{label}" if at else "now") for at, label in _ticks(0, span, True)]
        return History(charts, num_bins, back, "", is_idle)
    x_label = "simulated time" if activity.is_timed else "step"
    return History(charts, num_bins, _ticks(start, span, activity.is_timed), x_label, is_idle)


def _ticks(start: int, span: int, is_time: bool) -> list[Tick]:
    step, unit, name = max(int(round_step(span)), 1), 1, ""
    if is_time:
        step = next((each for each in _STEPS_S if 4 * each >= span), 0) or _HOUR_S * max(
            int(round_step(span / _HOUR_S)), 1
        )
        unit, name = (_HOUR_S, " h") if step >= _HOUR_S else (60, " min") if step >= 60 else (1, " s")
    values = range(start + -start % step, start + span + 1, step)
    return [Tick(round(100 * (value - start) / span, 2), f"{value // unit:,}{name}") for value in values]
