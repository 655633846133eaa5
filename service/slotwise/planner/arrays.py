"""Array types, and the one way in which a caller's numbers become arrays."""

import struct
from collections.abc import Callable, KeysView, Sequence, ValuesView
from operator import countOf
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.errors import StepError, brief
from slotwise.planner.limits import INT32_MAX

# Each has its dtype and its number of axes, which the records that kernels view must declare.
Int32s = Annotated[NDArray[np.int32], "int32", 1]
Int32Grid = Annotated[NDArray[np.int32], "int32", 2]
Int32Cube = Annotated[NDArray[np.int32], "int32", 3]
Int64s = Annotated[NDArray[np.int64], "int64", 1]
Int64Grid = Annotated[NDArray[np.int64], "int64", 2]
UInt8s = Annotated[NDArray[np.uint8], "uint8", 1]
UInt8Grid = Annotated[NDArray[np.uint8], "uint8", 2]
UInt8Cube = Annotated[NDArray[np.uint8], "uint8", 3]
UInt32s = Annotated[NDArray[np.uint32], "uint32", 1]
Float64s = Annotated[NDArray[np.float64], "float64", 1]
Bools = Annotated[NDArray[np.bool_], "bool", 1]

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


def int32s(values: Sequence[Any], blame: Callable[[int], tuple[str, str | None]], optional: bool = False) -> Int32s:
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


def _whole_number(value: Any, field: str, req_id: str | None) -> int:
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
