"""What replay runs: a config and its steps, from a recording or from a simulated trace."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from slotwise.analysis.files import Line, json_objects, read_lines
from slotwise.analysis.recording import NumberedStep, Recording
from slotwise.analysis.simulator import Simulator, size_to_trace
from slotwise.analysis.traces import TraceRequest, builtin_trace, read_azure, read_mooncake
from slotwise.planner.step import Step


class SimulatedWorkload:
    unit = "requests"
    snapshot = None

    def __init__(self, trace: list[TraceRequest], settings: dict[str, Any]) -> None:
        self.config = size_to_trace(settings, trace)
        self.num_requests = self.total = len(trace)
        self._simulator = Simulator(self.config, trace)

    @property
    def done(self) -> int:
        return self._simulator.num_finished

    def steps(self) -> Iterator[NumberedStep]:
        return (NumberedStep(None, fields, Step.from_dict(fields)) for fields in self._simulator.steps())

    def simulation(self) -> dict[str, float] | None:
        return {
            "seconds": round(self._simulator.clock_s, 3),
            "preemptions": self._simulator.num_preemptions,
            "prefix_hit_tokens": self._simulator.num_prefix_hit_tokens,
        }


class RecordedWorkload:
    unit = "steps"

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

    def simulation(self) -> dict[str, float] | None:
        return None


Workload = SimulatedWorkload | RecordedWorkload


def load_workload(path: Path | None, settings: dict[str, Any], limit: int | None) -> Workload:
    """`settings` override the config that the file implies."""
    if path is None:
        return SimulatedWorkload(builtin_trace()[:limit], settings)
    load = read_load(read_lines(path))
    if isinstance(load, Recording):
        return RecordedWorkload(load, settings, limit)
    return SimulatedWorkload(load[:limit], settings)


def read_load(lines: Iterable[Line]) -> Recording | list[TraceRequest]:
    """The kind of file is told from its content."""
    if not any(text.lstrip().startswith("{") for _, text in islice(lines, 10)):
        return read_azure(lines)
    _, first = next(json_objects(lines))
    return Recording(lines) if first.keys() & {"version", "config", "requests"} else read_mooncake(lines)
