"""How fast a simulated engine gets its requests and runs its steps. That sets how many requests run at once."""

import re
from typing import NamedTuple

from slotwise.analysis.traces import TraceRequest
from slotwise.planner.errors import ConfigError, brief

_STEP_TIME = re.compile(r"(\d{1,6}(?:\.\d+)?)(?:ms)?(?:\+(\d{1,6}(?:\.\d+)?)(?:ms)?)?")
_LEAST_SCALE, _MOST_SCALE = 1e-6, 1e6


class Pace(NamedTuple):
    replicas: int = 1
    rate_scale: float = 1.0
    # Assumed, not measured: about an 8B model on one accelerator.
    step_ms: float = 25.0
    token_ms: float = 0.025

    def seconds_of(self, num_tokens: int) -> float:
        return self.step_ms / 1000 + self.token_ms / 1000 * num_tokens

    def arrivals(self, trace: list[TraceRequest]) -> list[TraceRequest]:
        """What one replica gets, when requests go to each in turn."""
        return [each._replace(arrival_s=each.arrival_s / self.rate_scale) for each in trace[:: self.replicas]]

    def describe(self) -> str:
        share = "one engine" if self.replicas == 1 else f"one of {self.replicas:,} replicas"
        rate = "the trace's rate" if self.rate_scale == 1 else f"{self.rate_scale:g} times the trace's rate"
        return f"{share}, at {rate}, with {self.step_ms:g} ms a step plus {self.token_ms:g} ms a token"


DEFAULT_PACE = Pace()


def read_pace(replicas: int, rate_scale: float, step_time: str | None) -> Pace:
    if not _LEAST_SCALE <= rate_scale <= _MOST_SCALE:
        raise ConfigError(f"must be from {_LEAST_SCALE:g} to {_MOST_SCALE:g}, not {rate_scale:g}", "--rate-scale")
    if step_time is None:
        return Pace(replicas, rate_scale)
    if not (match := _STEP_TIME.fullmatch(step_time.replace(" ", ""))) or not float(match[1]):
        problem = "is not the milliseconds of a step, such as 40, or those plus each token's, such as 25+0.025"
        raise ConfigError(f"{brief(step_time)} {problem}", "--step-time")
    return Pace(replicas, rate_scale, float(match[1]), float(match[2] or 0))
