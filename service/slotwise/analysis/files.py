"""Users' files as numbered lines of text, read as they are needed."""

import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from slotwise.planner.errors import FileError, InputError
from slotwise.wire.plain import parse_json

MAX_LINES, MAX_LINE_LENGTH, MAX_TEXT_LENGTH = 2**26, 2**28, 2**27
# Parsed, an empty object or list takes twenty times its size, so the length alone bounds too little.
MAX_OBJECTS, MAX_LISTS = 2**18, 2**23
_MAX_PIPED_BYTES = 2**30
_PIECE_LENGTH = 2**16
_GZIP_MAGIC = b"\x1f\x8b"

Line = tuple[int, str]


class Lines:
    """The lines that are not blank, of a file in any Unicode encoding, gzipped or not. Each iteration reads it anew."""

    def __init__(self, source: Path | bytes, name: object | None = None) -> None:
        """A last line of JSON that is cut short is dropped, with one warning if the file has a `name`."""
        self._source, self._name = source, name
        self._raw: Any = None
        if isinstance(source, Path) and not source.is_file():  # A pipe can be read only once.
            with _reading(), source.open("rb") as pipe:
                self._source = pipe.read(_MAX_PIPED_BYTES + 1)
            if len(self._source) > _MAX_PIPED_BYTES:
                raise FileError(f"is above the limit of {_MAX_PIPED_BYTES} bytes for a pipe; save it as a file")

    def __iter__(self) -> Iterator[Line]:
        num_filled = 0
        with self._opened() as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""), 1):
                if number > MAX_LINES or len(line) > MAX_LINE_LENGTH:
                    raise FileError(f"is past the limit of {MAX_LINES} lines of {MAX_LINE_LENGTH} characters", number)
                if line.isspace():
                    continue
                # With no whole step before it there is nothing to keep, and it is more likely a slip of the hand.
                if num_filled > 1 and line[-1] != "\n" and is_cut_short(line):
                    return self._warn_of_cut(number)
                num_filled += 1
                yield number, line.rstrip("\n")
        if not num_filled:
            raise FileError("is empty")

    def pieces(self, max_line_length: int) -> Iterator[str]:
        """All of the text, blank lines too, cut at the ends of lines. That is quicker than one line at a time."""
        with self._opened() as text:
            while piece := text.read(_PIECE_LENGTH):
                if len(rest := text.readline(max_line_length + 1)) > max_line_length:
                    raise FileError(f"has a line past the limit of {max_line_length} characters")
                yield piece + rest

    @property
    def num_bytes(self) -> int:
        with _reading():
            return self._source.stat().st_size if isinstance(self._source, Path) else len(self._source)

    @property
    def num_bytes_read(self) -> int:
        """By the iteration that began last."""
        return self._raw.tell() if self._raw and not self._raw.closed else self.num_bytes

    def head(self, length: int) -> str:
        with self._opened() as text:
            return text.read(length)

    def text(self) -> str:
        if len(text := self.head(MAX_TEXT_LENGTH + 1)) > MAX_TEXT_LENGTH:
            raise FileError(f"is above the limit of {MAX_TEXT_LENGTH} characters")
        return text

    def _warn_of_cut(self, number: int) -> None:
        if self._name is not None:
            logging.getLogger(__name__).warning("%s: line %d is cut short, and is left out", self._name, number)
            self._name = None

    @contextmanager
    def _opened(self) -> Iterator[io.TextIOWrapper]:
        source = self._source
        with (
            _reading(),
            source.open("rb") if isinstance(source, Path) else io.BufferedReader(io.BytesIO(source)) as raw,
        ):
            self._raw = raw
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "backslashreplace") as text:
                yield text


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_lines(path: Path) -> Lines:
    return Lines(path, path)


def read_text(path: Path) -> str:
    return Lines(path).text()


def _parsed(text: str) -> Any:
    if len(text) > MAX_OBJECTS and (text.count("{") > MAX_OBJECTS or text.count("[") > MAX_LISTS):
        raise InputError(f"opens more than the limit of {MAX_OBJECTS} objects or {MAX_LISTS} lists")
    return parse_json(text, allow_inf_nan=True)  # Python writes those, as for the rate of a benchmark.


def json_objects(lines: Iterable[Line]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in lines:
        try:
            value = _parsed(line)
        except InputError as error:
            problem = error.problem.replace("at line 1 column", "at column")
            raise FileError(f"{problem}; each line must be one JSON object, in UTF-8", number) from None
        if not isinstance(value, dict):
            raise FileError("is not a JSON object; the file must have one object on each line", number)
        yield number, value


def json_value(text: str) -> Any:
    try:
        return _parsed(text)
    except InputError as error:
        raise FileError(error) from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_value(text), dict):
        raise FileError("must hold one JSON object")
    return value


def is_cut_short(line: str) -> bool:
    """As the last line is while a sidecar writes it, or after one was killed. Any other fault is the user's to see."""
    try:
        _parsed(line)
    except InputError as error:
        # A cut inside a character leaves an escaped byte at the end.
        return line.startswith("{") and ("EOF while parsing" in error.problem or line[-4:-2] == "\\x")
    return False
