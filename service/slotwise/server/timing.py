"""One worker's times on their way to its group, and to its recording."""

from collections import deque
from typing import Any

from slotwise.planner.layouts.interface import Layout
from slotwise.server.groups import Group
from slotwise.server.metrics import Metrics
from slotwise.stats.step_times import WarmUp
from slotwise.stats.timed_steps import Waiting, result_of
from slotwise.wire.times import MAX_TIMES, StepTime, Times, WarmUpCost


class Timing:
    def __init__(self, layout: Layout, group: Group, metrics: Metrics) -> None:
        self.waiting = Waiting(layout)
        self._group, self._metrics = group, metrics
        self._unrecorded: deque[StepTime] = deque(maxlen=MAX_TIMES)
        self._warm_up: WarmUpCost | None = None

    def take(self, times: Times, warm_up: WarmUpCost | None) -> None:
        if warm_up:
            self._warm_up, self._group.shapes.times.warm_up = warm_up, WarmUp(*warm_up)
        for number, device_us, host_us in times:
            result = result_of(step := self.waiting.take(number), device_us, host_us)
            self._metrics.add_timed(result)
            if step and result != "rejected":
                self._group.add_time(step, device_us, host_us)
                self._unrecorded.append((number, device_us, host_us))

    def for_recording(self, number: int) -> dict[str, Any]:
        """What the line of step `number` gains. A time names its step by how many lines back that is."""
        times = [(number - timed, device_us, host_us) for timed, device_us, host_us in self._unrecorded]
        self._unrecorded.clear()
        return {key: value for key, value in (("times", times), ("warm_up", self._warm_up)) if value}
