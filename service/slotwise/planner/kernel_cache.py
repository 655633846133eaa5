"""Numba's cache of compiled code, made safe: what is damaged is compiled again, and a full disk is no error."""

import logging
import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core import caching, serialize

logger = logging.getLogger(__name__)


class _Checksummed(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Numba by itself would run machine code whose bytes have changed on disk."""

    def reduce(self, result: Any) -> tuple[int, bytes]:
        data = serialize.dumps(super().reduce(result))
        return zlib.crc32(data), data

    def rebuild(self, context: Any, payload: tuple[int, bytes]) -> Any:
        checksum, data = payload
        if zlib.crc32(data) != checksum:
            raise ValueError("wrong checksum")
        return super().rebuild(context, pickle.loads(data))


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Raises RuntimeError if there is no folder to write to."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception as error:  # Unpickling damaged bytes can raise anything.
            logger.warning("the kernel cache is damaged, so %s is compiled again: %r", self._py_func.__name__, error)
            with suppress(OSError):
                self.flush()  # Saving reads the index, which may be the damaged file.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except Exception as error:  # The disk is full, or a damaged index could not be replaced.
            problem = "%s cannot be cached, so every start compiles it; make room or set NUMBA_CACHE_DIR: %r"
            logger.warning(problem, self._py_func.__name__, error)
