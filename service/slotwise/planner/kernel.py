"""How kernels are compiled.

Kernels allocate nothing: callers pass outputs and scratch space in. That lets Numba drop its reference
counting, which otherwise costs more than the loops do.

Numba's cache notices a change only in a kernel's own file. So no kernel calls one in another file, and
whoever changes a constant that a kernel imports must also touch that kernel's file.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "_nrt": False}


def kernel(function: Function) -> Function:
    """No bounds checks: a kernel may index only with values that the check stage has passed."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def guarded_kernel(function: Function) -> Function:
    """With bounds checks, for code that runs in a worker on the sidecar's word."""
    return cast(Function, numba.njit(boundscheck=True, **_OPTIONS)(function))
