"""One gRPC stream to a sidecar, with a deadline on every response."""

import json
import os
import queue
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import grpc

from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError, UnavailableError, brief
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


@dataclass(frozen=True)
class Endpoint:
    target: str
    credentials: grpc.ChannelCredentials | None = None


def endpoint_at(target: object, credentials: grpc.ChannelCredentials | None = None) -> Endpoint:
    """Over TCP, the SLOTWISE_TLS_* variables stand in for credentials that are not given."""
    if not isinstance(target, str) or ":" not in target or target.startswith(("http://", "https://")):
        raise ConfigError(f"{brief(target)} is neither unix:///path nor host:port", "target")
    if credentials is not None and not isinstance(credentials, grpc.ChannelCredentials):
        raise ConfigError(f"must come from grpc.ssl_channel_credentials, not {brief(credentials)}", "credentials")
    if credentials is None and not target.startswith("unix"):
        roots, key, chain = (_read_pem(f"SLOTWISE_TLS_{part}") for part in ("CA", "KEY", "CERT"))
        if (key is None) != (chain is None):  # gRPC would abort the process.
            raise ConfigError("must be set together with SLOTWISE_TLS_CERT", "SLOTWISE_TLS_KEY")
        credentials = grpc.ssl_channel_credentials(roots, key, chain) if roots or key else None
    return Endpoint(target, credentials)


def _read_pem(variable: str) -> bytes | None:
    if not (path := os.environ.get(variable)):
        return None
    try:
        pem = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}", variable) from None
    if b"-----BEGIN" not in pem:
        raise ConfigError(f"{path} is not a PEM file", variable)
    return pem


class Call:
    """The only holder of gRPC's call object, which must be gone before the interpreter exits.

    Its destructor takes a lock that gRPC's daemon threads also take. At exit those threads are frozen where
    they stand, so a call that is still referenced then, even by an exception, can hang the worker.
    """

    def __init__(
        self, endpoint: Endpoint, method: Literal["Attach", "Observe"], timeout_s: float, wait_for_ready: bool
    ) -> None:
        self.target, self._method, credentials = endpoint.target, method, endpoint.credentials
        self._timeout_s = timeout_s
        self._due: tuple[float, float] | None = None  # When the awaited response is late, and how long it had.
        self._timed_out_after: float | None = None
        self.closed = threading.Event()
        self.outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        if credentials:
            self._channel = grpc.secure_channel(self.target, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(self.target, _CHANNEL_OPTIONS)
        start = getattr(PlannerServiceStub(self._channel), method)
        self._responses: Any = start(iter(self.outbox.get, None), wait_for_ready=wait_for_ready)
        threading.Thread(target=self._watch, name="slotwise-watchdog", daemon=True).start()

    def open(self, config: Config, timeout_s: float, **terms: Any) -> pb.Opened:
        """`timeout_s` is at least that of the later responses."""
        opening = pb.Open(protocol_version=PROTOCOL_VERSION, config_json=json.dumps(config.to_dict()), **terms)
        self.outbox.put((pb.AttachRequest if self._method == "Attach" else pb.ObserveRequest)(open=opening))
        opened: pb.Opened = unless_refused(self.receive(timeout_s)).opened
        if (version := opened.protocol_version) != PROTOCOL_VERSION:
            raise ConfigError(f"the sidecar speaks {version}, and this worker {PROTOCOL_VERSION}", "protocol_version")
        return opened

    def receive(self, timeout_s: float = 0) -> Any:
        timeout_s = timeout_s or self._timeout_s
        self._due = time.monotonic() + timeout_s, timeout_s
        try:
            return next(self._responses)
        except grpc.RpcError as error:
            is_unknown = error.code() == grpc.StatusCode.UNIMPLEMENTED
            cause = f"it has no {self._method} call; upgrade it" if is_unknown else error.details()
            error.__traceback__ = None  # The error is the call object, and its traceback would keep it alive.
        except StopIteration:
            cause = "the stream has ended"
        finally:
            self._due = None
        if self._timed_out_after:
            cause = f"no answer in {self._timed_out_after:g} s; is `slotwise serve` running there?"
        raise UnavailableError(f"sidecar at {self.target}: {cause}")

    def close(self) -> None:
        self.closed.set()
        self.outbox.put(None)
        self._channel.close()
        self._responses = iter(())

    def _watch(self) -> None:
        """End a call whose response is late: gRPC has deadlines for a whole stream only. No step wakes this."""
        remaining = self._timeout_s
        while not self.closed.wait(min(remaining, self._timeout_s)):
            due = self._due
            remaining = self._timeout_s if due is None else due[0] - time.monotonic()
            if due and remaining <= 0:
                self._timed_out_after = due[1]
                self.close()
