"""The gRPC listener, with health and reflection."""

import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from slotwise.planner.errors import ConfigError, UnavailableError
from slotwise.server.address import is_loopback, split_host_port
from slotwise.server.calls import SERVICE_NAME, Calls
from slotwise.server.options import Options
from slotwise.server.service import Service
from slotwise.server.shared_memory import remove_stale_offers
from slotwise.server.tls import server_credentials
from slotwise.wire import MESSAGE_SIZE_OPTIONS
from slotwise.wire.shared_memory import socket_path

logger = logging.getLogger(__name__)

_MAX_WAITING_CALLS = 1024
_GRACE_S = 0.5
# A peer whose host has gone closes nothing, and would hold its place for ever.
_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class RpcServer:
    def __init__(self, service: Service) -> None:
        address, num_threads = service.options.grpc, service.num_threads
        is_unix = address.startswith(("unix:", "unix-abstract:"))
        limits = {
            "grpc.max_receive_message_length": service.message_limit,
            "grpc.http2.bdp_probe": 0,  # Or each call that waits for a thread could buffer megabytes.
        }
        self._server = grpc.server(
            ThreadPoolExecutor(num_threads),
            handlers=[Calls(service, socket_path(address)).handler()],
            # Without SO_REUSEPORT, a second sidecar on the same port fails instead of taking half the workers.
            options=[
                *(dict(MESSAGE_SIZE_OPTIONS) | limits).items(),
                ("grpc.so_reuseport", 0),
                *(() if is_unix else _KEEPALIVE),
            ],
            maximum_concurrent_rpcs=num_threads + _MAX_WAITING_CALLS,
        )
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server)
        self.address = (self._bind_unix if is_unix else self._bind_tcp)(service.options)

    def start(self) -> None:
        self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(_GRACE_S).wait()

    def _bind_unix(self, options: Options) -> str:
        address = options.grpc
        if server_credentials(options):
            raise ConfigError("is for HOST:PORT; a Unix socket is guarded by --socket-mode", "--tls-cert")
        if path := socket_path(address):
            if _is_listening(path):
                raise UnavailableError(f"cannot listen on {address}: another process is listening there")
            remove_stale_offers(path)
        umask = os.umask(0o777 & ~options.socket_mode)  # A chmod afterwards would leave a moment open.
        try:
            self._server.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(
                f"cannot listen on {address}: is its folder missing, or the path too long?"
            ) from None
        finally:
            os.umask(umask)
        return address

    def _bind_tcp(self, options: Options) -> str:
        address, credentials, server = options.grpc, server_credentials(options), self._server
        if not (tcp := split_host_port(address)):
            raise ConfigError(f"{address!r} is neither unix:///path nor host:port", "--grpc")
        try:
            port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}: is the port in use?") from None
        if not is_loopback(tcp[0]) and not options.tls_client_ca:
            logger.warning("anyone who reaches %s can attach; --tls-client-ca asks for certificates", address)
        return f"{tcp[0]}:{port}"


def _is_listening(path: str) -> bool:
    """gRPC would silently replace the socket of a running sidecar."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except OSError:
            return False
    return True
