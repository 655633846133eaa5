"""The figures of time at the top of a page."""

from typing import NamedTuple

from slotwise.stats.cost_model import MIN_STEPS
from slotwise.stats.lost_time import NO_GRAPH, UNPRICED, Estimate
from slotwise.stats.step_times import StepTimes, WarmUp
from slotwise.views.summary import CAUSES

_MEANINGS = {name: meaning for name, (meaning, _) in CAUSES.items()} | {
    "context_blocks": "empty entries in prompts' lists of context",
    "decode_blocks": "empty entries in decodes' lists of blocks",
    NO_GRAPH: "launching a pass's kernels one by one",
}


class TimeSummary(NamedTuple):
    num_steps: int
    seconds: float
    host_seconds: float
    lost: list[tuple[str, str, float]]  # Each cause, its meaning and its seconds, largest first.
    unpriced_seconds: float
    error: float | None  # None until a model is fitted.
    warm_up: WarmUp | None
    min_steps: int = MIN_STEPS


def time_summary(times: StepTimes, host_us: int, estimate: Estimate) -> TimeSummary:
    by_size = sorted(estimate.seconds.items(), key=lambda each: -each[1])
    lost = [(name, _MEANINGS[name], seconds) for name, seconds in by_size if name != UNPRICED]
    error = estimate.model.error if estimate.model else None
    seconds = times.microseconds / 1e6, host_us / 1e6
    return TimeSummary(times.steps, *seconds, lost, estimate.seconds.get(UNPRICED, 0), error, times.warm_up)
