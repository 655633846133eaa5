"""One attached worker: packed bytes in, packed bytes out, whatever carries them."""

import time
from collections import deque
from typing import Any

from slotwise.planner.config import Config
from slotwise.planner.pipeline import Pipeline
from slotwise.planner.plan import Plan
from slotwise.server.live_verifier import VerifierFeed
from slotwise.server.metrics import Metrics
from slotwise.wire.packed import pack_plan, unpack_snapshot, unpack_step

_PLANS_KEPT = 3


class Attachment:
    def __init__(self, worker_id: int, peer: str, config: Config, metrics: Metrics, feed: VerifierFeed | None) -> None:
        self.worker_id = worker_id
        self._peer = peer
        self._config = config
        self._metrics = metrics
        self._feed = feed
        self._pipeline = Pipeline(config)
        self.warnings = self._pipeline.warnings
        self._last_plans: deque[tuple[int, Plan]] = deque(maxlen=_PLANS_KEPT)
        self._unverified: tuple[bytes, bytes] | None = None
        self.last_refusal: str | None = None

    @property
    def next_step(self) -> int:
        return self._pipeline.state.num_steps

    def plan(self, step: bytes) -> bytes | None:
        """The packed plan, or None if the step is out of turn and the worker must resync."""
        started = time.perf_counter()
        state = self._pipeline.state
        number, delta = unpack_step(step, self._config, state.req_ids)
        if number != state.num_steps:
            return None
        plan = self._pipeline.plan(delta)
        packed = pack_plan(number, plan)
        # Counted before the reply, so that a worker which has its plan also sees it in /metrics.
        self._metrics.add_plan(self._config, number, plan, time.perf_counter() - started)
        self._last_plans.append((number, plan))
        self._unverified = step, packed
        return packed

    def restore(self, snapshot: bytes) -> None:
        self._pipeline.restore(unpack_snapshot(snapshot, self._config))
        self._metrics.add_resync()
        if self._feed:
            self._feed.restart(self._pipeline.state)

    def after_reply(self) -> None:
        """Work that the worker need not wait for."""
        if self._feed and self._unverified:
            self._feed.offer(*self._unverified, self._pipeline.state)
        self._unverified = None

    def close(self) -> None:
        self.after_reply()
        if self._feed:
            self._feed.close()

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.worker_id,
            "peer": self._peer,
            "config": self._config.to_dict(),
            "warnings": self.warnings,
            "steps": self.next_step,
            "tracked_requests": int(self._pipeline.state.arrays.tracked.sum()),
            "last_refusal": self.last_refusal,
            "last_plans": [{"step": number, **plan.to_dict()} for number, plan in self._last_plans.copy()],
        }
