"""Integers that the sidecar shares with its children. Those of `multiprocessing` would need a writable /dev/shm."""

import ctypes
import mmap
import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any


class SharedCounters:
    """Pass it to a child as the child starts. `values` starts as zeros."""

    def __init__(self, count: int) -> None:
        fd = os.memfd_create("counters")
        os.ftruncate(fd, 8 * count)
        self._map(fd, count)

    def __getstate__(self) -> tuple[Any, int]:
        return DupFd(self._fd), len(self.values)

    def __setstate__(self, state: tuple[Any, int]) -> None:
        self._map(state[0].detach(), state[1])

    def _map(self, fd: int, count: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd)
        self.values: Any = (ctypes.c_int64 * count).from_buffer(mmap.mmap(fd, 8 * count))
