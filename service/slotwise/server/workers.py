"""What the sidecar keeps of any worker, whether it drives or is observed, and where its steps are counted."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic_core import to_json

from slotwise.planner.cache_faults import CacheFault
from slotwise.planner.config import Config
from slotwise.planner.core import Pipeline
from slotwise.planner.counts import StepStats
from slotwise.planner.errors import InputError
from slotwise.planner.requests.delta import Delta
from slotwise.server.claims import Claims
from slotwise.server.evidence import evidence_of
from slotwise.server.fault_log import Fault
from slotwise.server.memory import Memory
from slotwise.server.metrics import Metrics
from slotwise.server.side_process import Feed
from slotwise.server.timing import Timing
from slotwise.stats.shapes import shapes_hash
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.refusals import to_refusal

if TYPE_CHECKING:
    from slotwise.server.live_verifier import LiveVerifier
    from slotwise.server.recorder import Recorder


@dataclass(frozen=True)
class Sinks:
    metrics: Metrics
    memory: Memory
    verifier: LiveVerifier | None
    recorder: Recorder | None


class Worker:
    """One thread serves it. Others only read."""

    mode: Literal["drive", "observe"]

    def __init__(self, worker_id: int, peer: str, config: Config, sinks: Sinks) -> None:
        self.worker_id = worker_id
        self.peer = peer
        self.config = config
        self.pipeline = Pipeline(config)
        self.claims = Claims(sinks.memory, self.pipeline)
        self.num_counted = 0  # Steps are counted after the reply. This lets a reader wait for those that were answered.
        self.unreported: tuple[Iterable[Fault], Delta] | None = None  # A refusal's faults wait for the reply too.
        self.shapes_hash = shapes_hash(config)
        self.last_refusal: str | None = None
        self.latest: StepStats | None = None  # Its last step that ran a pass.
        self._sinks = sinks
        self.group = sinks.metrics.fleet.join(config, self)
        self._timing = Timing(self.pipeline.layout, self.group, sinks.metrics)
        self.is_copy = config.engine_id and (config.rank or config.cp_rank)  # An engine's ranks have the same steps.
        self._recording = Feed(sinks.recorder, worker_id, config) if sinks.recorder and not self.is_copy else None

    @property
    def num_steps(self) -> int:
        return self.pipeline.state.num_steps

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.pipeline.warnings

    def refuse(self, error: InputError) -> pb.Refusal:
        self.last_refusal = str(error)
        self._sinks.metrics.add_refusal()
        return to_refusal(error)

    def report_faults(self, faults: Iterable[Fault], delta: Delta | None = None) -> None:
        """Log, count and show them. With `delta`, which must not have been taken in yet, also keep evidence."""
        for fault in faults:
            make_evidence = None
            if delta is not None and isinstance(fault, CacheFault):
                make_evidence = partial(evidence_of, fault, delta, self.config, self.pipeline.state, self._sinks.memory)
            self._sinks.metrics.faults.add(fault, self.worker_id, self.mode, self.config, make_evidence)

    def end_message(self) -> None:
        """Raises OutOfMemoryError if there may be no room for the next."""
        self.claims.release()
        self._sinks.memory.require_room()

    def close(self) -> None:
        self.claims.release()
        self.num_counted = self.num_steps
        if self._recording:
            self._recording.close()

    def describe(self) -> dict[str, Any]:
        """Its entry in /debug/workers."""
        return {
            "id": self.worker_id,
            "mode": self.mode,
            "peer": self.peer,
            "config": self.config.to_dict(),
            "shapes_hash": self.shapes_hash,
            "warnings": self.warnings,
            "steps": self.num_steps,
            "tracked_requests": int(self.pipeline.state.arrays.tracked.sum()),
            "last_refusal": self.last_refusal,
            "last_plans": [],
        }

    def _count(self, number: int, stats: StepStats, seconds: float | None) -> None:
        self._sinks.metrics.add_step(self.config, number, stats, seconds, self.group)
        if stats.passes:
            self.latest = stats
            if not self.is_copy:
                self._timing.waiting.add(number, stats)

    def _end_step(self, number: int, step: Any, executed: list[Any]) -> None:
        if self._recording:
            more = self._timing.for_recording(number) | ({"ran": executed} if executed else {})
            self._recording.offer(bytes(step), to_json(more) if more else b"", self.pipeline.state)
        self.num_counted += 1
