"""Telling the sidecar that this engine is not observed, and why, for as long as the engine runs."""

import atexit
import os
import sys
import threading
from contextlib import closing, suppress

from slotwise.client.call import Call, Endpoint, endpoint_at
from slotwise.planner.errors import SlotwiseError
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.refusals import unless_refused

_REPEAT_S = 1.0
_TIMEOUT_S = 5.0
_MAX_TEXT_LENGTH = 1000


def unobserved(reason: str, detail: str, model: str = "") -> pb.Unobserved:
    """`reason` is one of the metric's: load, unsupported, config or step."""
    # Protobuf refuses lone surrogates, which a path that is not UTF-8 has.
    detail, model = (text[:_MAX_TEXT_LENGTH].encode(errors="backslashreplace").decode() for text in (detail, model))
    return pb.Unobserved(reason=f"UNOBSERVED_REASON_{reason.upper()}", detail=detail, model=model)


def repeat(call: Call, message: pb.Unobserved, stopping: threading.Event) -> None:
    """Returns once `stopping` is set, or the sidecar has gone or refused, as an older one does."""
    with suppress(SlotwiseError):
        while not stopping.is_set():
            call.outbox.put(pb.ObserveRequest(unobserved=message))
            unless_refused(call.receive())
            stopping.wait(_REPEAT_S)


class Notice:
    """A thread that keeps the message before whichever sidecar is at the endpoint, now or later."""

    def __init__(self, endpoint: Endpoint, message: pb.Unobserved) -> None:
        self._endpoint, self._message = endpoint, message
        self._stopping = threading.Event()
        self._call: Call | None = None
        self._pid = os.getpid()
        threading.Thread(target=self._run, name="slotwise-notice", daemon=True).start()
        atexit.register(self.stop)

    def stop(self) -> None:
        if os.getpid() == self._pid:  # A forked child has the locks, but not the threads that may hold them.
            self._stopping.set()
            if self._call:
                self._call.close()

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._call = Call(self._endpoint, "Observe", _TIMEOUT_S, wait_for_ready=False)
            with closing(self._call) as call:
                repeat(call, self._message, self._stopping)
            self._stopping.wait(_REPEAT_S)


def hold_until_input_closes(target: str, detail: str) -> None:
    """The whole work of the process that speaks for an engine whose workers could not be hooked."""
    with suppress(SlotwiseError, KeyboardInterrupt):
        Notice(endpoint_at(target), unobserved("load", detail))
        sys.stdin.buffer.read()
