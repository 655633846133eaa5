"""A sidecar's histograms, over HTTP."""

import os
import urllib.request
from http import HTTPStatus
from http.client import BadStatusLine, HTTPException
from urllib.error import HTTPError
from urllib.parse import urlsplit

from slotwise.planner.errors import ConfigError, FileError, UnavailableError

TOKEN_VARIABLE = "SLOTWISE_HTTP_TOKEN"
MAX_DOCUMENT_BYTES = 2**27
_TIMEOUT_S = 30


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def download(url: str) -> bytes:
    """A URL without a path, or the debug page's, stands for /debug/shapes."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token.isascii() or not token.isprintable():
        raise ConfigError("must be printable ASCII", TOKEN_VARIABLE)
    try:
        parts = urlsplit(url)
        request = urllib.request.Request(
            url if parts.path.strip("/") not in ("", "debug") else parts._replace(path="/debug/shapes").geturl()
        )
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        # Through no proxy, which would see the token.
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_TIMEOUT_S) as response:
            body: bytes = response.read(MAX_DOCUMENT_BYTES + 1)
    except HTTPError as error:
        with error:
            hint = f"; put the sidecar's token in {TOKEN_VARIABLE}" if error.code == HTTPStatus.UNAUTHORIZED else ""
            raise FileError(f"answers with status {error.code}{hint}") from None
    except (OSError, HTTPException, ValueError) as error:
        if type(error) is BadStatusLine:
            raise UnavailableError(f"{url}: does not speak HTTP; give the sidecar's --http address") from None
        raise UnavailableError(f"{url}: cannot be fetched: {getattr(error, 'reason', None) or error!r}") from None
    if len(body) > MAX_DOCUMENT_BYTES:
        raise FileError(f"is above the limit of {MAX_DOCUMENT_BYTES} bytes")
    return body
