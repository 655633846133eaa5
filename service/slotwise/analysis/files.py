"""Users' files as numbered lines of text."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from slotwise.planner.errors import FileError, InputError
from slotwise.wire.plain import parse_json

MAX_FILE_BYTES = 2**30
_GZIP_MAGIC = b"\x1f\x8b"

Line = tuple[int, str]


def read_text(path: Path) -> str:
    """The text of a file, gzipped or not, in any Unicode encoding."""
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            data = source.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise FileError(f"is above the limit of {MAX_FILE_BYTES} bytes")
    return data.decode(json.detect_encoding(data), errors="backslashreplace")


def read_lines(path: Path) -> list[Line]:
    """The lines that are not blank."""
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        raise FileError("is empty")
    return filled


def json_objects(lines: Iterable[Line]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in lines:
        try:
            value = parse_json(line)
        except InputError as error:
            problem = error.problem.replace("at line 1 column", "at column")
            raise FileError(f"{problem}; each line must be one JSON object, in UTF-8", number) from None
        if not isinstance(value, dict):
            raise FileError("is not a JSON object; the file must have one object on each line", number)
        yield number, value


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(read_text(path))
    except InputError as error:
        raise FileError(error) from None
    if not isinstance(value, dict):
        raise FileError("must hold one JSON object")
    return value
