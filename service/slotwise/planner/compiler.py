"""Compiling an entry point with the kernels that it calls, or loading it from Numba's cache."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, cast

from slotwise.planner.kernel import Function

_OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False}


def compiled(entry: Function, releases_gil: bool = False) -> Function:
    """For Python to call, with the ints, bools and bytearrays that `entry` is annotated with."""
    return cast(Function, _dispatcher(entry, releases_gil))


def compiled_address(entry: Callable[..., int]) -> int:
    """For compiled code to call with `call_at`. The function returns 0 if it raises."""
    return int(_callback(entry).address)


@cache
def _dispatcher(entry: Any, releases_gil: bool) -> Any:
    import numba

    arguments = _prepare(entry)
    dispatcher = _with_cache(numba.njit(nogil=releases_gil, no_cfunc_wrapper=True, **_OPTIONS)(entry), entry)
    dispatcher.compile(arguments)
    dispatcher.disable_compile()
    return dispatcher


@cache  # Which also keeps the code at that address alive.
def _callback(entry: Any) -> Any:
    from numba import int64
    from numba.core.ccallback import CFunc

    arguments = _prepare(entry)
    callback = _with_cache(CFunc(entry, (arguments, int64), locals={}, options=dict(_OPTIONS)), entry)
    callback.compile()
    return callback


def _prepare(entry: Any) -> tuple[Any, ...]:
    """Name an entry for the cache, and return the types of its arguments."""
    from slotwise.planner import lowering

    # Numba's cache would not notice a change in another file, so the entry's name covers all that it uses.
    used = [Path(lowering.__file__).read_text(), *_uses(entry, set())]
    entry.__qualname__ = f"{entry.__name__}_{hashlib.sha256(repr(used).encode()).hexdigest()[:12]}"
    return tuple(lowering.numba_type(hint) for name, hint in entry.__annotations__.items() if name != "return")


def _with_cache(uncompiled: Any, entry: Any) -> Any:
    from slotwise.planner.kernel_cache import KernelCache

    with suppress(RuntimeError):  # There is no folder to write to, as under a read-only root, so each start compiles.
        uncompiled._cache = KernelCache(entry)  # Numba's `cache=True` takes no class.
    return uncompiled


def _uses(function: Any, seen: set[Any]) -> Iterator[object]:
    """The code of a function and of the kernels below it, and their constants. Makes those kernels known to Numba."""
    code, names = function.__code__, function.__code__.co_names
    yield code.co_code, code.co_consts, names, code.co_varnames
    values = [function.__globals__.get(name) for name in names]
    modules = [each for each in values if isinstance(each, ModuleType) and each.__name__.startswith("slotwise.")]
    value: Any
    for value in (*values, *(getattr(module, name, None) for module in modules for name in names)):
        if isinstance(value, int | float | tuple):
            yield value
        elif isinstance(value, type) and issubclass(value, tuple):
            yield _fields(value)
        elif isinstance(value, FunctionType) and "boundscheck" in vars(value) and value not in seen:
            seen.add(value)
            _register(value)
            yield vars(value)["boundscheck"], *_uses(value, seen)


def _fields(hint: Any) -> object:
    if isinstance(hint, type) and issubclass(hint, tuple):
        return [(name, _fields(each)) for name, each in hint.__annotations__.items()]
    return getattr(hint, "__metadata__", None) or hint.__name__


@cache
def _register(function: Any) -> None:
    from numba.extending import register_jitable

    register_jitable(boundscheck=function.boundscheck, no_cfunc_wrapper=True, **_OPTIONS)(function)
