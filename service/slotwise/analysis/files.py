"""Users' files as numbered lines of text."""

import codecs
import gzip
import json
import logging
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
    # This decoder leaves out a last character that is cut short.
    return codecs.getincrementaldecoder(json.detect_encoding(data))("backslashreplace").decode(data)


def read_lines(path: Path) -> list[Line]:
    return numbered_lines(read_text(path), path)


def numbered_lines(text: str, source: object | None) -> list[Line]:
    """The lines that are not blank. A last line of JSON that is cut short is dropped, with a warning if `source`."""
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        raise FileError("is empty")
    # With no whole step before it there is nothing to keep, and it is more likely a slip in a file written by hand.
    if len(filled) > 2 and is_cut_short(lines[-1]):
        filled.pop()
        if source is not None:
            logging.getLogger(__name__).warning("%s: line %d is cut short, and is left out", source, len(lines))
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
    return json_object(read_text(path))


def json_object(text: str) -> dict[str, Any]:
    try:
        value = parse_json(text)
    except InputError as error:
        raise FileError(error) from None
    if not isinstance(value, dict):
        raise FileError("must hold one JSON object")
    return value


def is_cut_short(line: str) -> bool:
    """As the last line is while a sidecar writes it, or after one was killed. Any other fault is the user's to see."""
    try:
        parse_json(line)
    except InputError as error:
        return line.startswith("{") and "EOF while parsing" in error.problem
    return False
