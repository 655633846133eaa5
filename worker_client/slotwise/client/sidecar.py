"""Planning through a sidecar: going on when it is late, and attaching again after a loss."""

import logging
import math
import threading
import time
from contextlib import suppress

from slotwise.client.attach import open_stream
from slotwise.client.backlog import Backlog, Message
from slotwise.client.call import CLOSING_S, Endpoint, LateError
from slotwise.client.feedback import PendingFeedback
from slotwise.client.patience import Patience
from slotwise.client.stream import Stream
from slotwise.planner.core import Pipeline
from slotwise.planner.errors import InputError, OutOfTurnError, SlotwiseError, StepError, UnavailableError
from slotwise.planner.plan import Plan
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.snapshot import take_snapshot
from slotwise.wire.mailbox import FEEDBACK, SNAPSHOT, STEP, Waits
from slotwise.wire.shared_memory import load_link_kernels

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 1.0
# A sidecar that attaches but never plans costs the worker a snapshot each time, so it is tried less and less often.
_MAX_RETRY_INTERVAL_S = 60.0
# In the background no step waits, and reading a config takes a sidecar far longer than a plan does.
_OPENING_S = 5.0
_CONNECTING_S = 1.0
_LOG_INTERVAL_S = 60.0
_ALONE = "planning in this process until the sidecar is back: %s"


