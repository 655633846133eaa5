"""`connect`, and the planner that it returns."""

import logging
from numbers import Integral, Real
from typing import Any, Literal

import grpc

from slotwise.client import forks
from slotwise.client.call import endpoint_at
from slotwise.client.callers import Callers
from slotwise.client.timer import microseconds
from slotwise.planner.config import Config
from slotwise.planner.core import Pipeline
from slotwise.planner.errors import ConfigError, MisuseError, SlotwiseError, StepError, UnavailableError, brief
from slotwise.planner.plan import Plan
from slotwise.planner.requests.delta import Delta
from slotwise.planner.shape import Shape
from slotwise.planner.step import Step

logger = logging.getLogger(__name__)

EMBEDDED = "embedded"
_MAX_TIMEOUT_S = 86400


def connect(
    target: str,
    config: Config,
    *,
    transport: Literal["auto", "grpc", "shm"] = "auto",
    fallback: bool = True,
    timeout_s: float = 5.0,
    credentials: grpc.ChannelCredentials | None = None,
) -> "Planner":
    """Attach to the sidecar at `unix:///path` or `host:port`, or plan in this process with `embedded`.

    With `fallback`, a plan that is late, or whose sidecar is absent, is made in this process instead. Without, the
    call waits for up to `timeout_s`, and then raises UnavailableError and can be made again.
    """
    if not isinstance(config, Config):
        raise ConfigError(f"must be a Config, not {brief(config)}; Config.from_dict reads the JSON form", "config")
    if transport not in ("auto", "grpc", "shm"):
        raise ConfigError(f"{brief(transport)} is not supported; use auto, grpc or shm", "transport")
    if transport == "shm" and not str(target).startswith("unix:"):
        raise ConfigError(f"shm needs a unix:///path target, not {brief(target)}", "transport")
    if not isinstance(timeout_s, (int, float)) or not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise ConfigError(f"must be above 0 and at most {_MAX_TIMEOUT_S}, not {brief(timeout_s)}", "timeout_s")
    return Planner(target, config, fallback, timeout_s, transport, credentials)


class Planner:
    """One worker's planner, made by `connect`. Use it from one thread at a time."""

    def __init__(
        self,
        target: str,
        config: Config,
        fallback: bool,
        timeout_s: float,
        transport: str = "auto",
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        from slotwise.client.sidecar import Sidecar  # It loads Numba, which importing the client must not.

        endpoint = None if target == EMBEDDED else endpoint_at(target, credentials)
        self.config = config
        # Its state is the mirror. It takes in the sidecar's plans too, so it can take over at any step.
        self._local = Pipeline(config)
        self._sidecar = Sidecar(endpoint, self._local, transport, timeout_s, fallback) if endpoint else None
        self._callers = Callers()
        self._pending: PendingPlan | None = None
        # A step whose call was interrupted, and what it said. Its caller believes that nothing has changed.
        self._interrupted: tuple[PendingPlan, Any] | None = None
        self._closed = self._is_inherited = False
        forks.owned.add(self)
        self.warnings = self._local.warnings
        for warning in self.warnings:
            logger.warning("%s", warning)

    @property
    def attached(self) -> bool:
        """Whether plans come from a sidecar."""
        return self.transport != EMBEDDED

    @property
    def transport(self) -> str:
        """Where plans come from now: shm, grpc or embedded."""
        return (self._sidecar and self._sidecar.transport) or EMBEDDED

    def plan(self, step: Step) -> Plan:
        """Plan the next step. If this raises, even for an interrupt, the same step can be sent again."""
        pending = PendingPlan(self, step)
        try:
            self._callers.enter(self._recover)
            self._start(pending)
            plan = self._finish(pending)
            self._callers.leave()
            return plan
        except BaseException as error:
            self._callers.leave(self._note(error, pending))
            raise

    def submit(self, step: Step) -> "PendingPlan":
        """Start on the next step, and return at once. The last plan stays usable until `result` is called."""
        pending = PendingPlan(self, step)
        try:
            self._callers.enter(self._recover)
            self._start(pending)
            pending._is_submitted = True
            self._callers.leave()
            return pending
        except BaseException as error:
            pending._is_submitted = False
            self._callers.leave(self._note(error, pending))
            raise

    def dispatch(self, step: Step) -> Shape:
        """This rank's proposal for the next step, to share with other data-parallel ranks. Changes nothing."""
        try:
            self._callers.enter(self._recover)
            if self._settle(step):
                raise MisuseError("this step was taken in before it was interrupted; call plan with it again")
            shape = self._local.propose(self._local.resolve(step, is_trial=True))
            self._callers.leave()
            return shape
        except BaseException as error:
            self._callers.leave(not isinstance(error, SlotwiseError))
            raise

    def report_time(self, number: int, seconds: float | None, host_seconds: float | None = None) -> None:
        """Say how long the step of plan `number` took on the device. It may come up to 1,000 steps late."""
        if not (type(number) is int or isinstance(number, Integral)) or not 0 <= number < 2**62:
            raise StepError(f"must be a plan's number, not {brief(number)}", "number")
        timed = int(number), _microseconds(seconds, "seconds"), _microseconds(host_seconds, "host_seconds")
        if self._sidecar:
            self._sidecar.feedback.times.append(timed)

    def report_warm_up(self, seconds: float, memory_bytes: int | None = None) -> None:
        """Say what capturing or compiling all shapes took. It is sent with the times of the steps."""
        if (took := _microseconds(seconds, "seconds")) is None or took < 0:
            raise StepError(f"must be from 0 to a million, not {brief(seconds)}", "seconds")
        if memory_bytes is not None and not (isinstance(memory_bytes, Integral) and 0 <= memory_bytes < 2**62):
            raise StepError(f"must be a number of bytes, not {brief(memory_bytes)}", "memory_bytes")
        if self._sidecar:
            self._sidecar.feedback.warm_up = took, None if memory_bytes is None else int(memory_bytes)

    def fixed_row(self, req_id: str) -> int:
        """The row that a request holds from its first plan until it finishes."""
        return self._local.fixed_rows.row(req_id)

    def close(self) -> None:
        self._closed = True
        if self._sidecar and not self._is_inherited:
            self._sidecar.close()

    def __enter__(self) -> "Planner":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _count_step(self, is_prepared: bool) -> None:
        """For a stock runner: whether it ran the plan's arrays, or made its own."""
        if self._sidecar:
            self._sidecar.feedback.count_step(is_prepared)

    def _disown(self) -> None:
        self._is_inherited = True

    def _restore(self, snapshot: bytes | bytearray) -> None:
        """Start in mid-run, before the first step."""
        self._local.restore(snapshot)

    def _start(self, pending: "PendingPlan") -> None:
        if earlier := self._settle(pending._step):
            pending._outcome, pending._delta = earlier._outcome, earlier._delta
            self._interrupted = None
            return
        if self._sidecar is not None:
            self._sidecar.expect_step()
        pending._delta = self._local.resolve(pending._step)
        self._pending = pending
        try:
            self._send(pending, pending._delta)
        except SlotwiseError:
            self._pending = None
            raise

    def _settle(self, step: Step) -> "PendingPlan | None":
        """End what earlier calls have left open. Returns an interrupted step that was taken in, if this is it again."""
        self._require_usable()
        if (pending := self._pending) is not None and pending._is_submitted:
            self._finish(pending)
        self._pending = None
        if not isinstance(step, Step):
            raise StepError(f"must be a Step, not {brief(step)}; Step.from_dict reads the JSON form", "step")
        if self._interrupted is None:
            return None
        earlier, contents = self._interrupted
        if not isinstance(earlier._outcome, Plan):
            self._interrupted = None
            return None
        if step._contents() != contents:
            remedy = "ask for its result" if earlier._is_submitted else "send that same step"
            raise MisuseError(f"step {earlier._outcome.number} was interrupted after it was taken in; {remedy} again")
        return earlier

    def _send(self, pending: "PendingPlan", delta: Delta) -> None:
        if self._sidecar is not None and not pending._is_sent:
            self._sidecar.send(delta)
            pending._is_sent = True

    def _finish(self, pending: "PendingPlan") -> Plan:
        if pending._outcome is None and (delta := pending._delta) is not None:
            try:
                self._require_usable()
                self._send(pending, delta)
                plan = self._sidecar.receive(delta) if self._sidecar else None
                pending._outcome = self._local.plan(delta) if plan is None else plan
            except SlotwiseError as error:
                pending._outcome = error
        if self._pending is pending:
            self._pending = None
        return pending._plan()

    def _require_usable(self) -> None:
        if self._is_inherited:
            raise MisuseError("this planner belongs to the process that forked this one; connect after the fork")
        if self._closed:
            raise UnavailableError("this planner is closed")

    def _note(self, error: BaseException, pending: "PendingPlan") -> bool:
        """Whether the error is an interrupt: one that can have come from anywhere, as a signal handler's does."""
        if isinstance(error, SlotwiseError):
            return False
        if pending._delta is not None:
            self._interrupted = pending, pending._step._contents()
        return True

    def _recover(self) -> None:
        self._require_usable()
        if self._sidecar is not None:
            self._sidecar.start_afresh()
        if (pending := self._pending) is not None and pending._delta is not None and pending._outcome is None:
            pending._is_sent, pending._outcome = False, self._local.recover(pending._delta)


def _microseconds(seconds: Any, field: str) -> int | None:
    if seconds is not None and type(seconds) is not float and not isinstance(seconds, Real):
        raise StepError(f"must be a number or None, not {brief(seconds)}", field)
    return microseconds(None if seconds is None else float(seconds))


class PendingPlan:
    """A step that has been submitted. The planner's next step waits for this one, and raises if this one does."""

    _delta: Delta | None = None
    _outcome: Plan | SlotwiseError | None = None
    _is_sent = _is_submitted = False

    def __init__(self, planner: Planner, step: Step) -> None:
        self._planner, self._step = planner, step

    def result(self) -> Plan:
        """Wait for the plan. Asking again, also after an interrupt, gives the same plan or the same error."""
        planner = self._planner
        interrupted = planner._interrupted
        if self._outcome is not None and not (interrupted and interrupted[0] is self):
            return self._plan()
        try:
            planner._callers.enter(planner._recover)
            plan = planner._finish(self)
            planner._interrupted = None
            planner._callers.leave()
            return plan
        except BaseException as error:
            planner._callers.leave(planner._note(error, self))
            raise

    def _plan(self) -> Plan:
        if isinstance(self._outcome, Plan):
            return self._outcome
        raise self._outcome or UnavailableError("this step was never started")
