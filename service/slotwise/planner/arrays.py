"""Array types, and the one way in which a caller's numbers become arrays."""

import struct
from collections.abc import Callable, KeysView, Sequence, ValuesView
from operator import countOf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.errors import StepError, brief
from slotwise.planner.limits import INT32_MAX

Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
UInt8s = NDArray[np.uint8]
Float64s = NDArray[np.float64]
Bools = NDArray[np.bool_]

# NumPy takes a dtype more quickly than the scalar type that stands for it.
INT32, INT64, UINT8, BOOL = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint8), np.dtype(np.bool_)

# Stands for an optional count that a request leaves out.
ABSENT = -1


def host_list(values: Any, field: str, req_id: str | None = None) -> Sequence[Any]:
    """A list, tuple, dict view, array or CPU tensor as a sequence of Python values."""
    if isinstance(values, (list, tuple, range)):
        return values
    if isinstance(values, (KeysView, ValuesView)):
        return list(values)
    _refuse_device_tensor(values, field, req_id)
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list):
        raise StepError(f"must be a list, not {brief(values)}", field, req_id)
    return listed


def int32s(values: Sequence[Any], blame: Callable[[int], tuple[str, str]], optional: bool = False) -> Int32s:
    """Whole numbers from 0 up as a new array. `blame` gives the field and request id of an index."""
    # Packing calls __index__, which would wait for a device tensor, so it sees plain ints only.
    if countOf(map(type, values), int) == len(values):
        try:
            packed = bytearray(struct.pack(f"<{len(values)}I", *values))
        except struct.error:
            pass
        else:
            if packed[3::4].isascii():  # No top bit is set, so each value fits a signed type too.
                return np.frombuffer(packed, np.int32)
    return np.array(
        [
            ABSENT if value is None and optional else _whole_number(value, *blame(index))
            for index, value in enumerate(values)
        ],
        np.int32,
    )


def _whole_number(value: Any, field: str, req_id: str) -> int:
    _refuse_device_tensor(value, field, req_id)
    number = value.tolist() if hasattr(value, "tolist") else value
    if number is None:
        raise StepError("is required", field, req_id)
    if type(number) is not int:
        raise StepError(f"must be a whole number, not {brief(value)}", field, req_id)
    if number < 0:
        raise StepError(f"{brief(number)} is negative", field, req_id)
    if number > INT32_MAX:
        raise StepError(f"{brief(number)} overflows int32", field, req_id)
    return number


def _refuse_device_tensor(value: object, field: str, req_id: str | None) -> None:
    device = getattr(value, "device", "cpu")
    if getattr(device, "type", device) != "cpu":
        raise StepError(
            f"is a tensor on device {device}. Reading it would stall the device: copy it to the CPU yourself",
            field,
            req_id,
        )
