"""The geometry of charts. Positions are percentages of the plot, from its top left, so a chart fits any width."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Point = tuple[float, float]


class Tick(NamedTuple):
    at: float
    label: str


class Line(NamedTuple):
    name: str
    points: list[Point]


class LineChart(NamedTuple):
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class Stack(NamedTuple):
    areas: dict[str, str]  # An SVG path for each series. Each reaches down to zero, so the highest comes first.
    y_ticks: list[Tick]


def percent(share: float) -> str:
    """A share that is not zero never reads as zero."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}" if share else "0%"


def duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{1000 * seconds:.3g} ms" if seconds < 0.1 else f"{1000 * seconds:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if 0 < seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:,.0f} min" if seconds < 3 * 3600 else f"{seconds / 3600:,.1f} h"


def round_step(span: float, most: int = 4) -> float:
    """The smallest round step that crosses `span` in at most `most`."""
    power: float = 10 ** math.floor(math.log10(span / most))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * most >= span)


def stack(shares: Mapping[str, Mapping[int, float]], num_bins: int, top: float = 0) -> Stack:
    """Each series has a share for some of the bins. The first is at the bottom."""
    heights: dict[int, float] = {}
    levels = {}
    for name, series in shares.items():
        if any(series.values()):
            heights = levels[name] = {index: heights.get(index, 0) + share for index, share in series.items()}
    top, y_ticks = _y_axis(top or max(heights.values(), default=0.1))
    areas = {}
    for name, level in reversed(levels.items()):
        edge = (f"V{100 - 100 * level.get(index, 0) / top:.1f}h1" for index in range(num_bins))
        areas[name] = f"M0 100{''.join(edge)}V100z"
    return Stack(areas, y_ticks)


def line_chart(lines: Mapping[str, Sequence[Point]]) -> LineChart:
    """Both axes start at zero. Each y is a share."""
    points = [point for line in lines.values() for point in line]
    right, x_ticks = _axis(max((x for x, _ in points), default=0) or 1, 6, _number)
    top, y_ticks = _y_axis(max((y for _, y in points), default=0) or 1)

    def placed(name: str, line: Sequence[Point]) -> Line:
        return Line(name, [(round(100 * x / right, 2), round(100 - 100 * y / top, 2)) for x, y in line])

    return LineChart([placed(name, line) for name, line in lines.items()], x_ticks, y_ticks)


def _y_axis(highest: float) -> tuple[float, list[Tick]]:
    top, ticks = _axis(highest, 4, _whole_percent)
    return top, [Tick(100 - at, text) for at, text in ticks]


def _axis(highest: float, most: int, label: Callable[[float], str]) -> tuple[float, list[Tick]]:
    step = round_step(highest, most)
    count = math.ceil(round(highest / step, 9))
    return step * count, [Tick(round(100 * index / count, 2), label(step * index)) for index in range(count + 1)]


def _whole_percent(share: float) -> str:
    return f"{100 * share:g}%"


def _number(value: float) -> str:
    return f"{value:,.10g}"
