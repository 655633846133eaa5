"""The machine code of the primitives in `kernel.py`."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable
from numba.np.arrayobj import populate_array

from slotwise.planner import kernel

_WORD, _BYTE = ir.IntType(64), ir.IntType(8)


def numba_type(hint: Any) -> Any:
    if hasattr(hint, "__metadata__"):
        dtype, ndim = hint.__metadata__
        return types.Array(from_dtype(np.dtype(dtype)), ndim, "C")
    if issubclass(hint, tuple):
        return types.BaseTuple.from_types([*map(numba_type, hint.__annotations__.values())], hint)
    return {int: types.int64, bool: types.boolean, bytearray: types.ByteArray(types.uint8, 1, "C")}[hint]


def _primitive(function: Any, typer: Callable[..., Any]) -> Callable[[Any], None]:
    """`typer` gives the result's type from the arguments' types. Integer arguments arrive as words."""
    type_callable(function)(lambda _: typer)

    def register(generate: Any) -> None:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            result = generate(context, builder, signature, *(_as_words(context, builder, *each) for each in pairs))
            return context.get_dummy_value() if result is None else result

        lower_builtin(function, types.VarArg(types.Any))(lower)

    return register


def _as_words(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return [_as_words(context, builder, builder.extract_value(value, at), each) for at, each in enumerate(kind)]
    return context.cast(builder, value, kind, types.int64) if isinstance(kind, types.Integer | types.Boolean) else value


def _word_at(builder: Any, address: Any, index: int) -> Any:
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [_WORD(index)])


def _array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
    strides = [_WORD(context.get_abi_sizeof(item))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    populate_array(array, builder.inttoptr(address, item.as_pointer()), shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


@_primitive(kernel.view, lambda kind, address: numba_type(kind.instance_class))
def _view(context: Any, builder: Any, signature: Any, _: Any, address: Any) -> Any:
    words = (builder.load(_word_at(builder, address, index)) for index in count())

    def read(kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, [*map(read, kind)])
        if isinstance(kind, types.Array):
            return _array(context, builder, kind, next(words), [next(words) for _ in range(kind.ndim)])
        return context.cast(builder, next(words), types.int64, kind)

    return read(signature.return_type)


@_primitive(kernel.store, lambda numbers, address: types.none)
def _store(context: Any, builder: Any, signature: Any, numbers: list[Any], address: Any) -> None:
    for index, number in enumerate(numbers):
        builder.store(number, _word_at(builder, address, index))


@_primitive(kernel.address_of, lambda buffer: types.int64)
def _address_of(context: Any, builder: Any, signature: Any, buffer: Any) -> Any:
    return builder.ptrtoint(context.make_array(signature.args[0])(context, builder, buffer).data, _WORD)


@_primitive(kernel.array_at, lambda address, length, dtype: types.Array(dtype.dtype, 1, "C"))
def _array_at(context: Any, builder: Any, signature: Any, address: Any, length: Any, _: Any) -> Any:
    return _array(context, builder, signature.return_type, address, [length])


@_primitive(kernel.copy_bytes, lambda target, source, count: types.none)
def _copy_bytes(context: Any, builder: Any, signature: Any, target: Any, source: Any, num_bytes: Any) -> None:
    pointers = (builder.inttoptr(each, _BYTE.as_pointer()) for each in (target, source))
    cgutils.raw_memcpy(builder, *pointers, num_bytes, 1)


@_primitive(kernel.call_at, lambda address, arguments: types.int64)
def _call_at(context: Any, builder: Any, signature: Any, address: Any, arguments: list[Any]) -> Any:
    function = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, function.as_pointer()), arguments)
