"""What kernels are written with. Importing this does not load Numba; `compiler.py` does that.

A kernel is a plain function that also runs uncompiled, unless it uses one of the primitives below. It allocates
nothing: callers pass outputs and scratch space in. That lets Numba drop its reference counting, which otherwise costs
more than the loops do. The loop over requests goes innermost, since a loop that runs once or twice, as one over KV
groups does, spends most of its time starting.
"""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record")  # A named tuple of ints, bools, arrays and other records.


def kernel(function: Function) -> Function:
    """Compiled without bounds checks, so it may index only with what the check stage has passed."""
    vars(function)["boundscheck"] = False
    return function


def guarded_kernel(function: Function) -> Function:
    """Compiled with bounds checks, for code that a worker runs on a step which only the sidecar has checked."""
    vars(function)["boundscheck"] = True
    return function


class Pinned(Generic[Record]):
    """A record that compiled code can `view` at `address`, for as long as this object lives.

    Numba would inspect every array of the record at every call, and that takes longer than planning does.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self._words = np.array([*_words_of(record, type(record))], np.int64)
        self.address: int = self._words.ctypes.data


def _words_of(value: Any, hint: Any) -> Iterator[int]:
    """A number takes one word. An array takes one for its address, and one for each axis."""
    if isinstance(value, tuple):
        for member, its_hint in zip(value, hint.__annotations__.values(), strict=True):
            yield from _words_of(member, its_hint)
    elif hint in (int, bool):
        yield value
    elif (value.dtype.name, value.ndim) == hint.__metadata__ and value.flags.c_contiguous:
        yield from (value.ctypes.data, *value.shape)
    else:
        raise TypeError(f"an array of {value.dtype} and shape {value.shape} is not a contiguous {hint.__metadata__}")


# The primitives. They exist only in compiled code, and `lowering.py` generates them.


def view(kind: type[Record], address: int) -> Record:
    """The record whose words are at `address`."""
    raise NotImplementedError


def store(numbers: Any, address: int) -> None:
    """Write a tuple of numbers as words."""
    raise NotImplementedError


def address_of(buffer: Any) -> int:
    raise NotImplementedError


def array_at(address: int, length: int, dtype: Any) -> NDArray[Any]:
    raise NotImplementedError


def copy_bytes(target: int, source: int, count: int) -> None:
    raise NotImplementedError


def call_at(address: int, arguments: tuple[int, ...]) -> int:
    """Call the C function at `address`, which takes and returns 64-bit integers."""
    raise NotImplementedError
