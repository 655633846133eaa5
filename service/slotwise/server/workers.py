"""What the sidecar keeps of any worker, whether it drives or is observed, and where its steps are counted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from slotwise.planner.config import Config
from slotwise.planner.errors import InputError
from slotwise.planner.outline import Outline
from slotwise.server.metrics import Metrics, shapes_hash
from slotwise.server.side_process import Feed
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.refusals import to_refusal

if TYPE_CHECKING:
    from slotwise.planner.pipeline import Pipeline
    from slotwise.server.debug import Debug
    from slotwise.server.live_verifier import LiveVerifier
    from slotwise.server.recorder import Recorder


@dataclass(frozen=True)
class Sinks:
    metrics: Metrics
    debug: Debug
    verifier: LiveVerifier | None
    recorder: Recorder | None


class Worker:
    """One thread serves it. Others only read."""

    mode: Literal["drive", "observe"]
    pipeline: Pipeline

    def __init__(self, worker_id: int, peer: str, config: Config, sinks: Sinks) -> None:
        self.worker_id = worker_id
        self.peer = peer
        self.config = config
        self.shapes_hash = shapes_hash(config)
        self.last_refusal: str | None = None
        self.latest: Outline | None = None  # Its last step that ran a pass.
        self._sinks = sinks
        sinks.debug.prepare(config)
        is_copy = config.engine_id and (config.rank or config.cp_rank)  # An engine's ranks have the same steps.
        self._recording = Feed(sinks.recorder, worker_id, config) if sinks.recorder and not is_copy else None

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

    def close(self) -> None:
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

    def _count(self, number: int, step: Any, outline: Outline, seconds: float | None, ran_json: bytes = b"") -> None:
        if self._sinks.metrics.add_step(self.config, number, outline, seconds):
            self._sinks.debug.add(self.config, outline)
        if outline.passes:
            self.latest = outline
        if self._recording:
            state = self.pipeline.state
            row_order = state.arrays.row_order[: state.arrays.num_rows[0]]
            self._recording.offer(bytes(step), row_order.tobytes() + ran_json, state)
