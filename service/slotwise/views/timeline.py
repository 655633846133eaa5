"""Running totals over time, in a bounded number of bins."""

import copy
import math
from collections.abc import Callable
from itertools import pairwise
from operator import sub

MAX_BINS = 120

Totals = tuple[int, ...]


class Timeline:
    """Bins double in width to hold all of the history. Once they cover `window`, the oldest are dropped."""

    def __init__(self, window: float = math.inf) -> None:
        self.width = 1
        self.end = -math.inf  # When the newest bin ends. Before that, `advance` has nothing to do.
        self._window = window
        self._marks: dict[int, Totals] = {}  # For each bin, the running totals at its start.

    def advance(self, at: float, read: Callable[[], Totals]) -> None:
        if at < self.end:
            return
        oldest = next(iter(self._marks)) * self.width if self._marks else at
        while at // self.width - oldest // self.width >= MAX_BINS and self.width * MAX_BINS < self._window:
            self.width *= 2
            self._marks = dict(sorted({index // 2: each for index, each in reversed(self._marks.items())}.items()))
        newest = int(at // self.width)
        self._marks.setdefault(newest, read())
        while (first := next(iter(self._marks))) <= newest - MAX_BINS:
            del self._marks[first]
        self.end = (newest + 1) * self.width

    def bins(self, totals: Totals) -> dict[int, Totals]:
        """What was added in each bin, given the running totals now. Bin `i` starts at `i * width`."""
        spans = pairwise([*self._marks.values(), totals])
        return {index: tuple(map(sub, end, start)) for index, (start, end) in zip(self._marks, spans, strict=True)}

    def copy(self) -> "Timeline":
        twin = copy.copy(self)
        twin._marks = self._marks.copy()
        return twin
