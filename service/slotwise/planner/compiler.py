"""Compiling an entry point with the kernels that it calls, or loading it from Numba's cache."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, cast

from slotwise.planner.kernel import Function

logger = logging.getLogger(__name__)

_OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False}


def compiled(entry: Function, releases_gil: bool = False) -> Function:
    """For Python to call, with the ints, bools and bytearrays that `entry` is annotated with."""
    return cast(Function, _compile(entry, "njit", nogil=releases_gil, no_cfunc_wrapper=True))


def compiled_address(entry: Callable[..., int]) -> int:
    """For compiled code to call with `call_at`. The function returns 0 if it raises."""
    return int(_compile(entry, "cfunc").address)


@cache
def _compile(entry: Any, decorator: str, **options: Any) -> Any:
    import numba

    from slotwise.planner import lowering

    # Numba's cache would not notice a change in another file, so the entry's name covers all that it uses.
    used = [Path(lowering.__file__).read_text(), *_uses(entry, set())]
    entry.__qualname__ = f"{entry.__name__}_{hashlib.sha256(repr(used).encode()).hexdigest()[:12]}"
    arguments = tuple(lowering.numba_type(hint) for name, hint in entry.__annotations__.items() if name != "return")
    signature = numba.int64(*arguments) if decorator == "cfunc" else arguments
    decorate = partial(getattr(numba, decorator), signature, **options, **_OPTIONS)
    try:
        return decorate(cache=True)(entry)
    except RuntimeError:  # There is no folder to write to, as under a read-only root, so each start compiles.
        pass
    except numba.core.errors.NumbaError:
        raise
    except Exception as error:  # A full disk raises OSError, and a damaged file whatever unpickling it does.
        problem = "the kernel cache cannot be used, so %s is compiled without it; empty it or set NUMBA_CACHE_DIR: %r"
        logger.warning(problem, entry.__name__, error)
    return decorate()(entry)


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
