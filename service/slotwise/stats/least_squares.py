"""Least squares with no negative coefficient, by the active-set method of Lawson and Hanson."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]

_RIDGE, _TOLERANCE = 1e-9, 1e-7


def solve_non_negative(gram: Floats, moments: Floats) -> Floats:
    """From the normal equations. A term that never occurs gets 0."""
    scales = np.sqrt(gram.diagonal()) + (gram.diagonal() == 0)
    gram, moments = gram / np.outer(scales, scales) + _RIDGE * np.eye(len(scales)), moments / scales
    solution, is_free = np.zeros(len(scales)), np.zeros(len(scales), bool)
    for _ in range(3 * len(scales)):
        slopes = np.where(is_free, 0, moments - gram @ solution)
        if slopes.max() <= _TOLERANCE * moments.max():
            break
        is_free[slopes.argmax()] = True
        while True:
            trial = np.zeros(len(scales))
            trial[is_free] = np.linalg.solve(gram[np.ix_(is_free, is_free)], moments[is_free])
            if not (blocked := np.flatnonzero(is_free & (trial <= 0))).size:
                break
            steps = solution[blocked] / np.maximum(solution[blocked] - trial[blocked], 1e-300)
            solution += steps.min() * (trial - solution)
            is_free[blocked[steps.argmin()]] = False
        solution = trial
    coefficients: Floats = solution / scales
    return coefficients
