"""Who may use which HTTP route."""

import base64
import secrets
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from slotwise.server.address import is_loopback, split_host_port

OPEN_PATHS = ("/healthz", "/readyz", "/metrics")
Next = Callable[[Request], Awaitable[Response]]


def guard(token: str, is_local: bool) -> Callable[[Request, Next], Awaitable[Response]]:
    """By path and before routing, so that a new route is closed unless it is listed here."""

    async def check(request: Request, call_next: Next) -> Response:
        if request.scope["path"] in OPEN_PATHS:
            return await call_next(request)
        # A web page can point its own name at 127.0.0.1, and so reach a local listener from the user's browser.
        if not token and is_local and _names_loopback(request.headers.get("host", "")):
            return await call_next(request)
        if not token:
            return _refusal(HTTPStatus.FORBIDDEN, "closed beyond loopback: start the sidecar with SLOTWISE_HTTP_TOKEN")
        if not secrets.compare_digest(_presented(request.headers.get("authorization", "")), token.encode()):
            problem = "needs the sidecar's SLOTWISE_HTTP_TOKEN, as a bearer token or as the password"
            # A browser asks for the password whenever it is offered Basic, even for the page's own refreshes.
            scheme = "Bearer" if "slotwise-refresh" in request.headers else "Basic"
            return _refusal(HTTPStatus.UNAUTHORIZED, problem, {"WWW-Authenticate": f'{scheme} realm="Slotwise"'})
        return await call_next(request)

    return check


def _names_loopback(host: str) -> bool:
    name, _ = split_host_port(host) or (host, 0)
    return is_loopback(name.lower())


def _presented(authorization: str) -> bytes:
    """A browser can send only a password."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _refusal(status: HTTPStatus, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": {"type": "AccessError", "message": message}}, status, headers)
