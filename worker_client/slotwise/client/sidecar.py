"""Planning through a sidecar: resync, and attaching again after a loss."""

import logging
import threading
import time

from slotwise.client.stream import Stream
from slotwise.planner.block_table import BlockTables
from slotwise.planner.config import Config
from slotwise.planner.delta import Delta
from slotwise.planner.errors import InputError, StepError, UnavailableError, WireError
from slotwise.planner.plan import Plan
from slotwise.planner.state import RequestState
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.packed import pack_snapshot, pack_step, unpack_plan

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 1.0


class Sidecar:
    """The worker is the source of truth: whatever a sidecar lacks, it gets from the mirror."""

    def __init__(self, target: str, config: Config, timeout_s: float, fallback: bool) -> None:
        self._target = target
        self._config = config
        self._timeout_s = timeout_s
        self._fallback = fallback
        self._stream: Stream | None = None
        self._closed = False
        self._retry_at = 0.0
        self._attaching: threading.Thread | None = None
        try:
            self._stream = self._attach(wait_for_ready=True)
        except UnavailableError as error:
            self._lose(error)

    @property
    def attached(self) -> bool:
        return self._stream is not None

    def plan(self, delta: Delta, mirror: RequestState) -> Plan | None:
        """The sidecar's plan, which the mirror takes in. None tells the caller to fall back."""
        if self._stream is None and not self._fallback:
            self._stream = self._attach(wait_for_ready=True)
        stream = self._stream
        if stream is None:
            self._attach_in_background()
            return None
        try:
            plan = self._ask(stream, delta, mirror)
        except StepError:
            raise
        except (UnavailableError, WireError) as error:
            self._lose(error)
            return None
        except BaseException:
            self._drop()  # After an interrupt, the next response could be this step's.
            raise
        mirror.update(delta, plan.step_indices.copy())  # Kernels are compiled for writable arrays only.
        return plan

    def close(self) -> None:
        self._closed = True
        self._drop()

    def _ask(self, stream: Stream, delta: Delta, mirror: RequestState) -> Plan:
        number = mirror.num_steps
        request = pb.AttachRequest(step=pack_step(number, delta))
        response = stream.exchange(request)
        if response.HasField("resync"):
            stream.exchange(pb.AttachRequest(snapshot=pack_snapshot(mirror.snapshot())))
            response = stream.exchange(request)
        return unpack_plan(response.plan, self._config, number, delta, BlockTables(mirror, number + 1))

    def _attach(self, wait_for_ready: bool) -> Stream:
        return Stream(self._target, self._config, self._timeout_s, wait_for_ready)

    def _lose(self, error: Exception) -> None:
        self._drop()
        if not self._fallback:
            raise error
        logger.warning("planning in this process until the sidecar is back: %s", error)
        self._retry_at = time.monotonic() + _RETRY_INTERVAL_S

    def _drop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def _attach_in_background(self) -> None:
        if time.monotonic() >= self._retry_at and not (self._attaching and self._attaching.is_alive()):
            self._retry_at = time.monotonic() + _RETRY_INTERVAL_S
            self._attaching = threading.Thread(target=self._try_attach, name="slotwise-attach", daemon=True)
            self._attaching.start()

    def _try_attach(self) -> None:
        try:
            self._stream = self._attach(wait_for_ready=False)
        except (UnavailableError, InputError) as error:
            logger.debug("still no sidecar: %s", error)
            return
        if self._closed:
            self._drop()
        else:
            logger.warning("attached to the sidecar at %s", self._target)
