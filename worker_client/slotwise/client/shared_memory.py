"""Steps through shared memory. The gRPC stream that it was offered on only keeps the attachment open."""

import logging
import os
import socket
import weakref

from google.protobuf.message import DecodeError

from slotwise.client import forks
from slotwise.client.call import LateError
from slotwise.client.stream import Stream
from slotwise.planner.errors import UnavailableError, WireError
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.mailbox import HEADER_BYTES, PLAN, Waits
from slotwise.wire.refusals import unless_refused
from slotwise.wire.shared_memory import Link, beside

logger = logging.getLogger(__name__)

# Longer than most plans take. The worker has nothing else to do.
_SPIN_NS = 500_000


class SharedMemory:
    """Used as a Stream is. Raises OSError if the offered socket cannot be reached."""

    def __init__(self, target: str, grpc_path: str, stream: Stream, offer: pb.SharedMemory, opening_s: float) -> None:
        self._target = target
        self._num_sent = 0
        self._doorbell = doorbell = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.close = weakref.finalize(self, _close, doorbell, stream)
        forks.owned.add(self)
        try:
            doorbell.settimeout(opening_s)
            with beside(grpc_path, offer.socket_name) as path:
                doorbell.connect(path)
            doorbell.send(offer.token, socket.MSG_NOSIGNAL)
            _, memfds, _, _ = socket.recv_fds(doorbell, 16, 1, socket.MSG_CMSG_CLOEXEC)
            if not memfds:
                raise OSError("the sidecar sent no memory")
            try:
                # The kernels that use the mailboxes check no bounds.
                if min(offer.request_bytes, os.fstat(memfds[0]).st_size - offer.request_bytes) < 2 * HEADER_BYTES:
                    raise OSError("the sidecar's offer does not fit its memory")
                self._link = Link(doorbell, memfds[0], offer.request_bytes, is_worker=True)
            finally:
                os.close(memfds[0])
        except BaseException:
            self.close()
            raise
        doorbell.settimeout(None)

    def expect_step(self) -> None:
        self._link.wake_peer()

    def send(self, kind: int, data: bytearray, waits: Waits) -> None:
        self._link.report(waits)
        self._link.send(kind, data)
        self._num_sent = len(data)

    def receive(self, timeout_s: float) -> bytearray | None:
        try:
            kind, data = self._link.receive(_SPIN_NS, timeout_s)
        except OSError as error:
            # Raising here would keep its traceback, and so the gRPC call, alive.
            cause, failure = _cause_of(error), LateError if isinstance(error, TimeoutError) else UnavailableError
        else:
            try:
                self._link.release_request(self._num_sent)
            except OSError as error:  # Some sandboxes cannot give pages back.
                logger.debug("a large message's memory is kept: %s", _cause_of(error))
            return data if kind == PLAN else _no_plan(data)
        raise failure(f"sidecar at {self._target}: {cause}")

    def interrupt(self) -> None:
        try:
            self._doorbell.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            logger.debug("the doorbell has closed already: %s", _cause_of(error))

    def _disown(self) -> None:
        self._doorbell.close()


def _cause_of(error: OSError) -> str | None:
    """An error without an errno is the worker's own, such as its watchdog's TimeoutError, and is raised again."""
    if error.errno is None:
        raise error
    return error.strerror


def _no_plan(response: bytearray) -> bytearray | None:
    try:
        cause = unless_refused(pb.AttachResponse.FromString(bytes(response))).unavailable
    except DecodeError:
        raise WireError("is garbled", "response") from None
    if cause:
        raise UnavailableError(f"sidecar: {cause}")
    return None


def _close(doorbell: socket.socket, stream: Stream) -> None:
    doorbell.close()
    stream.close()