class Sidecar:
    """The worker is the source of truth: whatever a sidecar lacks, it gets from the mirror."""

    def __init__(self, endpoint: Endpoint, mirror: Pipeline, transport: str, timeout_s: float, fallback: bool) -> None:
        self._endpoint = endpoint
        self._mirror = mirror
        self._transport = transport
        self._timeout_s = timeout_s
        self._fallback = fallback
        self.feedback = PendingFeedback()
        self._patience = Patience(timeout_s, fallback)
        self._backlog: Backlog | None = None  # It has the stream.
        self._in_step: Backlog | None = None  # The same, once the sidecar has been sent the state.
        self._in_flight: Backlog | None = None  # The same, while the worker itself expects an answer.
        self._wait_s = 0.0  # What is left of this step's.
        self._is_late = self._closed = False
        self._num_late, self._late_logged_at = 0, -math.inf
        self._alone_since: int | None = None  # The first step that no sidecar has counted.
        self._retry_interval_s, self._retry_at = _RETRY_INTERVAL_S / 2, 0.0
        self._attaching: threading.Thread | None = None
        self._last_refusal: str | None = None  # None while nothing has been logged.
        load_link_kernels()  # Now, since the sidecar may come when steps are running.
        if not fallback:
            self._attach()
            return
        self._alone_since = 0
        self._attach_in_background()
        if self._attaching and self._attaching.is_alive():
            self._attaching.join(_CONNECTING_S)
        if self._backlog is None and self._last_refusal is None:
            self._last_refusal = ""
            logger.warning(_ALONE, f"sidecar at {endpoint.target}: no answer yet")

    @property
    def transport(self) -> str | None:
        backlog = self._backlog
        return None if backlog is None or self._is_late else "grpc" if isinstance(backlog.stream, Stream) else "shm"

    def expect_step(self) -> None:
        if (backlog := self._backlog) is not None and not backlog.messages:
            backlog.stream.expect_step()

    def send(self, delta: Delta) -> None:
        if self._backlog is None and not self._fallback:
            self._attach()
        if (backlog := self._backlog) is None:
            return self._attach_in_background()
        try:
            self._wait_s = 0 if self._patience.is_spent() else self._patience.longest_s
            if backlog.messages or backlog is not self._in_step:
                self._catch_up(backlog, delta.number)
            if backlog.messages or not self._wait_s:
                self._go_on_alone(backlog, delta, delta._data)
            else:
                self._in_flight = backlog
                backlog.stream.send(STEP, delta._data, self._waits())
        except (UnavailableError, InputError) as error:
            self._lose(error)

    def receive(self, delta: Delta, may_resync: bool = True) -> Plan | None:
        """The sidecar's plan, which the mirror takes in. None tells the caller to plan alone."""
        backlog, self._in_flight = self._in_flight, None
        if backlog is None:
            return None
        try:
            if (data := self._await_plan(backlog, delta)) is None:
                return None
            plan = self._mirror.follow(delta, data)
        except StepError as error:
            refusal = error.with_traceback(None)
        except (UnavailableError, InputError) as error:
            if isinstance(error, OutOfTurnError) and may_resync:
                self._add_snapshot(backlog, delta.number)
                self.send(delta)
                return self.receive(delta, may_resync=False)
            self._lose(error)
            return None
        else:
            self._is_late, self._retry_interval_s = False, _RETRY_INTERVAL_S / 2
            self._send_feedback(backlog, is_last=not plan.batches)
            return plan
        self._mirror.check(delta)  # Its error says more, since a refusal on the wire lists no cache faults.
        if not self._fallback:
            raise refusal
        # The planner here has the last word. A sidecar that it overrules would need the whole state each time.
        self._lose(UnavailableError(f"sidecar at {self._endpoint.target} refuses a sound step: {refusal}"))
        return None

    def start_afresh(self) -> None:
        """After an interrupt nobody knows what was sent or read, so the stream is given up."""
        self._drop()
        self._retry_at = 0.0

    def close(self) -> None:
        self._closed, backlog = True, self._backlog
        if backlog is not None:
            if backlog is self._in_step and self._in_flight is None:
                self._send_feedback(backlog, is_last=True)
            backlog.shorten(len(backlog.messages), time.monotonic() + CLOSING_S)
            self._drop(CLOSING_S)

    def _catch_up(self, backlog: Backlog, number: int) -> None:
        started = time.monotonic()
        if backlog is not self._in_step:
            self._patience.waited_s = self._num_late = 0
            if number:
                self._add_snapshot(backlog, number if self._alone_since is None else self._alone_since)
            self._in_step = backlog
        # Two answers for each step that is added, so that a prompt sidecar catches up with even the quickest worker.
        backlog.shorten(2, started + self._wait_s)
        waited_s = self._patience.charge(started)
        if backlog.failure:
            raise backlog.failure
        if self._fallback:
            self._wait_s = max(self._wait_s - waited_s, 0)

    def _send_feedback(self, backlog: Backlog, is_last: bool) -> None:
        """Right after a plan, so that the sidecar reads it while the device runs."""
        if data := self.feedback.take(is_last):
            with suppress(UnavailableError):  # The next step finds that out too.
                backlog.add(Message(FEEDBACK, data, self._waits(), self._mirror.state.num_steps))

    def _add_snapshot(self, backlog: Backlog, first_uncounted: int) -> None:
        backlog.add(Message(SNAPSHOT, take_snapshot(self._mirror.state), self._waits(), first_uncounted))

    def _await_plan(self, backlog: Backlog, delta: Delta) -> bytearray | None:
        started = time.monotonic()
        try:
            data = backlog.stream.receive(self._wait_s)
        except LateError:
            if self._wait_s >= self._timeout_s:
                raise
            self._go_on_alone(backlog, delta, None)
            return None
        finally:
            self._patience.charge(started)
        if data is None:
            raise OutOfTurnError("is out of turn even after a resync", "step")
        return data

    def _go_on_alone(self, backlog: Backlog, delta: Delta, unsent: bytearray | None) -> None:
        """The sidecar still gets the step, so that it is counted, and no resync is needed."""
        if not self._fallback:
            raise UnavailableError(f"sidecar at {self._endpoint.target}: no answer in {self._timeout_s:g} s")
        self._is_late, self._num_late = True, self._num_late + 1
        backlog.add(Message(STEP, unsent, self._waits(), delta.number))
        if time.monotonic() - self._late_logged_at > _LOG_INTERVAL_S:
            self._late_logged_at = time.monotonic()
            logger.warning(
                "the sidecar at %s is slow, so this process makes the plans that are late", self._endpoint.target
            )

    def _waits(self) -> Waits:
        return int(self._patience.waited_s * 1e6) % 2**32, self._num_late % 2**32

    def _lose(self, error: SlotwiseError) -> None:
        self._drop()
        if not self._fallback:
            raise error
        self._last_refusal = ""
        logger.warning(_ALONE, error)
        self._retry_interval_s = min(2 * self._retry_interval_s, _MAX_RETRY_INTERVAL_S)
        self._retry_at = time.monotonic() + self._retry_interval_s

    def _drop(self, wait_s: float = 0) -> None:
        backlog, self._in_flight, self._is_late = self._backlog, None, False
        if backlog is None:
            return
        if backlog is self._in_step and self._fallback:
            unanswered = backlog.messages.copy()
            self._alone_since = unanswered[0].first_uncounted if unanswered else self._mirror.state.num_steps
        self._backlog = self._in_step = None
        backlog.close(wait_s if self._fallback else CLOSING_S)

    def _attach(self) -> None:
        opening_s = max(self._timeout_s, _OPENING_S * self._fallback)
        terms = self._mirror.config, self._transport, opening_s, not self._fallback, self._alone_since
        self._backlog = Backlog(open_stream(self._endpoint, *terms), self._timeout_s, owner=self)

    def _attach_in_background(self) -> None:
        if time.monotonic() >= self._retry_at and not (self._attaching and self._attaching.is_alive()):
            self._retry_at = time.monotonic() + _RETRY_INTERVAL_S
            self._attaching = threading.Thread(target=self._try_attach, name="slotwise-attach", daemon=True)
            with suppress(RuntimeError):  # The process is out of threads, or on its way out.
                self._attaching.start()

    def _try_attach(self) -> None:
        if self._backlog is not None:  # The last attempt succeeded just as this one was started.
            return
        try:
            self._attach()
        except (UnavailableError, InputError) as error:
            if self._last_refusal is None:
                logger.warning(_ALONE, error)
            elif isinstance(error, InputError) and str(error) != self._last_refusal:
                logger.warning("the sidecar at %s refuses this worker: %s", self._endpoint.target, error)
            if self._last_refusal is None or isinstance(error, InputError):
                self._last_refusal = str(error)
        else:
            if self._closed:
                self._drop()
            elif self._last_refusal is not None:
                logger.warning("attached to the sidecar at %s", self._endpoint.target)
