"""Steps through shared memory. The gRPC stream that it was offered on only keeps the attachment open."""

import os
import select
import socket
import time
import weakref
from contextlib import suppress

from google.protobuf.message import DecodeError

from slotwise.client.stream import Stream
from slotwise.planner.errors import UnavailableError, WireError
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.refusals import unless_refused
from slotwise.wire.shared_memory import PLAN, RING, SNAPSHOT, STEP, Link, beside

# Waking from sleep takes longer than most plans do, and the worker has nothing else to do.
_SPIN_S = 500e-6


class SharedMemory:
    """Used as a Stream is. Raises OSError if the offered socket cannot be reached."""

    def __init__(self, target: str, grpc_path: str, stream: Stream, offer: pb.SharedMemory, timeout_s: float) -> None:
        self._target = target
        self._timeout_s = timeout_s
        self._doorbell = doorbell = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.close = weakref.finalize(self, _close, doorbell, stream)
        try:
            doorbell.settimeout(timeout_s)
            with beside(grpc_path, offer.socket_name) as path:
                doorbell.connect(path)
            doorbell.send(offer.token, socket.MSG_NOSIGNAL)
            _, memfds, _, _ = socket.recv_fds(doorbell, 16, 1, socket.MSG_CMSG_CLOEXEC)
            if not memfds:
                raise ConnectionError("the sidecar sent no memory")
            try:
                self._link = Link(doorbell, memfds[0], offer.request_bytes, is_worker=True)
            finally:
                os.close(memfds[0])
        except BaseException:
            self.close()
            raise
        doorbell.settimeout(None)
        self._poll = select.poll()
        self._poll.register(doorbell, select.POLLIN)

    def send_step(self, step: bytes, ahead: bool) -> None:
        self._send(STEP, step)

    def send_snapshot(self, snapshot: bytes) -> None:
        self._send(SNAPSHOT, snapshot)

    def receive(self) -> bytearray | None:
        poll, spin_until = self._poll.poll, time.perf_counter() + _SPIN_S
        while not poll(0):
            if time.perf_counter() > spin_until and not poll(self._timeout_s * 1000):
                raise self._lost(f"no answer in {self._timeout_s:g} s")
            os.sched_yield()  # The sidecar may be waiting for this very core.
        try:
            ring = self._doorbell.recv(RING.size, socket.MSG_DONTWAIT)
        except OSError:
            ring = b""
        if not ring:
            raise self._lost("the doorbell has closed")
        kind, data = self._link.take(ring)
        if kind == PLAN:
            return data
        try:
            unless_refused(pb.AttachResponse.FromString(bytes(data)))
        except DecodeError:
            raise WireError("is garbled", "response") from None
        return None

    def _send(self, kind: int, data: bytes) -> None:
        with suppress(OSError):  # The doorbell has closed, which `receive` will say.
            self._link.send(kind, data)

    def _lost(self, cause: object) -> UnavailableError:
        return UnavailableError(f"sidecar at {self._target}: {cause}")


def _close(doorbell: socket.socket, stream: Stream) -> None:
    doorbell.close()
    stream.close()
