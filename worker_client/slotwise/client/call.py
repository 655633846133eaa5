"""One gRPC stream to a sidecar, with a deadline on every response."""

import ctypes
import json
import os
import queue
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import grpc

from slotwise.client import forks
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
CLOSING_S = 1.0
_MAX_UNREAD = 4


class LateError(UnavailableError):
    """The answer has not come yet. It may be waited for again."""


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
        self._is_inherited = False
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Responses, and then why they ended, as text.
        self.outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        if credentials:
            self._channel = grpc.secure_channel(self.target, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(self.target, _CHANNEL_OPTIONS)
        start = getattr(PlannerServiceStub(self._channel), method)
        self._responses: Any = start(iter(self.outbox.get, None), wait_for_ready=wait_for_ready)
        forks.owned.add(self)
        # gRPC has deadlines only for a whole stream, and an interrupt inside it could leave its locks held.
        self._reader = threading.Thread(target=self._read, name="slotwise-read", daemon=True)
        try:
            self._reader.start()
        except RuntimeError as error:  # The process is out of threads, or on its way out.
            self.close()
            raise UnavailableError(f"sidecar at {self.target}: {error}") from None

    def open(self, config: Config, timeout_s: float, **terms: Any) -> pb.Opened:
        opening = pb.Open(protocol_version=PROTOCOL_VERSION, config_json=json.dumps(config.to_dict()), **terms)
        self.outbox.put((pb.AttachRequest if self._method == "Attach" else pb.ObserveRequest)(open=opening))
        opened: pb.Opened = unless_refused(self.receive(timeout_s)).opened
        if (version := opened.protocol_version) != PROTOCOL_VERSION:
            raise ConfigError(f"the sidecar speaks {version}, and this worker {PROTOCOL_VERSION}", "protocol_version")
        return opened

    def receive(self, timeout_s: float | None = None) -> Any:
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        try:
            response = self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            cause = f"no answer in {round(timeout_s, 3):g} s; is `slotwise serve` running there?"
            raise LateError(f"sidecar at {self.target}: {cause}") from None
        if isinstance(response, str):
            self._inbox.put(response)
            raise UnavailableError(f"sidecar at {self.target}: {response}")
        return response

    def interrupt(self, cause: str = "the stream has ended") -> None:
        self._inbox.put(cause)

    def close(self) -> None:
        if self._is_inherited:
            return
        self.outbox.put(None)
        self._channel.close()
        if self._reader.is_alive() and self._reader is not threading.current_thread():
            self._reader.join(CLOSING_S)
        self._responses = iter(())

    def _disown(self) -> None:
        self._is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # gRPC's destructors would wait for the parent's threads.

    def _read(self) -> None:
        try:
            for response in self._responses:
                if self._inbox.qsize() >= _MAX_UNREAD:
                    return self.interrupt("it answers unasked")
                self._inbox.put(response)
        except grpc.RpcError as error:
            is_unknown = error.code() == grpc.StatusCode.UNIMPLEMENTED
            self.interrupt(f"it has no {self._method} call; upgrade it" if is_unknown else str(error.details()))
            error.__traceback__ = None  # The error is the call object, and its traceback would keep it alive.
        except ValueError:  # The channel was closed between two responses.
            pass
        return self.interrupt()
