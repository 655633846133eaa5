"""One `Attach` stream over gRPC, with a deadline on every exchange."""

import queue
import threading
import time
import weakref
from typing import Any

import grpc

from slotwise.planner.config import Config
from slotwise.planner.errors import UnavailableError
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from slotwise.wire import MESSAGE_SIZE_OPTIONS, PROTOCOL_VERSION
from slotwise.wire.refusals import from_refusal

_CHANNEL_OPTIONS = (
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # A pod's proxy variables are not meant for its own sidecar.
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits an old one's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class Stream:
    """An attachment. After an UnavailableError it is of no further use."""

    def __init__(self, target: str, config: Config, timeout_s: float, wait_for_ready: bool) -> None:
        self._target = target
        self._outbox: queue.SimpleQueue[pb.AttachRequest | None] = queue.SimpleQueue()
        channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        self._call = PlannerServiceStub(channel).Attach(iter(self._outbox.get, None), wait_for_ready=wait_for_ready)
        self._watchdog = _Watchdog(self._call, timeout_s)
        # Also runs if the stream is dropped unclosed, which frees the worker's place in the sidecar.
        self.close = weakref.finalize(self, _release, self._outbox, self._watchdog, channel)
        try:
            opening = pb.Open(protocol_version=PROTOCOL_VERSION, config_json=config.model_dump_json())
            self.exchange(pb.AttachRequest(open=opening))
        except BaseException:
            self.close()
            raise

    def exchange(self, request: pb.AttachRequest) -> pb.AttachResponse:
        """Send a request and wait for its response. A refusal is raised as its typed error."""
        self._watchdog.waiting_since = time.monotonic()
        self._outbox.put(request)
        try:
            response: pb.AttachResponse = next(self._call)
        except grpc.RpcError as error:
            cause = error.details()
            if self._watchdog.fired:
                cause = f"no answer in {self._watchdog.timeout_s:g} s; is `slotwise serve` running there?"
            raise UnavailableError(f"sidecar at {self._target}: {cause}") from None
        except StopIteration:
            raise UnavailableError(f"sidecar at {self._target}: it ended the stream") from None
        finally:
            self._watchdog.waiting_since = None
        if response.HasField("refusal"):
            raise from_refusal(response.refusal)
        return response


class _Watchdog:
    """Cancels a call whose response is late. gRPC has deadlines for a whole stream only."""

    def __init__(self, call: Any, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.waiting_since: float | None = None
        self.fired = False
        self.stopped = threading.Event()
        threading.Thread(target=self._watch, args=(call,), name="slotwise-watchdog", daemon=True).start()

    def _watch(self, call: Any) -> None:
        # It is never woken by a step, so it costs a step nothing.
        remaining = self.timeout_s
        while not self.stopped.wait(remaining):
            since = self.waiting_since
            remaining = self.timeout_s if since is None else since + self.timeout_s - time.monotonic()
            if remaining <= 0:
                self.fired = True
                call.cancel()
                return


def _release(outbox: "queue.SimpleQueue[pb.AttachRequest | None]", watchdog: _Watchdog, channel: grpc.Channel) -> None:
    watchdog.stopped.set()
    outbox.put(None)
    channel.close()
