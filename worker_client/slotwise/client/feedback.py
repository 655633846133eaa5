"""Feedback that waits for its turn to be sent."""

import json
import time
from collections import deque

from slotwise.wire.times import MAX_TIMES, StepTime, WarmUpCost

_INTERVAL_S = 0.5


class PendingFeedback:
    def __init__(self) -> None:
        self._num_steps = [0, 0]  # Left to the engine, and prepared from the plan.
        self.times: deque[StepTime] = deque(maxlen=4 * MAX_TIMES)  # Without a sidecar, the oldest are dropped.
        self.warm_up: WarmUpCost | None = None  # It goes with all feedback, since the sidecar may be a new one.
        self._due_at = 0.0

    def count_step(self, is_prepared: bool) -> None:
        self._num_steps[is_prepared] += 1

    def take(self, is_last: bool) -> bytearray | None:
        """Its JSON, if any is due. With `is_last` it always is, as the worker may now idle for long."""
        times = self.times
        if not (times or any(self._num_steps)):
            return None
        if not (is_last or len(times) >= MAX_TIMES // 4 or time.monotonic() >= self._due_at):
            return None
        (left, prepared), self._num_steps, self._due_at = self._num_steps, [0, 0], time.monotonic() + _INTERVAL_S
        sent = [times.popleft() for _ in range(min(len(times), MAX_TIMES))]
        feedback = {"num_prepared": prepared, "num_left_to_engine": left, "times": sent, "warm_up": self.warm_up}
        return bytearray(json.dumps(feedback, separators=(",", ":")).encode())
