"""JSON from a caller. Parsed, an empty object takes a hundred times its size, so the size alone bounds too little."""

from typing import Any

from slotwise.planner.errors import WireError
from slotwise.wire import MAX_PLAIN_BYTES
from slotwise.wire.plain import parse_json

MAX_OBJECTS, MAX_LISTS = 2**17, 2**21


def check_size(data: bytes | str, field: str) -> None:
    if len(data) > MAX_PLAIN_BYTES:
        raise WireError(f"is above the limit of {MAX_PLAIN_BYTES} bytes", field)


def parse_bounded(data: bytes | str, field: str) -> Any:
    check_size(data, field)
    text = data if isinstance(data, bytes) else data.encode()
    check_size(text, field)  # A character takes up to four bytes.
    if text.count(b"{") > MAX_OBJECTS or text.count(b"[") > MAX_LISTS:
        raise WireError(f"opens more than the limit of {MAX_OBJECTS} objects or {MAX_LISTS} lists", field)
    return parse_json(text, field)
