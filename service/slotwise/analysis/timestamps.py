"""A column of times as seconds."""

import re
from datetime import datetime, timezone

from dateutil import parser

from slotwise.analysis.files import Line
from slotwise.planner.errors import FileError, brief

_DAY_AND_MONTH = re.compile(r"(\d\d?)[./-](\d\d?)[./-]\d")
_TIME_OF_DAY = re.compile(r"\d:\d\d|T\d{6}")
_NUMBER = re.compile(r"\d{1,12}([.,]\d+)?")
_MAYBE_THOUSANDS = re.compile(r"\d{1,3}|[1-9]\d{0,2}[.,]\d{3}")
_NO_DATE = datetime(1, 1, 1)


def seconds_from_dates(cells: list[Line], column: str) -> list[float]:
    """Seconds since the first cell. A time without a zone counts as UTC."""
    day_first = _day_comes_first(cells, column)
    moments = [_moment(number, text, day_first, column) for number, text in cells]
    return [(moment - moments[0]).total_seconds() for moment in moments]


def seconds_from_numbers(cells: list[Line], column: str) -> list[float]:
    for number, text in cells:
        if not _NUMBER.fullmatch(text):
            raise FileError(f"{column}: {brief(text)} is not a number of seconds in plain digits, such as 45.5", number)
    if all(_MAYBE_THOUSANDS.fullmatch(text) for _, text in cells):
        for number, text in (cell for cell in cells if not cell[1].isdigit()):
            problem = f"in {brief(text)} the mark may stand for decimals or for thousands; write 1234 or 1.2340"
            raise FileError(f"{column}: {problem}", number)
    return [float(text.replace(",", ".")) for _, text in cells]


def _moment(number: int, text: str, day_first: bool, column: str) -> datetime:
    try:
        moment = parser.parse(text, default=_NO_DATE, dayfirst=day_first and bool(_DAY_AND_MONTH.match(text)))
        moment.utcoffset()  # Fails on an impossible zone.
    except (ValueError, ArithmeticError):
        moment = _NO_DATE
    if moment.year == _NO_DATE.year or not _TIME_OF_DAY.search(text):
        raise FileError(f"{column}: {brief(text)} is not a date with a time, such as 2023-11-16 18:15:46.68", number)
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _day_comes_first(cells: list[Line], column: str) -> bool:
    """One answer for the whole column. Only gaps between times matter, so a single date is never ambiguous."""
    dates = {(int(m[1]), int(m[2])): (number, text) for number, text in cells if (m := _DAY_AND_MONTH.match(text))}
    day_first, month_first = any(first > 12 for first, _ in dates), any(second > 12 for _, second in dates)
    if len(dates) > 1 and day_first == month_first:
        number, text = min(dates.values())
        raise FileError(f"{column}: in {brief(text)} the day or the month may come first; write YYYY-MM-DD", number)
    return day_first
