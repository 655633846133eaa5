"""One worker that drives: packed bytes in, packed bytes out, whatever carries them."""

import time
from collections import deque
from typing import Any

from slotwise.planner.cache_faults import CacheFaultError
from slotwise.planner.config import Config
from slotwise.planner.errors import NoRoomError, OutOfTurnError, StepError
from slotwise.planner.plan import Plan
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.snapshot import restore_snapshot
from slotwise.server.claims import first_touch_bytes
from slotwise.server.side_process import Feed
from slotwise.server.workers import Sinks, Worker
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.feedback import read_feedback
from slotwise.wire.mailbox import Waits

_PLANS_KEPT, _LARGEST_KEPT = 3, 2**19


class Attachment(Worker):
    """The methods that take a message raise a WireError if it cannot be read."""

    mode = "drive"

    def __init__(self, worker_id: int, peer: str, config: Config, sinks: Sinks) -> None:
        super().__init__(worker_id, peer, config, sinks)
        self._verifying = Feed(sinks.verifier, worker_id, config) if sinks.verifier else None
        self._last_plans: deque[Plan] = deque(maxlen=_PLANS_KEPT)
        self._uncounted: tuple[bytearray, int, float] | None = None
        self.alone_since: int | None = None
        self._waits: Waits = 0, 0

    def plan(self, step: bytearray) -> pb.AttachResponse:
        started = time.perf_counter()
        outcome = self.pipeline.run(step)
        answer = self.take(step, outcome, time.perf_counter() - started)
        return pb.AttachResponse(plan=self.pipeline.plan_bytes(outcome)) if answer is None else answer

    def take(self, step: bytearray, outcome: int, seconds: float) -> pb.AttachResponse | None:
        """A step that the pipeline has just run. Returns the answer, unless that is the plan of this outcome."""
        try:
            self.pipeline.require_planned(step, outcome)
        except OutOfTurnError:
            return pb.AttachResponse(resync=pb.Resync(expected_step=self.num_steps))
        except NoRoomError as error:
            self.claims.make_room(error)
            return self.plan(step)
        except StepError as error:
            if isinstance(error, CacheFaultError):
                pipeline = self.pipeline
                self.unreported = error.faults, Delta(pipeline.layout.step_format, step, pipeline.state.req_ids)
            return pb.AttachResponse(refusal=self.refuse(error))
        self._uncounted = step, outcome, seconds
        return None

    def restore(self, snapshot: bytes | bytearray) -> pb.AttachResponse:
        num_reqs = min(self.config.max_tracked_requests, len(snapshot) // 16)
        self.claims.add(first_touch_bytes(self.config, num_reqs), "a snapshot")
        restore_snapshot(self.pipeline.state, snapshot)
        self.num_counted = self.num_steps
        num_alone, self.alone_since = 0 if self.alone_since is None else self.num_steps - self.alone_since, None
        self._sinks.metrics.add_resync(max(num_alone, 0))
        for feed in filter(None, (self._verifying, self._recording)):
            feed.restart(self.pipeline.state)
        return pb.AttachResponse(restored=pb.Restored())

    def take_feedback(self, data: bytes | bytearray) -> pb.AttachResponse:
        feedback = read_feedback(data)
        if not self.is_copy:
            self._sinks.metrics.add_prepared(feedback.num_prepared, feedback.num_left_to_engine)
            self._timing.take(feedback.times, feedback.warm_up)
        return pb.AttachResponse(counted=pb.Counted())

    def count_waits(self, waits: Waits) -> None:
        earlier, self._waits = self._waits, waits
        self._sinks.metrics.add_waits((waits[0] - earlier[0]) % 2**32 / 1e6, (waits[1] - earlier[1]) % 2**32)

    def after_reply(self) -> None:
        """Work that the worker need not wait for. It must come before the next message is taken."""
        if self.unreported is not None:
            try:
                self.report_faults(*self.unreported)
            finally:
                self.unreported = None
        if self._uncounted is None:
            return
        (step, outcome, seconds), self._uncounted = self._uncounted, None
        plan = self.pipeline.result(step, outcome)
        if outcome <= _LARGEST_KEPT:
            self._last_plans.append(plan)
        if self._verifying:
            self._verifying.offer(bytes(step), bytes(plan), self.pipeline.state)
        self._count(self.num_steps - 1, plan.stats(), seconds)
        self._end_step(self.num_steps - 1, step, [])

    def close(self) -> None:
        self.after_reply()
        if self._verifying:
            self._verifying.close()
        super().close()

    def describe(self) -> dict[str, Any]:
        plans = [{"step": plan.number, **plan.to_dict()} for plan in self._last_plans.copy()]
        return super().describe() | {"last_plans": plans}
