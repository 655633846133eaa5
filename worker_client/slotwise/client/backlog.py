"""The messages that a late sidecar still lacks. A thread delivers them, so that the worker need not wait."""

import queue
import threading
import time
import weakref
from collections import deque
from contextlib import closing, suppress
from typing import NamedTuple

from slotwise.client.call import CLOSING_S
from slotwise.client.shared_memory import SharedMemory
from slotwise.client.stream import Stream
from slotwise.planner.errors import SlotwiseError, StepError, UnavailableError, WireError
from slotwise.wire.mailbox import SNAPSHOT, STEP, Waits

_MAX_STEP_BYTES = 2**25
_MAX_MESSAGES = 2**16


class Message(NamedTuple):
    kind: int
    data: bytearray | None  # None if it has been sent, and only its answer is missing.
    waits: Waits
    first_uncounted: int  # The step from which the sidecar has counted nothing, should it never answer this.


class Backlog:
    """The stream is the thread's while there are `messages`, and the worker's otherwise. The thread closes it."""

    def __init__(self, stream: Stream | SharedMemory, timeout_s: float, owner: object) -> None:
        self.stream, self._timeout_s = stream, timeout_s
        self.messages: deque[Message] = deque()
        self.failure: SlotwiseError | None = None
        self._num_bytes = 0  # Of the steps that were added since it was last empty.
        self._work: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._progress: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="slotwise-backlog", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:  # The process is out of threads, or on its way out.
            stream.close()
            raise UnavailableError(f"no thread for the sidecar: {error}") from None
        # The thread would keep an unclosed planner's stream open.
        self._orphaned = weakref.finalize(owner, self.close, CLOSING_S)

    def add(self, message: Message) -> None:
        self._num_bytes *= bool(self.messages)
        self._num_bytes += len(message.data or b"") * (message.kind != SNAPSHOT)
        if self._num_bytes > _MAX_STEP_BYTES or len(self.messages) >= _MAX_MESSAGES:
            raise UnavailableError("the sidecar is too far behind to catch up")
        self.messages.append(message)
        self._work.put(True)

    def shorten(self, num_messages: int, deadline: float) -> None:
        """Wait for that many answers, or all that are due, but not past the deadline."""
        goal = max(len(self.messages) - num_messages, 0)
        with suppress(queue.Empty):
            while len(self.messages) > goal and self.failure is None:
                self._progress.get(timeout=max(deadline - time.monotonic(), 0))

    def close(self, wait_s: float = 0) -> None:
        self._work.put(False)
        self.stream.interrupt()
        self._orphaned.detach()
        if wait_s and self._thread is not threading.current_thread():
            self._thread.join(wait_s)

    def _run(self) -> None:
        with closing(self.stream):
            while self._work.get() and self.failure is None:
                try:
                    self._deliver(self.messages[0])
                    self.messages.popleft()
                except SlotwiseError as error:
                    self.failure = error.with_traceback(None)
                if self._progress.empty():
                    self._progress.put(None)

    def _deliver(self, message: Message) -> None:
        if message.data is not None:
            self.stream.send(message.kind, message.data, message.waits)
        with suppress(StepError):  # The worker has refused that step too. If not, the next one is out of turn.
            if self.stream.receive(self._timeout_s) is None and message.kind == STEP:
                raise WireError("is out of turn", "step")
