"""One end of a link through shared memory: a sealed memfd with a mailbox each way, and a socket as the doorbell."""

import errno
import fcntl
import mmap
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from slotwise.planner.compiler import compiled
from slotwise.planner.errors import WireError
from slotwise.planner.kernel import Pinned
from slotwise.wire.mailbox import (
    GARBLED,
    HEADER_BYTES,
    KIND,
    LENGTH,
    NOTHING_YET,
    NUM_LATE,
    WAITED_US,
    Boxes,
    Waits,
    collect_message,
    send_message,
    wake_peer,
)

IS_SUPPORTED = hasattr(os, "memfd_create")
_KEPT_BYTES = 2**20


def load_link_kernels() -> tuple[Any, Any, Any]:
    return compiled(send_message), compiled(collect_message, releases_gil=True), compiled(wake_peer)


class Link:
    def __init__(self, doorbell: socket.socket, memfd: int, request_bytes: int, is_worker: bool) -> None:
        """The worker's mailbox comes first. `memfd` stays the caller's; the mapping ends with this object."""
        if not fcntl.fcntl(memfd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:  # Or reading it could raise SIGBUS.
            raise WireError("is not sealed", "shared memory")
        self._shared = mmap.mmap(memfd, 0)
        region = np.frombuffer(self._shared, np.uint32)
        boxes = region[: request_bytes // 4], region[request_bytes // 4 :]
        self.doorbell = doorbell
        outbox, inbox = boxes if is_worker else boxes[::-1]
        # Not from NumPy, whose huge pages would be resident at the first touch.
        self._own = mmap.mmap(-1, inbox.nbytes, mmap.MAP_PRIVATE)
        self.boxes = Pinned(Boxes(inbox, outbox, np.frombuffer(self._own, np.uint32)))
        self._capacity = outbox.nbytes - HEADER_BYTES
        self._header, self._received = self.boxes.record.private.data, memoryview(self._own)[HEADER_BYTES:]
        self._inbox, self._outbox = inbox.data, outbox.data
        self._send, self._collect, self._wake = load_link_kernels()
        self._poll = select.poll()
        self._poll.register(doorbell, select.POLLIN)

    def wake_peer(self) -> None:
        self._wake(self.boxes.address, self.doorbell.fileno())

    def report(self, waits: Waits) -> None:
        self._outbox[WAITED_US], self._outbox[NUM_LATE] = waits

    def reported(self) -> Waits:
        return self._inbox[WAITED_US], self._inbox[NUM_LATE]

    def send(self, kind: int, data: bytearray) -> None:
        self.require_room(len(data))
        self._send(self.boxes.address, self.doorbell.fileno(), kind, data)

    def require_room(self, length: int) -> None:
        if length > self._capacity:
            raise WireError(f"has {length} bytes, more than any that this config allows", "message")

    def receive(self, spin_ns: int, timeout_s: float) -> tuple[int, bytearray]:
        """The next message. Raises TimeoutError, or another OSError if the peer has gone, with an errno."""
        deadline = time.monotonic() + timeout_s
        length = self._collect(self.boxes.address, spin_ns)
        while length == NOTHING_YET:
            if (remaining := deadline - time.monotonic()) <= 0 or not self._poll.poll(1000 * remaining):
                raise TimeoutError(errno.ETIMEDOUT, f"no answer in {round(timeout_s, 3):g} s")
            self.await_ring()
            length = self._collect(self.boxes.address, 0)
        return self.message(length)

    def release_request(self, length: int) -> None:
        """For the worker, once a request is answered: give back the pages of a large one, such as a snapshot."""
        if length > _KEPT_BYTES:
            self._shared.madvise(mmap.MADV_REMOVE, _KEPT_BYTES, self.boxes.record.outbox.nbytes - _KEPT_BYTES)

    def release_copy(self, length: int) -> None:
        """The same for the private copy of a message."""
        if length > _KEPT_BYTES:
            self._own.madvise(mmap.MADV_DONTNEED, _KEPT_BYTES)

    @property
    def announced_length(self) -> int:
        """Of the message whose header was collected last."""
        return self._header[LENGTH]

    def await_ring(self) -> None:
        if not self.doorbell.recv(1):
            raise ConnectionError(errno.ECONNRESET, "the doorbell has closed")

    def message(self, length: int) -> tuple[int, bytearray]:
        """The kind of the message that was collected last, and a copy of it."""
        if length == GARBLED:
            raise WireError("does not hold the bytes announced: they are garbled, short or changing", "shared memory")
        return self._header[KIND], bytearray(self._received[:length])


@contextmanager
def sealed_memfd(num_bytes: int) -> Iterator[int]:
    memfd = os.memfd_create("slotwise", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(memfd, num_bytes)
        fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        yield memfd
    finally:
        os.close(memfd)


def socket_path(address: str) -> str | None:
    """The file that a gRPC address names, if it names one."""
    return address.removeprefix("unix:").removeprefix("//") if address.startswith("unix:") else None


@contextmanager
def beside(path: str, name: str) -> Iterator[str]:
    """A path to `name` in the folder of `path` that is short enough for a socket, however deep the folder."""
    folder = os.open(os.path.dirname(path) or ".", os.O_PATH)  # noqa: PTH120
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)
