"""What a user can say about how a trace is read."""

import math
import re
from typing import NamedTuple

from slotwise.analysis.traces.formats import FORMATS, Format
from slotwise.planner.errors import ConfigError, brief

UNITS = {"s": (1.0, "seconds"), "ms": (1e-3, "milliseconds"), "us": (1e-6, "microseconds"), "ns": (1e-9, "nanoseconds")}
_SPAN = re.compile(r"(\d{1,12}(?:\.\d+)?)\s*(s|m|min|h|d|)")
_SPAN_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LEAST_RATE, _MOST_RATE = 1e-6, 1e6


class Reading(NamedTuple):
    formats: tuple[Format, ...] = FORMATS
    unit: str | None = None
    request_rate: float | None = None  # Takes the place of the file's times.
    start_s: float = 0  # From the first request.
    duration_s: float = math.inf


DEFAULT_READING = Reading()


def read_options(
    columns: str | None, unit: str | None, request_rate: float | None, start: str | None, duration: str | None
) -> Reading:
    if unit is not None and unit not in UNITS:
        raise ConfigError(f"must be one of {', '.join(UNITS)}, not {brief(unit)}", "--time-unit")
    if request_rate is not None and not _LEAST_RATE <= request_rate <= _MOST_RATE:
        raise ConfigError(f"must be from {_LEAST_RATE:g} to {_MOST_RATE:g}, not {request_rate:g}", "--request-rate")
    stretch = _seconds(start, "--start") if start else 0, _seconds(duration, "--duration") if duration else math.inf
    return Reading(FORMATS if columns is None else (_format_of(columns),), unit, request_rate, *stretch)


def _format_of(columns: str) -> Format:
    names = [name.strip() for name in columns.split(",")]
    if not 2 <= len(names) <= 4 or not all(names):
        problem = "must be TIME,PROMPT,OUTPUT, perhaps followed by ,HASH_IDS, or PROMPT,OUTPUT without times"
        raise ConfigError(f"{brief(columns)} {problem}", "--columns")
    if len(names) == 2:
        return Format("a table", None, names[0], names[1])
    return Format("a table", names[0], names[1], names[2], None, hashes=names[3] if len(names) == 4 else None)


def _seconds(text: str, flag: str) -> float:
    if not (match := _SPAN.fullmatch(text.strip().lower())):
        raise ConfigError(f"{brief(text)} is not a length of time, such as 90s, 30m, 2h or 1d", flag)
    return float(match[1]) * _SPAN_SECONDS[match[2]]
