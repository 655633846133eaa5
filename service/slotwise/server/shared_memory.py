"""Serving one worker through shared memory."""

import hashlib
import logging
import os
import secrets
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from slotwise.planner.compiler import compiled
from slotwise.planner.errors import WireError
from slotwise.server.attachment import Attachment
from slotwise.server.claims import SMALL_MESSAGE_BYTES
from slotwise.server.memory import OutOfMemoryError
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.mailbox import FEEDBACK, NOTHING_YET, PLAN, RESPONSE, SNAPSHOT, STEP, TOO_LONG, answer_message
from slotwise.wire.shared_memory import IS_SUPPORTED, Link, beside, sealed_memfd
from slotwise.wire.sizes import max_plan_bytes, max_request_bytes

logger = logging.getLogger(__name__)

_HANDSHAKE_S = 10
# A worker whose last step came within this is waited for this long without sleeping. One with a device to run never is.
_SPIN_NS = 400_000


class Offer:
    """A socket beside the gRPC one, which lasts only until the worker has connected and has the memfd."""

    def __init__(self, grpc_path: str, attachment: Attachment) -> None:
        self._attachment = attachment
        name, request_bytes = _prefix(grpc_path) + secrets.token_hex(8), max_request_bytes(attachment.config)
        self.terms = pb.SharedMemory(socket_name=name, token=secrets.token_bytes(16), request_bytes=request_bytes)
        with ExitStack() as undo:
            self._socket = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            path = Path(undo.enter_context(beside(grpc_path, name)))
            self._socket.bind(str(path))
            undo.callback(path.unlink, missing_ok=True)
            path.chmod(Path(grpc_path).stat().st_mode)
            self._socket.listen()
            self._listening = undo.pop_all()
        self._is_interrupted = False

    def serve(self) -> pb.AttachResponse | None:
        """Until the worker leaves, or sends what cannot be read. Then the refusal is returned, too."""
        link = None
        try:
            link = self._accept()
            if link:
                answer_messages(link, self._attachment)
        except OutOfMemoryError as error:
            if link:
                link.send(RESPONSE, bytearray(pb.AttachResponse(unavailable=str(error)).SerializeToString()))
            raise
        except OSError as error:
            logger.debug("worker %d: %s", self._attachment.worker_id, error)
        except WireError as error:
            logger.warning("worker %d is cut off: %s", self._attachment.worker_id, error)
            refusal = pb.AttachResponse(refusal=self._attachment.refuse(error))
            if link:
                link.send(RESPONSE, bytearray(refusal.SerializeToString()))
            return refusal
        return None

    def interrupt(self) -> None:
        """From any thread."""
        self._is_interrupted = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listening.close()
        self._socket.close()

    def _accept(self) -> Link | None:
        with self._listening:
            # Under Python's own timeout, shutting the socket down would not end the wait.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("2l", _HANDSHAKE_S, 0))
            self._socket, _ = self._socket.accept()
        if self._is_interrupted:
            return None
        self._socket.settimeout(_HANDSHAKE_S)
        if not secrets.compare_digest(self._socket.recv(64), self.terms.token):
            raise WireError("is not the one that was offered", "token")
        self._socket.settimeout(None)
        with sealed_memfd(self.terms.request_bytes + max_plan_bytes(self._attachment.config)) as memfd:
            # Mapped first, so that a worker which has the memory also has a sidecar that reads it.
            link = Link(self._socket, memfd, self.terms.request_bytes, is_worker=False)
            socket.send_fds(self._socket, [b"memfd"], [memfd])
        return link


def make_offer(grpc_path: str | None, attachment: Attachment) -> Offer | None:
    try:
        return Offer(grpc_path, attachment) if grpc_path and IS_SUPPORTED else None
    except OSError as error:
        logger.warning("worker %d gets no shared memory: %s", attachment.worker_id, error)
        return None


def remove_stale_offers(grpc_path: str) -> None:
    """A sidecar that was killed in mid-handshake has left one."""
    for path in Path(grpc_path).parent.glob(f"{_prefix(grpc_path)}*"):
        with suppress(OSError):
            path.unlink()


def _prefix(grpc_path: str) -> str:
    """Sidecars that share a folder each have their own."""
    return f".shm-{hashlib.sha256(os.fsencode(Path(grpc_path).name)).hexdigest()[:8]}-"


def answer_messages(link: Link, attachment: Attachment) -> NoReturn:
    """Ends with an OSError when the doorbell closes, or with a WireError or an OutOfMemoryError."""
    answer, waited_ns = compiled(answer_message, releases_gil=True), _SPIN_NS
    boxes, doorbell, entry = link.boxes.address, link.doorbell.fileno(), attachment.pipeline.entry.address
    claimed = SMALL_MESSAGE_BYTES
    while True:
        spin_ns = _SPIN_NS * (waited_ns < _SPIN_NS)
        length, waited_ns, outcome, planned_ns = answer(boxes, doorbell, spin_ns, entry, claimed)
        if length == TOO_LONG:
            attachment.claims.for_message(claimed := link.announced_length)
            continue
        if length == NOTHING_YET:
            link.await_ring()  # Compiled code cannot tell a signal from the end. Python can.
            continue
        kind, data = link.message(length)
        if kind == STEP:
            response = attachment.take(data, outcome, planned_ns / 1e9)
        elif kind in (SNAPSHOT, FEEDBACK):
            response = attachment.restore(data) if kind == SNAPSHOT else attachment.take_feedback(data)
        else:
            raise WireError("must be a step, a snapshot or feedback", "message")
        if response is not None and response.plan:  # It needed more room than the first try had.
            link.send(PLAN, bytearray(response.plan))
        elif response is not None:
            link.send(RESPONSE, bytearray(response.SerializeToString()))
        link.require_room(outcome)
        attachment.count_waits(link.reported())
        attachment.after_reply()
        link.release_copy(length)
        attachment.end_message()
        claimed = SMALL_MESSAGE_BYTES
