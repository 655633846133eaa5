"""How kernels are compiled.

Kernels allocate nothing: callers pass outputs and scratch space in. That lets Numba drop its reference
counting, which otherwise costs more than the loops do. The loop over requests goes innermost, since a loop that
runs once or twice, as one over KV groups does, spends most of its time starting.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Fields = tuple[Any, ...]  # A named tuple's, on their way into an entry point.

_OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False, "no_cfunc_wrapper": True}
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def kernel(function: Function) -> Function:
    """Compiled into its callers, with no bounds checks: it may index only with what the check stage has passed."""
    return cast(Function, register_jitable(boundscheck=False, **_OPTIONS)(function))


def guarded_kernel(function: Function) -> Function:
    """With bounds checks, for code that runs in a worker on the sidecar's word."""
    return cast(Function, register_jitable(boundscheck=True, **_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compiled code that Python calls. Pass it plain tuples: Numba takes a named one several times more slowly."""
    # Numba's cache would not notice a change in a kernel or constant from another file, so the name covers them all.
    function.__qualname__ += f"_{_SOURCES.hexdigest()[:12]}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    # With no folder to write to, as under a read-only root, each start compiles. A worker must not fail for that.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)
