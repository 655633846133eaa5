"""Steps, plans and snapshots are bytes. A class declares its numbers and arrays once, in the order of the bytes.

Sizes, offsets, NumPy views, JSON, the kernels' views and the torch buffers all follow from that declaration.
Everything is little-endian, and starts at a multiple of its own item size. planner.proto lists the results.
"""

import ast
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.errors import WireError

Value = TypeVar("Value")
Kind = TypeVar("Kind", bound="Message")
Place = tuple[int, tuple[int, ...]]  # An offset in the message, and a shape.

SLOTS = "slot_dtype"  # As a dtype: the one that the config names. Kernels always see 64 bits.
LAST = "last"  # As a pad value: the array's last entry.
_SHAPE_FUNCTIONS: dict[str, Any] = {"max": max, "__builtins__": {}}


class Item:
    """`shape` has an expression for each axis, of earlier fields and the format's constants, with + - * and max."""

    def __init__(self, dtype: str, shape: str, choices: tuple[Any, ...], in_json: bool) -> None:
        self.dtype, self.choices, self.in_json = dtype, choices, in_json
        self.axes: list[ast.expr] = ast.parse(f"[{shape}]", mode="eval").body.elts  # type: ignore[attr-defined]
        self.ndim = len(self.axes)
        self.code = compile(f"({shape},)" if shape else "()", "<shape>", "eval")

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class Field(Item, Generic[Value]):
    """A number in a header. With `choices`, it is an index into them."""

    def __init__(self, choices: tuple[Value, ...] = (), dtype: str = "uint32", in_json: bool = True) -> None:
        super().__init__(dtype, "", choices, in_json)
        self.unpack_from = struct.Struct("<I" if dtype == "uint32" else "<Q").unpack_from

    def __get__(self, message: "Message", owner: type | None = None) -> Value:
        if message is None:
            return self
        offset, _ = message._format.fixed.get(self.name) or message._places[self.name]
        (number,) = self.unpack_from(message._data, message._start + offset)
        return self.choices[number] if self.choices else number  # type: ignore[no-any-return]


class Tag(Field[int]):
    """Eight bytes that say what follows."""

    def __init__(self, text: bytes) -> None:
        super().__init__(dtype="uint64", in_json=False)
        self.number = int.from_bytes(text, "little")


class Array(Item):
    """`pad` is what a torch buffer holds behind the array, or None to leave there what an earlier batch wrote.

    An array that is `by_group` has a buffer for each KV group. One that is not `on_device` has no buffer.
    """

    def __init__(
        self,
        dtype: str,
        shape: str,
        pad: int | str | None = None,
        *,
        by_group: bool = False,
        on_device: bool = True,
        choices: tuple[str, ...] = (),
        in_json: bool = True,
    ) -> None:
        super().__init__(dtype, shape, choices, in_json)
        self.pad, self.by_group, self.on_device = pad, by_group, on_device

    def __get__(self, message: "Message", owner: type | None = None) -> NDArray[Any]:
        if message is None:
            return self
        offset, shape = message._format.fixed.get(self.name) or message._places[self.name]
        array: NDArray[Any] = np.ndarray(shape, message._format.dtypes[self], message._data, message._start + offset)
        vars(message)[self.name] = array
        return array


def gap() -> Array:
    """Zeros up to a multiple of 8 bytes."""
    return Array("int64", "0", on_device=False, in_json=False)


class Message:
    """A view of bytes. The items of a subclass follow those of its base. Tags and gaps have private names."""

    _format: "Format"
    _data: bytearray
    _start = 0

    def __init__(self, format: "Format", data: bytearray) -> None:
        self._format, self._data = format, data

    def __bytes__(self) -> bytes:
        return bytes(self._data)

    def require_whole(self) -> None:
        """Raise a WireError unless the bytes are exactly one message."""
        if extra := len(self._data) - self._format.locate(self._data)[1]:
            raise WireError(f"is garbled: it has {extra} bytes too many", self._format.name)

    @cached_property
    def _places(self) -> dict[str, Place]:
        return self._format.locate(self._data, self._start)[0]


def items_of(kind: type[Message]) -> list[Item]:
    return [item for base in reversed(kind.__mro__) for item in vars(base).values() if isinstance(item, Item)]


def named_items(kind: type[Message]) -> list[Item]:
    """The fields, and then the arrays."""
    return sorted((item for item in items_of(kind) if item.name[0] != "_"), key=lambda item: item.ndim > 0)


def kernel_view(kind: type[Kind], with_arrays: bool = True) -> type[Kind]:
    """The record in which kernels see a message. Without its arrays, it is the header that they write."""
    hints = [
        (item.name, Annotated[Any, item.dtype.replace(SLOTS, "int64"), item.ndim] if item.ndim else int)
        for item in named_items(kind)
        if with_arrays or not item.ndim
    ]
    return NamedTuple(f"{kind.__name__}{'View' if with_arrays else 'Header'}", hints)  # type: ignore[return-value]


class Format:
    """A kind of message under one config."""

    def __init__(self, kind: type[Message], constants: Mapping[str, int], slot_dtype: str = "int64") -> None:
        self.kind, self.constants, self._slot_dtype = kind, constants, slot_dtype
        self.dtypes = {item: np.dtype(item.dtype.replace(SLOTS, slot_dtype)) for item in items_of(kind)}
        # The items up to the first whose shape depends on a field always lie at the same place.
        self.fixed: dict[str, Place] = {}
        with suppress(NameError):
            for item, offset, shape, _ in self._lay_out(dict(constants)):
                self.fixed[item.name] = offset, shape

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans can be pickled, but the compiled expressions of their shapes cannot."""
        return Format, (self.kind, self.constants, self._slot_dtype)

    def shapes(self, **fields: int) -> dict[Item, tuple[int, ...]]:
        return {item: shape for item, _, shape, _ in self._lay_out({**self.constants, **fields})}

    def size(self, **fields: int) -> int:
        return max(end for *_, end in self._lay_out({**self.constants, **fields}))

    def pack(self, **values: Any) -> bytearray:
        """The message that has these fields and arrays."""
        data = bytearray(self.size(**values))
        for item, offset, shape, _ in self._lay_out({**self.constants, **values}):
            value = item.number if isinstance(item, Tag) else values[item.name]
            np.ndarray(shape, self.dtypes[item], data, offset)[...] = value
        return data

    def locate(self, data: bytearray, start: int = 0) -> tuple[dict[str, Place], int]:
        """Where each item lies, and where the message ends. The bytes need not be trusted."""
        values, places, end = dict(self.constants), {}, 0
        for item, offset, shape, end in self._lay_out(values):
            if start + end > len(data):
                raise WireError(f"is short: it has {len(data)} bytes and needs at least {start + end}", self.name)
            if isinstance(item, Field):
                (values[item.name],) = item.unpack_from(data, start + offset)
                if isinstance(item, Tag) and values[item.name] != item.number:
                    raise WireError("is garbled: its tag is wrong", self.name)
            places[item.name] = offset, shape
        return places, start + end

    @property
    def name(self) -> str:
        return self.kind.__name__.lower()

    def _lay_out(self, values: dict[str, int]) -> Iterator[tuple[Item, int, tuple[int, ...], int]]:
        """Each item with its offset, shape and end. The caller may add to `values` on the way."""
        end = 0
        for item, dtype in self.dtypes.items():
            shape = eval(item.code, _SHAPE_FUNCTIONS, values) if item.ndim else ()
            offset = end + -end % dtype.itemsize
            end = offset + dtype.itemsize * math.prod(shape)
            yield item, offset, shape, end
