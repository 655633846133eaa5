"""What replay runs: a config and its steps, from a recording or from a simulated trace."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slotwise.analysis.files import Lines, json_objects, read_lines
from slotwise.analysis.pace import DEFAULT_PACE, Pace
from slotwise.analysis.recording import NumberedStep, Recording
from slotwise.analysis.simulator import Simulator, size_to_trace
from slotwise.analysis.traces import TraceRequest, builtin_trace
from slotwise.analysis.traces.formats import format_with
from slotwise.analysis.traces.reader import Trace, read_trace
from slotwise.analysis.traces.reading import DEFAULT_READING, Reading
from slotwise.analysis.traces.tables import is_json_lines
from slotwise.planner.counts import StepStats
from slotwise.planner.errors import ConfigError
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.interface import Follower
from slotwise.planner.plan import Plan
from slotwise.planner.requests.snapshot import Snapshot
from slotwise.planner.requests.snapshot_json import state_to_dict
from slotwise.planner.step import Step


class SimulatedWorkload:
    unit = "requests"
    snapshot = None

    def __init__(
        self,
        trace: list[TraceRequest],
        settings: dict[str, Any],
        pace: Pace = DEFAULT_PACE,
        summary: dict[str, Any] | None = None,
    ) -> None:
        """`trace` has only this replica's requests, at the times at which they arrive. `summary` is of its file."""
        self.summary = summary
        self.config, self.pace = size_to_trace(settings, trace), pace
        self.num_requests = self.total = len(trace)
        self._simulator = Simulator(self.config, trace, pace=pace)

    @property
    def done(self) -> int:
        return self._simulator.num_finished

    def steps(self) -> Iterator[NumberedStep]:
        return (NumberedStep(None, fields, Step.from_dict(fields)) for fields in self._simulator.steps())

    def simulation(self) -> dict[str, Any] | None:
        return {
            "seconds": round(self._simulator.clock_s, 3),
            **self.pace._asdict(),
            "preemptions": self._simulator.num_preemptions,
            "prefix_hit_tokens": self._simulator.num_prefix_hit_tokens,
        }


class RecordedWorkload:
    unit = "steps"
    summary = None

    def __init__(self, recording: Recording, settings: dict[str, Any], limit: int | None) -> None:
        self.config = recording.config(settings)
        self.snapshot = recording.snapshot(self.config)
        self.total = len(recording)
        self.done = self.num_requests = 0
        self._recording = recording
        self._limit = limit

    def steps(self) -> Iterator[NumberedStep]:
        """Ends before the step that would bring in a request past the limit."""
        live: set[str] = set()
        for numbered in self._recording.steps():
            live.difference_update(numbered.step.finished)
            arriving = set(numbered.step.req_ids) - live
            if self._limit is not None and self.num_requests + len(arriving) > self._limit:
                return
            live |= arriving
            self.num_requests += len(arriving)
            self.done += 1
            yield numbered

    def simulation(self) -> dict[str, Any] | None:
        return None


Workload = SimulatedWorkload | RecordedWorkload


def load_workload(
    path: Path | None,
    settings: dict[str, Any],
    limit: int | None,
    pace: Pace = DEFAULT_PACE,
    reading: Reading = DEFAULT_READING,
) -> Workload:
    """`settings` override the config that the file implies."""
    if path is None:
        require_default(DEFAULT_PACE, reading)
        return SimulatedWorkload(pace.arrivals(builtin_trace())[:limit], settings, pace)
    if isinstance(load := read_load(read_lines(path), reading, pace, limit), Trace):
        return SimulatedWorkload(load.requests, settings, pace, load.summary)
    require_default(pace, reading)
    return RecordedWorkload(load, settings, limit)


def require_default(pace: Pace, reading: Reading) -> None:
    if pace != DEFAULT_PACE:
        raise ConfigError("--replicas, --rate-scale and --step-time apply only to a request trace")
    if reading != DEFAULT_READING:
        raise ConfigError("--columns, --time-unit, --request-rate, --start and --duration apply only to a trace's file")


def as_the_engine_runs(workload: Workload) -> Follower:
    """A scheduler's steps have yet to pass through a stock runner, whereas a driving worker sends what it runs."""
    config, snapshot = workload.config, workload.snapshot
    held = state_to_dict(Snapshot(config, snapshot))["requests"] if snapshot else []
    stock_runner, is_from_scheduler = layout_of(config).stock_runner(held), isinstance(workload, SimulatedWorkload)

    def stats_of(step: Mapping[str, Any], plan: Plan) -> StepStats:
        nonlocal is_from_scheduler
        is_from_scheduler = is_from_scheduler or "ran" in step  # Only an observed engine says what it ran.
        stats = stock_runner(step, plan)
        return stats if is_from_scheduler else plan.stats()

    return stats_of


def read_load(
    lines: Lines, reading: Reading = DEFAULT_READING, pace: Pace = DEFAULT_PACE, limit: int | None = None
) -> Recording | Trace:
    """The kind of file is told from its content."""
    if is_json_lines(lines):
        _, first = next(json_objects(lines))
        if first.keys() & {"version", "config", "requests"} and not format_with(first, True, reading.formats):
            return Recording(lines)
    return read_trace(lines, reading, pace, limit)
