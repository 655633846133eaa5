"""Counts of tokens and times, as people write them."""

import math
import re
from array import array
from collections.abc import Sequence
from datetime import datetime, timezone
from decimal import Decimal
from functools import lru_cache
from operator import add

import numpy as np
from dateutil import parser

from slotwise.planner.errors import FileError, brief
from slotwise.planner.limits import INT32_MAX

_COUNT = re.compile(
    r"""(\d{1,12}(?:[.,]00?)? | \d(?:[.,]\d{1,24})?[eE]\+?\d\d?)  # 374, 374.00 or 3.74e+02
    | (?!\d{1,3}[.,]000$)                                         # Not 1.000, which may be one or a thousand,
      ([1-9]\d{0,2}(?:[.,'\s]\d{3}){1,3})                         # but 1,313 or 1 313.
    """,
    re.VERBOSE,
)
_NUMBER = re.compile(r"\s*[+-]?(?:\d{1,20}(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d\d?)?\s*")
_ROUNDED = re.compile(r"\s*\d(?:[.,](\d+))?E\+(\d\d)\s*")  # As a spreadsheet shows a number that is too long.
_MAYBE_THOUSANDS = re.compile(r"\s*(?:\d{1,3}|[1-9]\d{0,2}([.,])\d{3})\s*")
# For each line: the text before a time's seconds, the seconds if it has any, and the text after them.
_SECONDS = re.compile(r"([^:\n]*(?::\d\d?)?)(?::([0-6]?\d(?:[.,]\d+)?))?(.*)\n")
_DAY_AND_MONTH = re.compile(r"\s*(\d\d?)[./-](\d\d?)[./-]\d")
_TIME_OF_DAY = re.compile(r"\d:\d\d|T\d{6}")
_NO_DATE = datetime(1, 1, 1)
_MAX_MINUTES = 2**20
_CHUNK = 2**20


def counts_of(cells: Sequence[str], lines: Sequence[int], column: str, least: int) -> list[int]:
    counts = [*map(_count, cells)]
    if min(counts) < least:
        at = next(at for at, count in enumerate(counts) if count < least)
        raise _refusal(column, f"{{}} must be a whole number of at least {least}", cells[at], lines[at])
    return counts


def _refusal(column: str, problem: str, cell: str, line: int) -> FileError:
    return FileError(f"{column}: {problem.format(brief(cell)) if cell.strip() else 'is required'}", line or None)


@lru_cache(maxsize=2**17)
def _count(text: str) -> int:
    """-1 for anything else."""
    if not (match := _COUNT.fullmatch(text.strip())):
        return -1
    value = Decimal(match[1].replace(",", ".") if match[1] else re.sub(r"\D", "", match[2]))
    return int(value) if value <= INT32_MAX and value == int(value) else -1


def is_date(cell: str) -> bool:
    """By its looks. It may still be refused."""
    return bool(re.search(r"\d[:/T-]\d|\d\.\d+\.\d", cell))


class Numbers:
    """A column of numbers, read a part at a time. If it `may_lack` some, those are NaN."""

    def __init__(self, column: str, has_decimal_points: bool, may_lack: bool = False) -> None:
        self._column, self._has_decimal_points, self._may_lack = column, has_decimal_points, may_lack
        self._values = array("d")
        self._is_settled = False  # Some cell has shown that a mark stands for decimals.
        self._doubt: FileError | None = None

    def extend(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        for cell, line in zip(cells, lines, strict=True):
            if not cell and self._may_lack:
                self._values.append(math.nan)
                continue
            if not _NUMBER.fullmatch(cell):
                raise _refusal(self._column, "{} is not a number, such as 45.5", cell, line)
            if "E" in cell and (match := _ROUNDED.fullmatch(cell)) and int(match[2]) - len(match[1] or "") > 3:
                raise _refusal(self._column, "{} has lost digits, as in a spreadsheet", cell, line)
            if not self._is_settled:
                self._settle(cell, line)
            self._values.append(float(cell.replace(",", ".")))

    def values(self) -> np.ndarray:
        if self._doubt and not self._is_settled:
            raise self._doubt
        return np.frombuffer(self._values)

    def _settle(self, text: str, line: int) -> None:
        match = _MAYBE_THOUSANDS.fullmatch(text)
        self._is_settled = not match or (match[1] == "." and self._has_decimal_points)
        if match and match[1] and not self._doubt:
            problem = "in {} the mark may stand for decimals or for thousands; write 1234 or 1.2340"
            self._doubt = _refusal(self._column, problem, text, line)


class Dates:
    """A column of dates with times, read a part at a time. Parsing is slow, so each minute is parsed only once."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._seconds, self._minutes = array("d"), array("i")
        self._places: dict[str, int] = {}  # Of each minute's text, in `_examples`.
        self._examples: list[tuple[str, int]] = []  # A cell with that minute, and its line.

    def extend(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if len(parts := _SECONDS.findall("\n".join(cells) + "\n")) != len(cells):
            raise _refusal(
                self._column, "{} has several lines", *next(x for x in zip(cells, lines, strict=True) if "\n" in x[0])
            )
        before, seconds, after = zip(*parts, strict=True)
        minutes = [*map(add, before, after)]
        for minute in dict.fromkeys(minutes):
            if minute not in self._places:
                self._places[minute] = len(self._examples)
                self._examples.append((cells[at := minutes.index(minute)], lines[at]))
        if len(self._places) > _MAX_MINUTES:
            raise FileError(f"{self._column}: has more than the limit of {_MAX_MINUTES} different minutes", lines[-1])
        self._minutes.fromlist([*map(self._places.__getitem__, minutes)])
        # The leading 0 is for a time that has no seconds.
        self._seconds.fromlist([*map(float, ("0" + " 0".join(seconds)).replace(",", ".").split())])

    def values(self) -> np.ndarray:
        """In seconds from the earliest minute. A time without a zone counts as UTC."""
        day_first = self._day_comes_first()
        starts = np.array([self._unix_time(minute, day_first) for minute in self._places])
        starts -= starts.min()
        seconds, minutes = np.frombuffer(self._seconds), np.frombuffer(self._minutes, np.int32)
        for at in range(0, len(seconds), _CHUNK):  # All at once would take another copy of the column.
            seconds[at : at + _CHUNK] += starts[minutes[at : at + _CHUNK]]
        self._minutes = array("i")
        return seconds

    def _unix_time(self, minute: str, day_first: bool) -> float:
        try:
            moment = parser.parse(minute, default=_NO_DATE, dayfirst=day_first and bool(_DAY_AND_MONTH.match(minute)))
            moment.utcoffset()  # Fails on an impossible zone.
        except (ValueError, ArithmeticError):
            moment = _NO_DATE
        if moment.year == _NO_DATE.year or not _TIME_OF_DAY.search(minute):
            raise self._refusal(minute, "{} is not a date with a time, such as 2023-11-16 18:15:46.68")
        return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()

    def _day_comes_first(self) -> bool:
        """One answer for the whole column. Only gaps between times matter, so a single date is never ambiguous."""
        dated = {minute: (int(m[1]), int(m[2])) for minute in self._places if (m := _DAY_AND_MONTH.match(minute))}
        dates = set(dated.values())
        day_first, month_first = any(first > 12 for first, _ in dates), any(second > 12 for _, second in dates)
        if len(dates) > 1 and day_first == month_first:
            raise self._refusal(next(iter(dated)), "in {} the day or the month may come first; write YYYY-MM-DD")
        return day_first

    def _refusal(self, minute: str, problem: str) -> FileError:
        return _refusal(self._column, problem, *self._examples[self._places[minute]])
