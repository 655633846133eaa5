"""Planning through a sidecar: resync, and attaching again after a loss."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial

from slotwise.client.call import Endpoint
from slotwise.client.shared_memory import SharedMemory
from slotwise.client.stream import Stream
from slotwise.planner.core import Pipeline
from slotwise.planner.errors import InputError, StepError, UnavailableError, WireError
from slotwise.planner.plan import Plan
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.snapshot import take_snapshot
from slotwise.wire.shared_memory import IS_SUPPORTED, load_link_kernels, socket_path

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 1.0
# A sidecar that attaches but never plans costs the worker a deadline each time, so it is tried less and less often.
_MAX_RETRY_INTERVAL_S = 60.0
# In the background no step waits, and reading a config takes a sidecar far longer than a plan does.
_OPENING_S = 5.0


class Sidecar:
    """The worker is the source of truth: whatever a sidecar lacks, it gets from the mirror."""

    def __init__(self, endpoint: Endpoint, mirror: Pipeline, transport: str, timeout_s: float, fallback: bool) -> None:
        self._endpoint = endpoint
        self._mirror = mirror
        self._transport = transport
        self._timeout_s = timeout_s
        self._fallback = fallback
        self._stream: Stream | SharedMemory | None = None
        self._in_flight: tuple[Stream | SharedMemory, bytearray] | None = None
        self._closed = False
        self._alone_since: int | None = None  # The first step that no sidecar has counted.
        self._retry_interval_s, self._retry_at = _RETRY_INTERVAL_S, 0.0
        self._attaching: threading.Thread | None = None
        self._last_refusal = ""
        load_link_kernels()  # Now, since the sidecar may come when steps are running.
        try:
            self._stream = self._attach(in_background=False)
        except (UnavailableError, InputError) as error:  # This process took the config, so it can do without.
            self._last_refusal = str(error)
            self._lose(error)

    @property
    def attached(self) -> bool:
        return self._stream is not None

    @property
    def transport(self) -> str | None:
        stream = self._stream
        return None if stream is None else "grpc" if isinstance(stream, Stream) else "shm"

    def expect_step(self) -> None:
        if (stream := self._stream) is not None:
            stream.expect_step()

    def send(self, delta: Delta, ahead: bool) -> bool:
        """Whether a plan is on its way. If not, the caller falls back."""
        if self._in_flight is not None:
            self._drop()  # An interrupt came before the last answer, which would be taken for this step's.
        if self._stream is None and not self._fallback:
            self._stream = self._attach(in_background=False)
        stream = self._stream
        if stream is None:
            self._attach_in_background()
            return False
        step = delta._data
        self._in_flight = stream, step
        try:
            stream.send_step(step, ahead)
        except (UnavailableError, WireError) as error:
            self._lose(error)
            return False
        return True

    def receive(self, delta: Delta) -> Plan | None:
        """The sidecar's plan, which the mirror takes in. None tells the caller to fall back."""
        if self._in_flight is None:
            return None
        stream, step = self._in_flight
        try:
            data = stream.receive()
            plan = self._mirror.follow(delta, self._resync(stream, step) if data is None else data)
        except StepError as error:
            self._in_flight = None
            refusal = error.with_traceback(None)
        except (UnavailableError, InputError) as error:
            self._lose(error)
            return None
        else:
            self._in_flight = self._alone_since = None
            return plan
        if not self._fallback:
            self._mirror.check(delta)  # Its error says more, since a refusal on the wire lists no cache faults.
            raise refusal
        # The planner here has the last word. A sidecar that it overrules would need the whole state each time.
        plan = self._mirror.plan(delta)
        self._lose(UnavailableError(f"sidecar at {self._endpoint.target} refuses a sound step: {refusal}"), 1)
        return plan

    def close(self) -> None:
        self._closed = True
        self._drop()

    def _resync(self, stream: Stream | SharedMemory, step: bytearray) -> bytearray:
        state = self._mirror.state
        stream.send_snapshot(take_snapshot(state))
        stream.receive()
        if self._alone_since is not None:
            self._alone_since = state.num_steps
        stream.send_step(step, False)
        if (data := stream.receive()) is None:
            raise WireError("is out of turn even after a resync", "step")
        return data

    def _attach(self, in_background: bool) -> Stream | SharedMemory:
        target, path = self._endpoint.target, socket_path(self._endpoint.target)
        opening_s = max(self._timeout_s, _OPENING_S * in_background)
        terms = self._endpoint, self._mirror.config, self._timeout_s, not in_background, opening_s
        open_stream = partial(Stream, *terms, alone_since=self._alone_since)
        stream = open_stream(wants_shared_memory=bool(path) and IS_SUPPORTED and self._transport != "grpc")
        cause: object = "it offers none"
        if path and stream.offer:
            try:
                return SharedMemory(target, path, stream, stream.offer, self._timeout_s, opening_s)
            except (TimeoutError, ConnectionError) as error:  # The sidecar was lost, which is no reason for gRPC.
                raise UnavailableError(f"sidecar at {target}: {error}") from None
            except (OSError, ValueError) as error:
                cause = f"{error}; mount the socket's whole folder"
        if self._transport == "shm":
            stream.close()
            raise UnavailableError(f"sidecar at {target}: no shared memory: {cause}")
        if stream.offer:
            logger.warning("using gRPC, since there is no shared memory: %s", cause)
            with suppress(UnavailableError):
                return open_stream()
            time.sleep(_RETRY_INTERVAL_S)  # A full sidecar may not yet have freed the first stream's place.
            return open_stream()
        return stream

    def _lose(self, error: Exception, num_planned_alone: int = 0) -> None:
        self._drop()
        if not self._fallback:
            raise error
        logger.warning("planning in this process until the sidecar is back: %s", error)
        if self._alone_since is None:
            self._alone_since = self._mirror.state.num_steps - num_planned_alone
            self._retry_interval_s = _RETRY_INTERVAL_S
        else:
            self._retry_interval_s = min(2 * self._retry_interval_s, _MAX_RETRY_INTERVAL_S)
        self._retry_at = time.monotonic() + self._retry_interval_s

    def _drop(self) -> None:
        stream, self._stream, self._in_flight = self._stream, None, None
        if stream is not None:
            stream.close()

    def _attach_in_background(self) -> None:
        if time.monotonic() >= self._retry_at and not (self._attaching and self._attaching.is_alive()):
            self._retry_at = time.monotonic() + _RETRY_INTERVAL_S
            self._attaching = threading.Thread(target=self._try_attach, name="slotwise-attach", daemon=True)
            with suppress(RuntimeError):  # The process is out of threads, or on its way out.
                self._attaching.start()

    def _try_attach(self) -> None:
        if self._stream is not None:  # The last attempt succeeded just as this one was started.
            return
        try:
            self._stream = self._attach(in_background=True)
        except UnavailableError as error:
            logger.debug("still no sidecar: %s", error)
        except InputError as error:
            if str(error) != self._last_refusal:
                logger.warning("the sidecar at %s refuses this worker: %s", self._endpoint.target, error)
            self._last_refusal = str(error)
        else:
            if self._closed:
                self._drop()
            else:
                logger.warning("attached to the sidecar at %s", self._endpoint.target)
