"""`connect`, and the planner that it returns."""

import logging
from typing import Literal

import grpc

from slotwise.client.call import endpoint_at
from slotwise.planner.config import Config
from slotwise.planner.core import Pipeline
from slotwise.planner.errors import ConfigError, StepError, UnavailableError, brief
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

    A sidecar that is absent or takes longer than `timeout_s` is lost. With `fallback`, the same plans then
    come from this process until it is back. Without, the call raises UnavailableError and can be made again.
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
        self._pending: PendingPlan | None = None
        self._closed = False
        self.warnings = self._local.warnings
        for warning in self.warnings:
            logger.warning("%s", warning)

    @property
    def attached(self) -> bool:
        """Whether plans come from a sidecar."""
        return self._sidecar is not None and self._sidecar.attached

    @property
    def transport(self) -> str:
        """Where plans come from now: shm, grpc or embedded."""
        return (self._sidecar and self._sidecar.transport) or EMBEDDED

    def plan(self, step: Step) -> Plan:
        """Plan the next step. A step that raises changes nothing."""
        if self._sidecar is not None:
            self._sidecar.expect_step()
        delta = self._resolve(step)
        return self._finish(delta, self._sidecar is not None and self._sidecar.send(delta, False))

    def submit(self, step: Step) -> "PendingPlan":
        """Start on the next step, and return at once. The last plan stays usable until `result` is called."""
        delta = self._resolve(step)
        is_sent = self._sidecar is not None and self._sidecar.send(delta, True)
        self._pending = PendingPlan(self, delta, is_sent)
        return self._pending

    def dispatch(self, step: Step) -> Shape:
        """This rank's proposal for the next step, to share with other data-parallel ranks. Changes nothing."""
        return self._local.propose(self._resolve(step, is_trial=True))

    def fixed_row(self, req_id: str) -> int:
        """The row that a request holds from its first plan until it finishes."""
        return self._local.fixed_rows.row(req_id)

    def close(self) -> None:
        self._closed = True
        if self._sidecar:
            self._sidecar.close()

    def __enter__(self) -> "Planner":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _restore(self, snapshot: bytes | bytearray) -> None:
        """Start in mid-run, before the first step. A sidecar asks for the state when the step's number surprises it."""
        self._local.restore(snapshot)

    def _finish(self, delta: Delta, is_sent: bool) -> Plan:
        self._pending = None
        if self._closed:
            raise UnavailableError("this planner is closed")
        plan = self._sidecar.receive(delta) if is_sent and self._sidecar else None
        return self._local.plan(delta) if plan is None else plan

    def _resolve(self, step: Step, is_trial: bool = False) -> Delta:
        if self._pending is not None:
            self._pending.result()
        if self._closed:
            raise UnavailableError("this planner is closed")
        if not isinstance(step, Step):
            raise StepError(f"must be a Step, not {brief(step)}; Step.from_dict reads the JSON form", "step")
        return self._local.resolve(step, is_trial)


class PendingPlan:
    """A step that has been submitted. The planner's next step waits for this one, and raises if this one does."""

    def __init__(self, planner: Planner, delta: Delta, is_sent: bool) -> None:
        self._work: tuple[Planner, Delta, bool] | None = planner, delta, is_sent
        self._outcome: Plan | Exception = UnavailableError("waiting for this plan was interrupted")

    def result(self) -> Plan:
        """Wait for the plan. Asking again gives the same plan, or the same error."""
        if self._work is not None:
            (planner, delta, is_sent), self._work = self._work, None
            try:
                self._outcome = planner._finish(delta, is_sent)
            except Exception as error:
                self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome
