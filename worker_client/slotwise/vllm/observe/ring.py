"""Copying a runner's tensors to the host, without waiting for the device."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from slotwise.wire.observed import MAX_SAMPLE_INT32S, MAX_SAMPLES_IN_FLIGHT, Sample


class HostCopies:
    """For arrays that are on the host already."""

    has_room = True

    def __init__(self) -> None:
        self._ready: list[tuple[Sample, bytes]] = []

    def put(self, sample: Sample, arrays: list[Any]) -> None:
        self._ready.append((sample, b"".join([np.asarray(array).astype("<i4").tobytes() for array in arrays])))

    def collect(self) -> Iterator[tuple[Sample, bytes]]:
        ready, self._ready = self._ready, []
        return iter(ready)


class Ring:
    """Each copy is queued on the runner's own stream, so it comes before the next step's writes to those tensors."""

    def __init__(self, buffers: Any, make_event: Callable[[], Any]) -> None:
        """`buffers` has a row of int32s for each sample in flight."""
        self._free = [(buffer, make_event()) for buffer in buffers]
        self._in_flight: deque[tuple[Sample, int, Any, Any]] = deque()

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def put(self, sample: Sample, arrays: list[Any]) -> None:
        import torch

        # Joined on the device. A copy to the host that also gathers or converts may wait for it.
        joined = torch.cat([array.to(torch.int32).reshape(-1) for array in arrays])
        buffer, event = self._free.pop()
        buffer[: len(joined)].copy_(joined, non_blocking=True)
        event.record()
        self._in_flight.append((sample, len(joined), buffer, event))

    def collect(self) -> Iterator[tuple[Sample, bytes]]:
        """The samples that have arrived."""
        while self._in_flight and self._in_flight[0][-1].query():
            sample, length, buffer, event = self._in_flight.popleft()
            self._free.append((buffer, event))
            yield sample, buffer[:length].numpy().tobytes()


def copies_from(array: Any) -> HostCopies | Ring:
    """The way to copy from wherever this array is."""
    if isinstance(array, np.ndarray) or array.device.type == "cpu":
        return HostCopies()
    import torch

    shape = MAX_SAMPLES_IN_FLIGHT, MAX_SAMPLE_INT32S
    buffers = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=True)
    return Ring(buffers, torch.get_device_module(array.device).Event)
