"""The seconds that a pass takes, by its padded shape, context and graph mode. docs/time.md has the method."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np

from slotwise.stats.cost_terms import Form, Terms
from slotwise.stats.least_squares import Floats, solve_non_negative
from slotwise.stats.step_times import Sample
from slotwise.stats.timed_steps import Work

MIN_STEPS = 200
NUM_FOLDS = 8
T_95 = 2.365  # Student's t for that many folds.
_TILES = 1, 16, 32, 64, 128, 256
_FREE_TOKENS = 16, 32, 64, 128, 256
_PENALTY = 12  # What a tile, a slope or a cost that fades must gain in likelihood to be believed.
_OUTLIER_SIGMAS, _LEAST_SIGMA = 5, 0.02


class Steps:
    """Steps of one or more passes, as arrays."""

    def __init__(self, passes: Sequence[Sequence[Work]]) -> None:
        self.passes = np.array([each for step in passes for each in step], float).reshape(-1, len(Work._fields))
        self.starts = np.cumsum([0, *map(len, passes)])[:-1]

    def summed(self, by_pass: Floats) -> Floats:
        return np.add.reduceat(by_pass, self.starts)


class CostModel:
    """Besides the fit to all steps, it has one fit for each stretch of the steps that leaves that stretch out."""

    def __init__(self, samples: list[Sample]) -> None:
        samples = sorted(samples)
        steps, seconds = (
            Steps([each.passes for each in samples]),
            np.array([each.microseconds for each in samples]) / 1e6,
        )
        self.num_steps, self.terms = len(samples), Terms(steps.passes, Form())
        weights = _robust_weights(steps.summed(self.terms.of(steps.passes)), seconds)

        def misfit(form: Form) -> float:
            rows = steps.summed(Terms(steps.passes, form).of(steps.passes))
            squares = weights @ (rows @ _fitted(rows, seconds, weights) - seconds) ** 2
            return float(len(samples) * np.log(squares + 1e-12) + _PENALTY * ((form.tile > 1) + form.fades))

        form = min(map(Form, _TILES), key=misfit)
        form = min(form, form._replace(fades=False), key=misfit)
        # Since no slope may be negative, noise would tilt a flat stretch upwards.
        bar = misfit(form) + _PENALTY
        flatter = takewhile(lambda each: misfit(each) < bar, (form._replace(free_tokens=size) for size in _FREE_TOKENS))
        self.terms = Terms(steps.passes, [form, *flatter][-1])
        rows = steps.summed(self.terms.of(steps.passes))
        weights = _robust_weights(rows, seconds)
        self._coefficients = _fitted(rows, seconds, weights)
        folds = np.arange(len(samples)) * NUM_FOLDS // len(samples)
        self._refits = np.stack([_fitted(rows, seconds, weights * (folds != fold)) for fold in range(NUM_FOLDS)])
        unseen = np.einsum("ij,ij->i", rows, self._refits[folds])
        # The mean share by which it misses a step that it was not fitted to. Stalls are left out here too.
        self.error = float(np.mean((np.abs(unseen - seconds) / seconds)[weights > 0]))

    def price(self, passes: Floats) -> Floats:
        """Each pass's seconds, or NaN if it is far from all that were timed."""
        return np.where(self.terms.are_near(passes), self.extrapolate(passes), np.nan)

    def extrapolate(self, passes: Floats) -> Floats:
        """For searching among shapes. What is reported of the result must come from `price` or `saving`."""
        seconds: Floats = self.terms.of(passes) @ self._coefficients
        return seconds

    def saving(self, before: Floats, after: Floats, counts: Floats) -> tuple[float, float]:
        """The seconds that `counts` of each pass save in their shapes `after`, and a margin of error for that."""
        change = counts @ (self.terms.of(before) - self.terms.of(after))
        saved, spread = float(change @ self._coefficients), float(np.std(self._refits @ change))
        return saved, T_95 * spread * (NUM_FOLDS - 1) ** 0.5 + self.error * abs(saved)


def fit_cost_model(weighted: Iterable[tuple[float, Sample]]) -> CostModel | None:
    """None for too few steps. Samples count alike, since a rare shape needs its price as much as a common one."""
    samples = [sample for _, sample in weighted]
    return CostModel(samples) if len(samples) >= MIN_STEPS else None


def _fitted(rows: Floats, seconds: Floats, weights: Floats) -> Floats:
    weighted = rows * weights[:, None]
    return solve_non_negative(weighted.T @ rows, weighted.T @ seconds)


def _robust_weights(rows: Floats, seconds: Floats) -> Floats:
    """Noise grows with a step's time, so errors count as shares. A step far off the fit, as after a stall, gets 0."""
    # A time that is far too short would outweigh all others.
    weights: Floats = np.maximum(seconds, np.quantile(seconds, 0.1)) ** -2.0
    for _ in range(3):
        expected = np.maximum(rows @ _fitted(rows, seconds, weights), 1e-9)
        errors = np.log(seconds / expected)
        sigma = max(1.4826 * float(np.median(np.abs(errors - np.median(errors)))), _LEAST_SIGMA)
        weights = (np.abs(errors - np.median(errors)) <= _OUTLIER_SIGMAS * sigma) * expected**-2.0
    return weights
