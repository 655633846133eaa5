"""One attached worker: packed bytes in, packed bytes out, whatever carries them."""

import time
from collections import deque
from typing import Any, Literal

import numpy as np

from slotwise.planner.arrays import UInt8s
from slotwise.planner.config import Config
from slotwise.planner.delta import Delta
from slotwise.planner.errors import InputError, StepError
from slotwise.planner.outline import Outline, outline_of
from slotwise.planner.plan import Plan
from slotwise.server.debug import Debug
from slotwise.server.live_verifier import VerifierFeed
from slotwise.server.metrics import Metrics
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.packed import unpack_snapshot, unpack_step
from slotwise.wire.packed_planner import PackedPlanner
from slotwise.wire.refusals import to_refusal

_PLANS_KEPT = 3


class Attachment:
    mode: Literal["drive", "observe"] = "drive"

    def __init__(
        self, worker_id: int, peer: str, config: Config, metrics: Metrics, debug: Debug, feed: VerifierFeed | None
    ) -> None:
        self.worker_id = worker_id
        self.peer = peer
        self.config = config
        self._metrics = metrics
        self._debug = debug
        self._feed = feed
        self.planner = PackedPlanner(config)
        self._pipeline = self.planner.pipeline
        self.warnings = self._pipeline.warnings
        self._last_plans: deque[tuple[int, Plan]] = deque(maxlen=_PLANS_KEPT)
        self._uncounted: tuple[int, Any, Delta, UInt8s, float] | None = None
        # Steps are counted after the reply. These let a reader wait for those that a worker already has.
        self.num_answered = np.zeros(1, np.int64)
        self.num_counted = 0
        self.last_refusal: str | None = None
        self.latest: Outline | None = None

    @property
    def num_steps(self) -> int:
        return self._pipeline.state.num_steps

    def plan(self, step: Any) -> UInt8s | None:
        """The packed plan, or None if the step is out of turn and the worker must resync."""
        started = time.perf_counter()
        state = self._pipeline.state
        number, delta = unpack_step(step, self.config, state.req_ids)
        if number != state.num_steps:
            return None
        packed = self.planner.plan_packed(delta)
        self.num_answered[0] += 1
        self._uncounted = number, step, delta, packed, time.perf_counter() - started
        return packed

    def adopt(self, step: Any, plan_bytes: int, seconds: float) -> None:
        """Catch up on a step that compiled code has planned and answered."""
        number, delta = unpack_step(step, self.config, self._pipeline.state.req_ids)
        self._uncounted = number, step, delta, self.planner.adopt(delta, plan_bytes), seconds

    def restore(self, snapshot: Any) -> None:
        self._pipeline.restore(unpack_snapshot(snapshot, self.config))
        self._metrics.add_resync()
        if self._feed:
            self._feed.restart(self._pipeline.state)

    def after_reply(self) -> None:
        """Work that the worker need not wait for."""
        if self._uncounted is None:
            return
        (number, step, delta, packed, seconds), self._uncounted = self._uncounted, None
        plan = self.planner.read(delta, number, packed)
        outline = outline_of(plan, self.config)
        if self._metrics.add_step(self.config, number, outline, seconds):
            self._debug.add(self.config, outline)
        if outline.passes:
            self.latest = outline
        self._last_plans.append((number, plan))
        if self._feed:
            self._feed.offer(bytes(step), bytes(packed), self._pipeline.state)
        self.num_counted += 1

    def respond(self, is_step: bool, data: Any) -> UInt8s | pb.AttachResponse:
        """To a step or a snapshot: the packed plan, or another answer. A WireError is raised."""
        try:
            if not is_step:
                self.restore(data)
                return pb.AttachResponse(restored=pb.Restored())
            plan = self.plan(data)
        except StepError as error:
            return self.refuse(error)
        return pb.AttachResponse(resync=pb.Resync(expected_step=self.num_steps)) if plan is None else plan

    def refuse(self, error: InputError) -> pb.AttachResponse:
        self.last_refusal = str(error)
        self._metrics.add_refusal()
        return pb.AttachResponse(refusal=to_refusal(error))

    def close(self) -> None:
        self.after_reply()
        self.num_counted = int(self.num_answered[0])
        if self._feed:
            self._feed.close()

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.worker_id,
            "peer": self.peer,
            "config": self.config.to_dict(),
            "warnings": self.warnings,
            "steps": self.num_steps,
            "tracked_requests": int(self._pipeline.state.arrays.tracked.sum()),
            "last_refusal": self.last_refusal,
            "last_plans": [{"step": number, **plan.to_dict()} for number, plan in self._last_plans.copy()],
        }
