"""The HTTP server: health, metrics, stateless planning and the debug view."""

import asyncio
import socket
import threading

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.requests import ClientDisconnect

from slotwise.planner.errors import ConfigError, SlotwiseError, UnavailableError, WireError
from slotwise.server.access import guard
from slotwise.server.address import is_loopback, split_host_port
from slotwise.server.connections import EvictingProtocol, json_in_chunks
from slotwise.server.openapi import plan_operation
from slotwise.server.service import Service
from slotwise.server.stateless import CALLS_AT_ONCE
from slotwise.server.statuses import BodyTooLargeError, http_response
from slotwise.wire import MAX_PLAIN_BYTES

MAX_BODY_BYTES = MAX_PLAIN_BYTES
BODY_S = 10


def make_app(service: Service, is_local: bool) -> FastAPI:
    # The generated docs pages load scripts from other hosts.
    app = FastAPI(title="Slotwise", docs_url=None, redoc_url=None)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in (service.metrics, service.memory, service.stateless, *service.side_processes):
        registry.register(collector)
    app.middleware("http")(guard(service.options.http_token, is_local))
    bodies = asyncio.Semaphore(CALLS_AT_ONCE)

    @app.exception_handler(SlotwiseError)
    async def refuse(_: Request, error: SlotwiseError) -> Response:
        return http_response(error)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("debug")  # Relative, to keep a proxy's path prefix.

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readyz() -> dict[str, str]:
        service.require_ready()
        return {"status": "ready"}

    @app.get("/metrics")
    def metrics(request: Request) -> Response:
        service.settled_workers()
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), media_type=content_type)

    @app.post("/v1/plan", openapi_extra=plan_operation())
    async def plan(request: Request) -> Response:
        """Plan one step with no history. The body is a step in the JSON form, plus `config`."""
        service.require_ready()
        try:
            async with bodies:
                length = min(int(request.headers.get("content-length", MAX_BODY_BYTES)), MAX_BODY_BYTES)
                with service.memory.claim(2 * length, f"a body of {length} bytes"):
                    body = await _read_body(request)
                return json_in_chunks(await run_in_threadpool(service.stateless.plan, body, "json"))
        except SlotwiseError:
            service.metrics.add_refusal()
            raise

    app.include_router(service.debug.routes(service.settled_workers, service.memory))
    return app


async def _read_body(request: Request) -> bytes:
    async def read() -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise BodyTooLargeError(f"is above the limit of {MAX_BODY_BYTES} bytes", "body")
        return bytes(body)

    try:
        return await asyncio.wait_for(read(), BODY_S)
    except ClientDisconnect:
        raise WireError("was cut short", "body") from None
    except asyncio.TimeoutError:
        raise WireError(f"did not arrive in {BODY_S} s", "body") from None


def _listen(host: str, port: int) -> socket.socket:
    """As for gRPC, [::] is every address of both families, or of IPv4 on a host that has no other."""
    if host == "[::]":
        has_both = socket.has_dualstack_ipv6()
        return socket.create_server(
            ("", port), family=socket.AF_INET6 if has_both else socket.AF_INET, dualstack_ipv6=has_both
        )
    return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6 if host[0] == "[" else socket.AF_INET)


class HttpServer:
    """Runs in a thread of its own, so that it answers while kernels compile."""

    def __init__(self, service: Service) -> None:
        address = service.options.http
        tcp = split_host_port(address)
        if not tcp:
            raise ConfigError(f"{address!r} is not host:port", "--http")
        host, port = tcp
        try:
            listener = _listen(host, port)
        except OSError as error:
            raise UnavailableError(f"cannot listen on {address}: {error.strerror}") from None
        # Accepted sockets inherit this. Without it, each reply on a kept-alive connection waits for a delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = f"{host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            make_app(service, is_loopback(host)),
            log_config=None,
            log_level="warning",
            timeout_graceful_shutdown=2,
            http=EvictingProtocol,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="slotwise-http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()
