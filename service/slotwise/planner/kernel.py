"""How kernels are compiled.

Kernels allocate nothing: callers pass outputs and scratch space in. That lets Numba drop its reference
counting, which otherwise costs more than the loops do. The loop over requests goes innermost, since a loop that
runs once or twice, as one over KV groups does, spends most of its time starting.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Fields = tuple[Any, ...]  # A named tuple's, on their way into an entry point.

_OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False, "no_cfunc_wrapper": True}


@cache
def _digest(*folders: Path) -> str:
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def kernel(function: Function) -> Function:
    """Compiled into its callers, with no bounds checks: it may index only with what the check stage has passed."""
    return cast(Function, register_jitable(boundscheck=False, **_OPTIONS)(function))


def guarded_kernel(function: Function) -> Function:
    """With bounds checks, for code that runs in a worker on the sidecar's word."""
    return cast(Function, register_jitable(boundscheck=True, **_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compiled code that Python calls. Pass it plain tuples: Numba takes a named one several times more slowly."""
    # Numba's cache would not notice a change in a kernel or constant from another file, so the name covers them all.
    planner, own = Path(__file__).parent, Path(function.__code__.co_filename).parent
    function.__qualname__ += f"_{_digest(planner) if own.is_relative_to(planner) else _digest(planner, own)}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    # With no folder to write to, as under a read-only root, each start compiles. A worker must not fail for that.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)
