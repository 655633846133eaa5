"""A folder of recordings that never outgrows its bound: the oldest files make way."""

import errno
import fcntl
import io
import os
import re
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

# Only these are ever deleted.
_NAME = re.compile(r"slotwise-\d{8}T\d{6}\.\d{6}Z-worker\d+\.jsonl")
_FILES_IN_THE_BOUND = 16
_MAX_FILE_BYTES = 2**26


def lock_folder(path: Path) -> io.FileIO:
    """Held until the file is closed, or its process ends. Raises BlockingIOError if another holds it."""
    file = io.FileIO(path / ".slotwise.lock", "a", opener=partial(os.open, mode=0o600))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


class RecordFolder:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._file_bytes = min(max_bytes // _FILES_IN_THE_BOUND, _MAX_FILE_BYTES)
        self._sizes: dict[Path, int] = {}  # Oldest first.
        self._total = 0
        self._open: dict[Path, io.FileIO] = {}

    def create(self, worker_id: int, data: bytes) -> Path:
        """Raises OSError, as `append` does."""
        now = datetime.now(timezone.utc)
        path = self._path / f"slotwise-{now:%Y%m%dT%H%M%S.%f}Z-worker{worker_id}.jsonl"
        if len(data) > self._max_bytes:
            raise OSError(errno.EFBIG, "one step with its header is larger than --record-bytes")
        self._path.mkdir(parents=True, exist_ok=True)  # It may have been cleared away.
        if not self._sizes:
            self._take_stock()
        self._make_room(len(data))
        self._open[path], self._sizes[path] = io.FileIO(path, "x", opener=partial(os.open, mode=0o600)), 0
        self._write(path, data)
        return path

    def append(self, path: Path, data: bytes) -> bool:
        """False if the file is full or gone, so that the caller must start another."""
        file = self._open.get(path)
        if file and self._sizes[path] + len(data) <= self._file_bytes and os.fstat(file.fileno()).st_nlink:
            self._make_room(len(data))
            if path in self._open:
                self._write(path, data)
                return True
        self.close(path)
        return False

    def close(self, path: Path) -> None:
        if file := self._open.pop(path, None):
            with suppress(OSError):
                file.close()

    def _take_stock(self) -> None:
        """Of what earlier runs wrote, and any recorder that has died in this one."""
        paths = sorted(each for each in self._path.iterdir() if _NAME.fullmatch(each.name) and each.is_file())
        self._sizes = {each: each.stat().st_size for each in paths}
        self._total = sum(self._sizes.values())

    def _write(self, path: Path, data: bytes) -> None:
        """Unbuffered, so that a kill loses no step that was counted as written."""
        file, size = self._open[path], self._sizes[path]
        try:
            if file.write(data) != len(data):
                raise OSError(errno.ENOSPC, "the disk is full")
        except OSError:
            with suppress(OSError):
                file.truncate(size)
            self.close(path)
            if not size:
                self._delete(path)
            raise
        self._sizes[path] += len(data)
        self._total += len(data)

    def _make_room(self, num_bytes: int) -> None:
        while self._total + num_bytes > self._max_bytes:
            self._delete(next(iter(self._sizes)))

    def _delete(self, path: Path) -> None:
        self.close(path)
        path.unlink(missing_ok=True)
        self._total -= self._sizes.pop(path)
