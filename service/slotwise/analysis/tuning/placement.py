"""Where on a grid of shapes the next bucket saves most, given that a need takes the first bucket that covers it.

The lookup orders buckets by a major axis, then by a minor one. So a new bucket can also make a need worse off, by
taking it from a later one that was tighter on the minor axis. A bucket's gain counts both.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[Any]  # [major, minor], or [terms, major, minor]
Point = tuple[int, int]

_MAX_SWEEPS = 3
_MOST_TO_MOVE = 256  # With more buckets than this, moving them takes long and gains nothing.
_NO_GAIN = 1e-6


class Plane:
    """A need costs its `weights` times the `sizes` of the bucket that takes it, summed over the terms."""

    def __init__(self, weights: Grid, sizes: Grid, allowed: Grid, fixed: Grid) -> None:
        self.chosen = fixed.copy()
        self._allowed, self._sizes = allowed, sizes
        self._weight_sums = np.pad(weights.cumsum(1), ((0, 0), (1, 0), (0, 0)))
        # The extra row and column stand for a miss.
        self._sizes_or_miss = np.pad(sizes, ((0, 0), (0, 1), (0, 1)), constant_values=2 * sizes.max())
        self._majors, self._minors = np.meshgrid(*map(np.arange, fixed.shape), indexing="ij")

    def gains(self) -> Grid:
        """By how much one more bucket, at each point, would lower the total cost."""
        (height, width), majors, minors = self.chosen.shape, self._majors, self._minors
        next_minor = _first_from(self.chosen, minors, 1)
        is_covered = next_minor < width
        next_major = _first_from(is_covered, majors, 0)
        bucket = next_major * (width + 1) + next_minor.take(np.minimum(next_major, height - 1) * width + minors)
        # The needs that get as far as this major value are those past the last one that covers their minor.
        since = _after_last(is_covered, majors, 0) * width + minors
        arriving = self._weight_sums[:, 1:] - _at(self._weight_sums, since)
        cost = (arriving * _at(self._sizes_or_miss, bucket)).sum(0, keepdims=True)
        # Of those, a bucket takes the ones above the bucket before it.
        sums = np.pad(np.concatenate([cost, arriving]).cumsum(2), ((0, 0), (0, 0), (1, 0)))
        taken = sums[:, :, 1:] - _at(sums, majors * (width + 1) + _after_last(self.chosen, minors, 1))
        return np.where(self._allowed & ~self.chosen, taken[0] - (taken[1:] * self._sizes).sum(0), -np.inf)


def place(planes: Sequence[Plane], count: int) -> list[tuple[Plane, Point]]:
    """Choose up to `count` more buckets: greedily, and then by moving each to the best place for it."""
    placed: list[tuple[Plane, Point]] = []
    for _ in range(_MAX_SWEEPS):
        while len(placed) < count and (best := _add_best(planes)):
            placed.append(best)
        if len(placed) > _MOST_TO_MOVE:
            break
        before, placed = placed, []
        for plane, point in before:
            plane.chosen[point] = False
            placed += filter(None, [_add_best(planes)])
        if placed == before:
            break
    return placed


def _add_best(planes: Sequence[Plane]) -> tuple[Plane, Point] | None:
    plane, gains = max(((plane, plane.gains()) for plane in planes), key=lambda pair: pair[1].max())
    point = divmod(int(gains.argmax()), gains.shape[1])
    if gains[point] < _NO_GAIN:
        return None
    plane.chosen[point] = True
    return plane, point


def _at(terms: Grid, flat_indices: Grid) -> Grid:
    return terms.reshape(len(terms), -1).take(flat_indices, 1)


def _first_from(marked: Grid, indices: Grid, axis: int) -> Grid:
    """The first marked index along `axis` from each point on, or the axis's length."""
    backwards = np.flip(np.where(marked, indices, marked.shape[axis]), axis)
    return np.flip(np.minimum.accumulate(backwards, axis), axis)


def _after_last(marked: Grid, indices: Grid, axis: int) -> Grid:
    """One more than the last marked index before each point along `axis`, or 0."""
    return np.maximum.accumulate(np.where(np.roll(marked, 1, axis), indices, 0), axis)
