"""Timing steps on a device, without ever waiting for it."""

import logging
import time
from collections import deque
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

_MAX_IN_FLIGHT = 64


class StepTime(NamedTuple):
    number: int
    seconds: float | None  # On the device, with any gaps in which it waited for the host. None if it is not known.
    host_seconds: float  # From `start` to `stop`.


class StepTimer:
    """`device` is a torch device or its name. On "cpu" the clock serves, and with None only the host is timed."""

    def __init__(self, device: Any, log: Any = logger) -> None:
        kind = None if device is None else str(device).partition(":")[0]
        self._is_clock, self._log = kind == "cpu", log
        self._device = None if self._is_clock else device
        self._started: tuple[float, Any] | None = None
        self._in_flight: deque[tuple[int, float, Any, Any]] = deque()
        self._spare_events: list[Any] = []
        self._done: list[StepTime] = []

    def start(self) -> None:
        """Call this before a step's first work is queued, on the stream that runs it, and never during a capture."""
        event = self._record() if self._device is not None and len(self._in_flight) < _MAX_IN_FLIGHT else None
        self._started = time.perf_counter(), event

    def stop(self, number: int) -> None:
        """Call this once its last work is queued. `number` is that of its plan."""
        if self._started is None:
            return
        (started, begin), self._started = self._started, None
        host_seconds = time.perf_counter() - started
        if begin is not None and (end := self._record()) is not None:
            self._in_flight.append((number, host_seconds, begin, end))
        else:
            self._done.append(StepTime(number, host_seconds if self._is_clock else None, host_seconds))

    def finished(self) -> list[StepTime]:
        """The times that have become known since the last call."""
        in_flight = self._in_flight
        try:
            while in_flight and in_flight[0][3].query():
                number, host_seconds, begin, end = in_flight.popleft()
                self._done.append(StepTime(number, begin.elapsed_time(end) / 1000, host_seconds))
                self._spare_events += begin, end
        except Exception as error:
            self._switch_off(error)
        done, self._done = self._done, []
        return done

    def _record(self) -> Any:
        try:
            event = self._spare_events.pop() if self._spare_events else self._new_event()
            event.record()
        except Exception as error:
            self._switch_off(error)
            return None
        return event

    def _new_event(self) -> Any:
        import torch

        return torch.get_device_module(self._device).Event(enable_timing=True)

    def _switch_off(self, error: Exception) -> None:
        if self._device is not None:
            self._log.warning("Slotwise no longer times steps on the device, since its timer has failed: %r", error)
        self._device = None
        self._in_flight.clear()


def microseconds(seconds: float | None) -> int | None:
    """For the wire. What cannot be a time becomes -1, which the sidecar counts as rejected."""
    return None if seconds is None else round(seconds * 1e6) if 0 <= seconds < 1e6 else -1
