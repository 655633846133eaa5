"""One bound on the memory of all the sidecar's processes.

What they hold is measured. What a piece of work may add is claimed before it starts, and refused if it does not fit.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from slotwise.planner.errors import UnavailableError
from slotwise.server.shared_counters import SharedCounters

PROCESSES = "server", "verifier", "recorder", "stateless planner"
_PID, _CLAIMED, _NUM_COLUMNS = range(3)
# For what is neither measured nor claimed: a supervisor, files in a tmpfs, sockets' buffers and the drawing of a page.
_MOST_RESERVED = 2**27
_PR_SET_THP_DISABLE = 41


class OutOfMemoryError(UnavailableError):
    """The work would take the sidecar past its bound."""


def available_bytes(cgroups: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The lowest limit of this process's cgroup and those above it, or else the machine's memory."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for line in cgroups.read_text().splitlines() if cgroups.exists() else ():
        _, controllers, name = line.split(":", 2)
        root, file = (mount / controllers, "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        # A container's own cgroup is mounted as the root, whatever its name is outside.
        for folder in (group := Path(name.lstrip("/")), *group.parents):
            with suppress(OSError, ValueError):  # No limit is written as "max".
                limits.append(int((root / folder / file).read_text()))
    return min(limits)


def forgo_huge_pages() -> None:
    """For this process and its children. With them, the first write to a large table would take 2 MiB."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def return_freed_memory() -> None:
    """glibc keeps small pieces that have been freed, such as those in which gRPC received a large message."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class Memory:
    """Each process writes its own claims before it reads the others', so no lock is shared between processes."""

    def __init__(self, limit: int) -> None:
        self.__setstate__((limit, SharedCounters(_NUM_COLUMNS * len(PROCESSES))))
        self.join(PROCESSES[0])

    def __getstate__(self) -> tuple[int, SharedCounters]:
        return self.limit, self._shared

    def __setstate__(self, state: tuple[int, SharedCounters]) -> None:
        self.limit, self._shared = state
        self._table = self._shared.values
        self._usable = self.limit - min(self.limit // 8, _MOST_RESERVED)
        self._lock = threading.Lock()
        self._statm: dict[int, tuple[int, Any]] = {}  # By row, a process's id and its open file in /proc.

    def join(self, name: str) -> None:
        """For a child, before its first claim."""
        self._row = _NUM_COLUMNS * PROCESSES.index(name)
        self._table[self._row : self._row + _NUM_COLUMNS] = os.getpid(), 0

    @contextmanager
    def claim(self, num_bytes: int, what: str, is_standing: bool = False) -> Iterator[None]:
        """A standing claim is a worker's, for its ordinary steps. Raises OutOfMemoryError."""
        at = self._row + _CLAIMED
        with self._lock:
            self._table[at] += num_bytes
        try:
            # Passing work is measured too once it has begun. Counting it twice here keeps it from costing a worker
            # its place in `require_room`.
            self._require(num_bytes * (not is_standing), f"{what} could take {num_bytes} bytes")
            yield
        finally:
            with self._lock:
                self._table[at] -= num_bytes

    def require_room(self) -> None:
        """After each step, since a worker's tables grow with its requests."""
        self._require(0, "the workers' requests have grown")

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("slotwise_memory_limit_bytes", "What the sidecar may hold and claim.", self._usable)
        yield GaugeMetricFamily("slotwise_memory_bytes", "What its processes hold and have claimed.", self._total())

    def _require(self, more: int, cause: str) -> None:
        if self._total() + more > self._usable:
            raise OutOfMemoryError(f"out of memory: {cause}, and the sidecar's --max-memory-bytes is {self.limit}")

    def _total(self) -> int:
        total, table = 0, self._table[:]
        with self._lock:
            for row in range(0, len(table), _NUM_COLUMNS):
                if table[row + _PID] and (held := self._held(row, table[row + _PID])):
                    total += held + table[row + _CLAIMED]
        return total

    def _held(self, row: int, pid: int) -> int:
        """0 for a process that has ended. Children map the same libraries as the server, so those count once."""
        try:
            if self._statm.get(row, (0,))[0] != pid:
                self._statm[row] = pid, Path(f"/proc/{pid}/statm").open("rb", buffering=0)  # noqa: SIM115
            _, resident, shared, *_ = os.pread(self._statm[row][1].fileno(), 128, 0).split()
        except (OSError, ValueError):
            return 0
        return (int(resident) - int(shared) * (row > 0)) * mmap.PAGESIZE
