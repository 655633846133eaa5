"""One worker that drives: packed bytes in, packed bytes out, whatever carries them."""

import time
from collections import deque
from typing import Any

import numpy as np

from slotwise.planner.arrays import UInt8s
from slotwise.planner.config import Config
from slotwise.planner.delta import Delta
from slotwise.planner.errors import StepError
from slotwise.planner.outline import outline_of
from slotwise.planner.plan import Plan
from slotwise.server.side_process import Feed
from slotwise.server.workers import Sinks, Worker
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.packed import unpack_snapshot, unpack_step
from slotwise.wire.packed_planner import PackedPlanner

_PLANS_KEPT = 3


class Attachment(Worker):
    mode = "drive"

    def __init__(self, worker_id: int, peer: str, config: Config, sinks: Sinks) -> None:
        self.planner = PackedPlanner(config)
        self.pipeline = self.planner.pipeline
        super().__init__(worker_id, peer, config, sinks)
        self._verifying = Feed(sinks.verifier, worker_id, config) if sinks.verifier else None
        self._last_plans: deque[tuple[int, Plan]] = deque(maxlen=_PLANS_KEPT)
        self._uncounted: tuple[int, Any, Delta, UInt8s, float] | None = None
        # Steps are counted after the reply. These let a reader wait for those that a worker already has.
        self.num_answered = np.zeros(1, np.int64)
        self.num_counted = 0
        self.alone_since: int | None = None

    def respond(self, is_step: bool, data: Any) -> UInt8s | pb.AttachResponse:
        """To a step or a snapshot: the packed plan, or another answer. A WireError is raised."""
        try:
            if not is_step:
                self._restore(data)
                return pb.AttachResponse(restored=pb.Restored())
            plan = self._plan(data)
        except StepError as error:
            return pb.AttachResponse(refusal=self.refuse(error))
        return pb.AttachResponse(resync=pb.Resync(expected_step=self.num_steps)) if plan is None else plan

    def adopt(self, step: Any, plan_bytes: int, seconds: float) -> None:
        """Catch up on a step that compiled code has planned and answered."""
        number, delta = unpack_step(step, self.config, self.pipeline.state.req_ids)
        self._uncounted = number, step, delta, self.planner.adopt(delta, plan_bytes), seconds

    def after_reply(self) -> None:
        """Work that the worker need not wait for."""
        if self._uncounted is None:
            return
        (number, step, delta, packed, seconds), self._uncounted = self._uncounted, None
        plan = self.planner.read(delta, number, packed)
        self._count(number, step, outline_of(plan, self.config), seconds)
        self._last_plans.append((number, plan))
        if self._verifying:
            self._verifying.offer(bytes(step), bytes(packed), self.pipeline.state)
        self.num_counted += 1

    def close(self) -> None:
        self.after_reply()
        self.num_counted = int(self.num_answered[0])
        if self._verifying:
            self._verifying.close()
        super().close()

    def describe(self) -> dict[str, Any]:
        plans = [{"step": number, **plan.to_dict()} for number, plan in self._last_plans.copy()]
        return super().describe() | {"last_plans": plans}

    def _plan(self, step: Any) -> UInt8s | None:
        """The packed plan, or None if the step is out of turn and the worker must resync."""
        started = time.perf_counter()
        state = self.pipeline.state
        number, delta = unpack_step(step, self.config, state.req_ids)
        if number != state.num_steps:
            return None
        packed = self.planner.plan_packed(delta)
        self.num_answered[0] += 1
        self._uncounted = number, step, delta, packed, time.perf_counter() - started
        return packed

    def _restore(self, snapshot: Any) -> None:
        self.pipeline.restore(unpack_snapshot(snapshot, self.config))
        num_alone, self.alone_since = 0 if self.alone_since is None else self.num_steps - self.alone_since, None
        self._sinks.metrics.add_resync(max(num_alone, 0))
        for feed in filter(None, (self._verifying, self._recording)):
            feed.restart(self.pipeline.state)
