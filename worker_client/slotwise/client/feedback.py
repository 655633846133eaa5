"""Feedback that waits for its turn to be sent."""

import json
import time

_INTERVAL_S = 0.5


class PendingFeedback:
    def __init__(self) -> None:
        self._num_steps = [0, 0]  # Left to the engine, and prepared from the plan.
        self._due_at = 0.0

    def count_step(self, is_prepared: bool) -> None:
        self._num_steps[is_prepared] += 1

    def take(self, is_last: bool) -> bytearray | None:
        """Its JSON, if any is due. With `is_last` it always is, as the worker may now idle for long."""
        if not any(self._num_steps) or not (is_last or time.monotonic() >= self._due_at):
            return None
        (left, prepared), self._num_steps, self._due_at = self._num_steps, [0, 0], time.monotonic() + _INTERVAL_S
        return bytearray(json.dumps({"num_prepared": prepared, "num_left_to_engine": left}).encode())
