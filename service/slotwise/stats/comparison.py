"""Whether steps take less time after a change. Only steps with like real work are compared, whatever their padding."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from slotwise.planner.shape import GRAPH_MODES
from slotwise.stats.least_squares import Floats
from slotwise.stats.step_times import Sample, StepTimes
from slotwise.stats.timed_steps import DECODES, PROMPT

MIN_STEPS = 100  # On each side, among the kinds of step that both have.
MIN_OVERLAP = 0.5
_NUM_STRETCHES, _T_95 = 20, 2.093
_FEWEST_OF_A_KIND = 3
_STALL = 3  # A step that takes this many times the median of its kind, or as many times less, is left out.
_SAME_PADDING = 0.02


class Comparison(NamedTuple):
    before_ms: float  # The mean step of a mix that lies halfway between the two sides' own.
    after_ms: float
    change: float  # After over before, less 1.
    margin: float  # Of that, at 95%.
    overlap: tuple[float, float]  # The share of each side's time that is in the kinds compared.
    num_steps: tuple[int, int]


class _Side(NamedTuple):
    kinds: Floats
    weights: Floats  # They add up to 1 in each kind.
    seconds: Floats
    work: Floats  # [steps, measures]
    stretches: Floats
    shares: Floats  # Of each kind, among this side's steps.


def compare_times(before: StepTimes, after: StepTimes, *, only_unchanged: bool = False) -> Comparison | None:
    """None if they have no kind of step in common. An unchanged kind has the same padding and graphs on both sides."""
    grouped = [_by_kind(before), _by_kind(after)]
    kinds = [kind for kind in grouped[0] if all(len(each.get(kind, ())) >= _FEWEST_OF_A_KIND for each in grouped)]
    if only_unchanged:
        forms = {kind: (_form(grouped[0][kind]), _form(grouped[1][kind])) for kind in kinds}
        kinds = [kind for kind, (old, new) in forms.items() if np.allclose(old, new, rtol=0, atol=_SAME_PADDING)]
    if not kinds:
        return None
    sides = [
        _side([each[kind] for kind in kinds], times.steps) for each, times in zip(grouped, (before, after), strict=True)
    ]
    mix = (sides[0].shares + sides[1].shares) / 2

    def means(side: _Side, values: Floats) -> Floats:
        totals = np.zeros((len(kinds), *values.shape[1:]))
        np.add.at(totals, side.kinds, (side.weights * values.T).T)
        return totals

    # The steps of one kind still differ a little in their work. A regression within the kinds takes that out.
    scale = (means(sides[0], sides[0].seconds) + means(sides[1], sides[1].seconds)) / 2
    work, seconds = (
        np.concatenate([((values - means(side, values)[side.kinds]).T / scale[side.kinds]).T for side, values in pairs])
        for pairs in ([(side, side.work) for side in sides], [(side, side.seconds) for side in sides])
    )
    norms = np.maximum(np.linalg.norm(work, axis=0), 1e-12)
    slopes = np.linalg.lstsq(work / norms, seconds, rcond=1e-6)[0] / norms
    centre = (means(sides[0], sides[0].work) + means(sides[1], sides[1].work)) / 2

    totals, variance = [], 0.0
    for side in sides:
        adjusted = side.seconds - (side.work - centre[side.kinds]) @ slopes
        mean, sizes = means(side, adjusted), np.bincount(side.kinds)[side.kinds]
        totals.append(total := float(mix @ mean))
        pulls = mix[side.kinds] * side.weights * (adjusted - mean[side.kinds]) * np.sqrt(sizes / (sizes - 1)) / total
        # A machine's speed drifts, so the steps of one stretch tend to err together.
        by_stretch = np.bincount(side.stretches, pulls)
        variance += max(float(pulls @ pulls), float(by_stretch @ by_stretch) * _NUM_STRETCHES / (_NUM_STRETCHES - 1))
    ratio = totals[1] / totals[0]
    was, now = (sum(map(_total, map(each.get, kinds))) / sum(map(_total, each.values())) for each in grouped)
    counts = len(sides[0].kinds), len(sides[1].kinds)
    return Comparison(1000 * totals[0], 1000 * totals[1], ratio - 1, _T_95 * ratio * variance**0.5, (was, now), counts)


_Weighted = list[tuple[float, Sample]]


def _by_kind(times: StepTimes) -> dict[object, _Weighted]:
    kinds: dict[object, _Weighted] = defaultdict(list)
    for weight, sample in times.weighted():
        prompt_tokens, other_tokens, _, blocks, pairs = _work(sample)
        # Padding turns on the number of tokens, so that is told apart most finely: to a sixth of an octave.
        fine = 6 if len(sample.passes) == 1 else 2
        sizes = (prompt_tokens**fine).bit_length(), (other_tokens**fine).bit_length(), blocks.bit_length() // 2
        kinds[sample.passes[-1].family, len(sample.passes), pairs > 0, sizes].append((weight, sample))
    for kind, samples in kinds.items():
        median = np.median([each.microseconds for _, each in samples])
        kinds[kind] = [each for each in samples if median / _STALL <= each[1].microseconds <= median * _STALL]
    return dict(kinds)


def _work(sample: Sample) -> tuple[int, int, int, int, int]:
    prompt_tokens = sum(each.real_tokens for each in sample.passes if each.family == PROMPT)
    other_tokens = sum(each.real_tokens for each in sample.passes) - prompt_tokens
    num_reqs = sum(each.num_reqs for each in sample.passes if each.family != DECODES)
    blocks = sum(each.real_blocks for each in sample.passes if each.family != PROMPT)
    return prompt_tokens, other_tokens, num_reqs, blocks, sum(each.real_pairs for each in sample.passes)


def _form(samples: _Weighted) -> list[float]:
    """The real share of the tokens, blocks and pairs, and the share of the passes in each graph mode."""
    passes = [each for _, sample in samples for each in sample.passes]
    real = np.sum([(each.real_tokens, each.real_blocks, each.real_pairs) for each in passes], axis=0)
    padded = np.sum([(each.tokens, each.blocks, each.pairs) for each in passes], axis=0)
    modes = np.bincount([each.graph_mode for each in passes], minlength=len(GRAPH_MODES))
    return [*(real / np.maximum(padded, 1)), *(modes / len(passes))]


def _side(kinds: list[_Weighted], num_steps: int) -> _Side:
    samples = [sample for kind in kinds for _, sample in kind]
    of_kind = np.repeat(np.arange(len(kinds)), [*map(len, kinds)])
    weights = np.array([weight for kind in kinds for weight, _ in kind])
    totals, order = np.bincount(of_kind, weights), np.array([each.order for each in samples], float)
    stretches = np.minimum(order * _NUM_STRETCHES // (num_steps + 1), _NUM_STRETCHES).astype(int)
    seconds, work = np.array([each.microseconds for each in samples]) / 1e6, np.array([*map(_work, samples)], float)
    return _Side(of_kind, weights / totals[of_kind], seconds, work, stretches, totals / totals.sum())


def _total(samples: _Weighted | None) -> float:
    return sum(weight * sample.microseconds for weight, sample in samples or ())
