"""One `Attach` stream over gRPC."""

import weakref
from typing import Any

from slotwise.client.call import Call, Endpoint
from slotwise.planner.config import Config
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.mailbox import FEEDBACK, SNAPSHOT, STEP, Waits
from slotwise.wire.refusals import unless_refused

_FIELDS = {STEP: "step", SNAPSHOT: "snapshot", FEEDBACK: "feedback"}


class Stream:
    """An attachment. After an UnavailableError, other than a LateError, it is of no further use."""

    def __init__(
        self, endpoint: Endpoint, config: Config, opening_s: float, wait_for_ready: bool, **terms: Any
    ) -> None:
        """`terms` are further fields of `Open`."""
        self._call = Call(endpoint, "Attach", opening_s, wait_for_ready)
        # Also runs at exit, or if the stream is dropped unclosed, which frees the worker's place in the sidecar.
        self.close = weakref.finalize(self, self._call.close)
        try:
            opened = self._call.open(config, opening_s, **terms)
        except BaseException:
            self.close()
            raise
        self.offer = opened.shared_memory if opened.HasField("shared_memory") else None

    def expect_step(self) -> None:
        """gRPC has no way to wake the sidecar ahead of a step."""

    def send(self, kind: int, data: bytearray, waits: Waits) -> None:
        request = pb.AttachRequest()
        setattr(request, _FIELDS[kind], bytes(data))
        request.waited_us, request.num_late = waits
        self._call.outbox.put(request)

    def receive(self, timeout_s: float) -> bytearray | None:
        """The plan, or None for an answer without one. A refusal is raised as its typed error."""
        response = self._call.receive(timeout_s)
        plan = response.plan or unless_refused(response).plan
        return bytearray(plan) if plan else None

    def interrupt(self) -> None:
        """From any thread: end a wait for an answer."""
        self._call.interrupt()
