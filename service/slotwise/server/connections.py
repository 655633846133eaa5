"""HTTP connections. A new one always gets a place, so that idle ones cannot fail a health check."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi.responses import StreamingResponse
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 256
_CHUNK_BYTES = 2**16


class EvictingProtocol(H11Protocol):
    """Past the limit, the connection that has been quiet for longest is closed. One with no request goes first."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._heard_s = time.monotonic()
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            others = [each for each in self.connections if isinstance(each, EvictingProtocol) and each is not self]
            quietest = min(others, key=lambda each: (each._is_answering(), each._heard_s))
            self.connections.discard(quietest)
            quietest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._heard_s = time.monotonic()
        super().data_received(data)

    def _is_answering(self) -> bool:
        """A request that is more than a second old no longer counts, or slow readers could hold every place."""
        is_open = self.cycle is not None and not self.cycle.response_complete
        return is_open and time.monotonic() < self._heard_s + 1


def json_in_chunks(body: bytes) -> StreamingResponse:
    """Sent whole, a large body would be copied into the buffer of each connection that does not read it."""

    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _CHUNK_BYTES):
            yield body[start : start + _CHUNK_BYTES]

    return StreamingResponse(chunks(), headers={"Content-Length": str(len(body))}, media_type="application/json")
