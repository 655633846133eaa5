"""Reading packed bytes without trusting them."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.errors import WireError
from slotwise.planner.limits import MAX_ID_LENGTH

_ALIGNMENT = 8


def gap(num_bytes: int) -> bytes:
    return bytes(-num_bytes % _ALIGNMENT)


class Reader:
    """Walks a buffer, and refuses to step past its end."""

    def __init__(self, data: Any, name: str) -> None:
        self._data = data
        self._name = name
        self._offset = 0

    def header(self, layout: struct.Struct, tag: bytes) -> tuple[Any, ...]:
        fields = layout.unpack_from(self._data, self._advance(layout.size))
        if fields[0] != tag:
            raise WireError(f"is garbled: found {fields[0]!r} in place of the tag {tag!r}", self._name)
        return fields[1:]

    def array(self, dtype: np.dtype[Any], length: int) -> NDArray[Any]:
        return np.ndarray(length, dtype, self._data, self._advance(length * dtype.itemsize))

    def ids(self, num_bytes: int, count: int) -> list[str]:
        if not count and not num_bytes:
            return []
        start = self._advance(num_bytes)
        try:
            ids = bytes(self._data[start : self._offset]).decode().split("\0", count)
        except UnicodeDecodeError:
            raise WireError("is garbled: the request ids are not UTF-8", self._name) from None
        if len(ids) != count or not all(1 <= len(req_id) <= MAX_ID_LENGTH for req_id in ids):
            raise WireError(f"is garbled: it does not hold {count} request ids", self._name)
        return ids

    def choice(self, options: tuple[Any, ...], code: int) -> Any:
        if code >= len(options):
            raise WireError(f"is garbled: {code} stands for none of {options}", self._name)
        return options[code]

    def align(self) -> None:
        self._advance(-self._offset % _ALIGNMENT)

    def end(self) -> None:
        if self._offset != len(self._data):
            raise WireError(f"is garbled: it has {len(self._data) - self._offset} bytes too many", self._name)

    def _advance(self, num_bytes: int) -> int:
        start = self._offset
        self._offset = start + num_bytes
        if self._offset > len(self._data):
            raise WireError(f"is short: it has {len(self._data)} bytes and needs at least {self._offset}", self._name)
        return start
