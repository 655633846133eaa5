"""Rungs: the few sizes that a list keeps whatever the load, so that no load is padded without bound."""

from collections.abc import Callable
from typing import TypeVar

from slotwise.planner.settings.bucketing import ceil_div

Rung = TypeVar("Rung")


def finest_ladder(make: Callable[[int], set[Rung]], budget: int) -> set[Rung]:
    """The ladder with the closest rungs that takes at most a quarter of the budget, or else the shortest ladder."""
    ladders = []
    for power in range(1, 32):
        if 4 * len(ladder := make(2**power)) <= budget:
            return ladder
        ladders.append(ladder)
    return min(reversed(ladders), key=len)


def rungs(lowest: int, top: int, ratio: int, unit: int = 1) -> list[int]:
    """Multiples of `unit` from `lowest` up, each about `ratio` times the last, and then `top`."""
    values = [top]
    while (value := unit * ceil_div(values[-1], unit * ratio)) < values[-1] and values[-1] >= lowest * ratio:
        values.append(value)
    return values[::-1]
