"""One end of a link through shared memory: a sealed memfd for the bytes, and a socket as the doorbell.

The worker writes to the memfd's first part, and the sidecar to its second. Whoever reads takes a private copy and
compares its checksum with the one in the ring, so bytes that change, or were never finished, are not acted on.
"""

import fcntl
import mmap
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.errors import WireError
from slotwise.planner.kernel import entry_point, kernel

IS_SUPPORTED = hasattr(os, "memfd_create")
# The message's kind, length and checksum.
RING = struct.Struct("<3I")
STEP, SNAPSHOT, PLAN, RESPONSE = range(1, 5)  # A response is a serialised AttachResponse.

Words = NDArray[np.uint32]
_WORD = np.dtype(np.uint32)


class Link:
    def __init__(self, doorbell: socket.socket, memfd: int, request_bytes: int, is_worker: bool) -> None:
        """`memfd` stays the caller's to close. The mapping ends with the last reference to this."""
        if not fcntl.fcntl(memfd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:  # Or reading it could raise SIGBUS.
            raise WireError("is not sealed", "shared memory")
        region = memoryview(mmap.mmap(memfd, 0))
        parts = region[:request_bytes], region[request_bytes:]
        self.doorbell = doorbell
        self._outbox, self._inbox = parts if is_worker else parts[::-1]
        self.outbox, self.inbox = np.frombuffer(self._outbox, _WORD), np.frombuffer(self._inbox, _WORD)

    def send(self, kind: int, data: Any) -> None:
        length = len(data)
        if length + _WORD.itemsize > len(self._outbox):
            raise WireError(f"has {length} bytes, more than any that this config allows", "message")
        self._outbox[:length] = data
        ring = RING.pack(kind, length, _checksum(self.outbox, length))
        self.doorbell.send(ring, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def take(self, ring: bytes) -> tuple[int, bytearray]:
        """The kind and a private copy of the message that `ring` announces."""
        if len(ring) != RING.size:
            raise WireError(f"rang with {len(ring)} bytes, not {RING.size}", "doorbell")
        kind, length, expected = RING.unpack(ring)
        if length + _WORD.itemsize > len(self._inbox):
            raise WireError(f"cannot hold the {length} bytes announced", "shared memory")
        data = bytearray(self._inbox[: length + -length % _WORD.itemsize])
        if _checksum(np.frombuffer(data, _WORD), length) != expected:
            raise WireError("does not hold the bytes announced: they are garbled, short or changing", "shared memory")
        del data[length:]
        return kind, data


def create_memfd(num_bytes: int) -> int:
    memfd = os.memfd_create("slotwise", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(memfd, num_bytes)
    fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return memfd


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


@kernel
def checksum(words: Words, length: int) -> int:
    """Of the first `length` bytes. The weights are odd, so a change to any one word shows."""
    total, whole = np.uint32(length), length // 4
    for index in range(whole):
        total = np.uint32(total + words[index] * np.uint32(2 * index + 1))
    if length % 4:
        total = np.uint32(total + (words[whole] & np.uint32((1 << 8 * (length % 4)) - 1)))
    return int(total)


@entry_point
def _checksum(words: Words, length: int) -> int:
    return checksum(words, length)
