"""One `Attach` stream over gRPC, with a deadline on every exchange."""

import json
import queue
import threading
import time
import weakref
from typing import Any

import grpc
import numpy as np

from slotwise.planner.arrays import UINT8, UInt8s
from slotwise.planner.config import Config
from slotwise.planner.errors import UnavailableError
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from slotwise.wire import MESSAGE_SIZE_OPTIONS, PROTOCOL_VERSION
from slotwise.wire.refusals import unless_refused

_CHANNEL_OPTIONS = (
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # A pod's proxy variables are not meant for its own sidecar.
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits an old one's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class Stream:
    """An attachment. After an UnavailableError it is of no further use."""

    def __init__(
        self, target: str, config: Config, timeout_s: float, wait_for_ready: bool, wants_shared_memory: bool = False
    ) -> None:
        self._call = _Call(target, timeout_s, wait_for_ready)
        # Also runs at exit, or if the stream is dropped unclosed, which frees the worker's place in the sidecar.
        self.close = weakref.finalize(self, self._call.close)
        self._is_prefetching = False
        try:
            opening = pb.Open(
                protocol_version=PROTOCOL_VERSION,
                config_json=json.dumps(config.to_dict()),
                wants_shared_memory=wants_shared_memory,
            )
            self._call.outbox.put(pb.AttachRequest(open=opening))
            opened = unless_refused(self._call.receive()).opened
        except BaseException:
            self.close()
            raise
        self.offer = opened.shared_memory if opened.HasField("shared_memory") else None

    def send_step(self, step: bytes, ahead: bool) -> None:
        """`ahead` says that the caller has other work before it receives."""
        self._call.outbox.put(pb.AttachRequest(step=step))
        self._is_prefetching = ahead
        if ahead:
            self._call.prefetch()

    def send_snapshot(self, snapshot: bytes) -> None:
        self._call.outbox.put(pb.AttachRequest(snapshot=snapshot))
        self._is_prefetching = False

    def receive(self) -> UInt8s | None:
        """The plan, or None for an answer without one. A refusal is raised as its typed error."""
        answer = self._call.prefetched.get() if self._is_prefetching else _plan_in(self._call.receive())
        if isinstance(answer, Exception):
            raise answer
        return answer


def _plan_in(response: pb.AttachResponse) -> UInt8s | None:
    plan = response.plan or unless_refused(response).plan
    return np.frombuffer(bytearray(plan), UINT8) if plan else None


class _Call:
    """The only holder of gRPC's call object, which must be gone before the interpreter exits.

    Its destructor takes a lock that gRPC's daemon threads also take. At exit those threads are frozen where
    they stand, so a call that is still referenced then, even by an exception, can hang the worker.
    """

    def __init__(self, target: str, timeout_s: float, wait_for_ready: bool) -> None:
        self._target = target
        self._timeout_s = timeout_s
        self._waiting_since: float | None = None
        self._timed_out = False
        self._closed = threading.Event()
        self.outbox: queue.SimpleQueue[pb.AttachRequest | None] = queue.SimpleQueue()
        self.prefetched: queue.SimpleQueue[UInt8s | Exception | None] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._prefetcher: threading.Thread | None = None
        self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        stub = PlannerServiceStub(self._channel)
        self._responses: Any = stub.Attach(iter(self.outbox.get, None), wait_for_ready=wait_for_ready)
        threading.Thread(target=self._watch, name="slotwise-watchdog", daemon=True).start()

    def receive(self) -> pb.AttachResponse:
        self._waiting_since = time.monotonic()
        try:
            response: pb.AttachResponse = next(self._responses)
        except grpc.RpcError as error:
            cause = error.details()
            error.__traceback__ = None  # The error is the call object, and its traceback would keep it alive.
        except StopIteration:
            cause = "the stream has ended"
        else:
            return response
        finally:
            self._waiting_since = None
        if self._timed_out:
            cause = f"no answer in {self._timeout_s:g} s; is `slotwise serve` running there?"
        raise UnavailableError(f"sidecar at {self._target}: {cause}")

    def prefetch(self) -> None:
        """Receive the next response in a thread. gRPC would not start to read it until it is asked for."""
        if self._prefetcher is None:
            self._prefetcher = threading.Thread(target=self._prefetch, name="slotwise-prefetch", daemon=True)
            self._prefetcher.start()
        self._wanted.put(True)
        if self._closed.is_set():  # The thread may have gone.
            self.prefetched.put(UnavailableError(f"sidecar at {self._target}: the stream has ended"))

    def close(self) -> None:
        self._closed.set()
        self._wanted.put(False)
        self.outbox.put(None)
        self._channel.close()
        self._responses = iter(())

    def _prefetch(self) -> None:
        while self._wanted.get():
            try:
                self.prefetched.put(_plan_in(self.receive()))
            except Exception as error:
                self.prefetched.put(error.with_traceback(None))

    def _watch(self) -> None:
        """End a call whose response is late: gRPC has deadlines for a whole stream only. No step wakes this."""
        remaining = self._timeout_s
        while not self._closed.wait(remaining):
            since = self._waiting_since
            remaining = self._timeout_s if since is None else since + self._timeout_s - time.monotonic()
            if remaining <= 0:
                self._timed_out = True
                self.close()
