"""One `Attach` stream over gRPC."""

import queue
import threading
import weakref
from typing import Any

from slotwise.client.call import Call, Endpoint
from slotwise.planner.config import Config
from slotwise.planner.errors import UnavailableError
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.refusals import unless_refused


class Stream:
    """An attachment. After an UnavailableError it is of no further use."""

    def __init__(
        self,
        endpoint: Endpoint,
        config: Config,
        timeout_s: float,
        wait_for_ready: bool,
        opening_s: float = 0,
        **terms: Any,
    ) -> None:
        """`terms` are further fields of `Open`, whose answer may take `opening_s` if that is longer."""
        self._call = Call(endpoint, "Attach", timeout_s, wait_for_ready)
        self._prefetcher = _Prefetcher(self._call)
        # Also runs at exit, or if the stream is dropped unclosed, which frees the worker's place in the sidecar.
        self.close = weakref.finalize(self, self._prefetcher.close)
        self._is_prefetching = False
        try:
            opened = self._call.open(config, max(timeout_s, opening_s), **terms)
        except BaseException:
            self.close()
            raise
        self.offer = opened.shared_memory if opened.HasField("shared_memory") else None

    def expect_step(self) -> None:
        """gRPC has no way to wake the sidecar ahead of a step."""

    def send_step(self, step: bytearray, ahead: bool) -> None:
        """`ahead` says that the caller has other work before it receives."""
        self._call.outbox.put(pb.AttachRequest(step=bytes(step)))
        self._is_prefetching = ahead
        if ahead:
            self._prefetcher.start_on_next()

    def send_snapshot(self, snapshot: bytearray) -> None:
        self._call.outbox.put(pb.AttachRequest(snapshot=bytes(snapshot)))
        self._is_prefetching = False

    def receive(self) -> bytearray | None:
        """The plan, or None for an answer without one. A refusal is raised as its typed error."""
        answer = self._prefetcher.answers.get() if self._is_prefetching else _plan_in(self._call.receive())
        if isinstance(answer, Exception):
            raise answer
        return answer


def _plan_in(response: pb.AttachResponse) -> bytearray | None:
    plan = response.plan or unless_refused(response).plan
    return bytearray(plan) if plan else None


class _Prefetcher:
    """Receives a response in a thread. gRPC would not start to read it until it is asked for."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.answers: queue.SimpleQueue[bytearray | Exception | None] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start_on_next(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="slotwise-prefetch", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # The process is out of threads, or on its way out.
                raise UnavailableError(f"sidecar at {self._call.target}: {error}") from None
            self._thread = thread
        self._wanted.put(True)
        if self._call.closed.is_set():  # The thread may have gone.
            self.answers.put(UnavailableError(f"sidecar at {self._call.target}: the stream has ended"))

    def close(self) -> None:
        self._call.close()
        self._wanted.put(False)

    def _run(self) -> None:
        while self._wanted.get():
            try:
                self.answers.put(_plan_in(self._call.receive()))
            except Exception as error:
                self.answers.put(error.with_traceback(None))
