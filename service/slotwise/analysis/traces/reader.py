"""From a trace's file to the requests that one simulated engine gets."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from slotwise.analysis.files import Lines
from slotwise.analysis.pace import DEFAULT_PACE, Pace
from slotwise.analysis.progress import showing_reading
from slotwise.analysis.traces import HASH_BLOCK_TOKENS, TraceRequest
from slotwise.analysis.traces.columns import Columns, read_columns
from slotwise.analysis.traces.formats import Format
from slotwise.analysis.traces.reading import DEFAULT_READING, UNITS, Reading
from slotwise.analysis.traces.sessions import join_turns, opens_a_session
from slotwise.analysis.traces.tables import open_table
from slotwise.planner.errors import FileError
from slotwise.views.charts import duration
from slotwise.views.render import counted

MAX_REQUESTS = 2**20  # To simulate. They take hours, and most of a gigabyte.
_UNIX_TIMES_S = 1.4e9, 2.2e9  # From 2014 to 2039.


class Trace(NamedTuple):
    requests: list[TraceRequest]
    summary: dict[str, Any]  # What was read, as a report has it.


def read_trace(
    lines: Lines, reading: Reading = DEFAULT_READING, pace: Pace = DEFAULT_PACE, limit: int | None = None
) -> Trace:
    table = open_table(lines, reading.formats)
    with showing_reading(lines) as on_batch:
        columns = read_columns(table, on_batch)
    block_tokens = columns.hash_block_tokens()
    arrivals_s, unit = _arrivals(table.format, columns, reading, pace, block_tokens)
    arrivals_s -= arrivals_s.min()

    order, span_s = np.argsort(arrivals_s, kind="stable"), float(arrivals_s.max())
    first, end = np.searchsorted(arrivals_s, [reading.start_s, reading.start_s + reading.duration_s], sorter=order)
    taken = order[first : end : pace.replicas][:limit]
    whole = f"it has {counted(len(order), 'request')} over {duration(span_s)}"
    if not len(taken):
        raise FileError(f"has no request in the stretch that --start and --duration pick; {whole}")
    if len(taken) > MAX_REQUESTS:
        raise FileError(f"{whole}, and at most {MAX_REQUESTS:,} are simulated; pick some with --start and --duration")

    requests = [
        TraceRequest(
            float(arrivals_s[at] - arrivals_s[taken[0]]) / pace.rate_scale,
            columns.prompts[at],
            columns.outputs[at],
            _chained(columns.hash_ids[at]) if columns.hash_ids else (),
            columns.lines[at] or None,
            block_tokens,
        )
        for at in taken.tolist()
    ]
    summary = {
        "format": table.format.name,
        "time_unit": unit,
        "requests": len(order),
        "failed": columns.num_failed,
        "seconds": span_s,
        "hash_block_tokens": block_tokens if any(columns.hash_ids) else None,
        "has_sessions": bool(columns.sessions),
        "taken": {"requests": len(requests), "start": float(arrivals_s[taken[0]]), "seconds": requests[-1].arrival_s},
    }
    return Trace(requests, summary)


def describe_trace(summary: dict[str, Any]) -> str:
    def pace_of(part: dict[str, Any]) -> str:
        rate = f", or {(part['requests'] - 1) / part['seconds']:,.2f} a second" if part["seconds"] else ""
        return f"{counted(part['requests'], 'request')} over {duration(part['seconds'])}{rate}"

    unit, taken = summary["time_unit"], summary["taken"]
    times = "made-up arrivals" if unit is None else "dates" if unit == "date" else f"times in {UNITS[unit][1]}"
    sentences = [f"Read {summary['format']}, with {times}: {pace_of(summary)}."]
    if summary["failed"]:
        sentences.append(f"Left out {counted(summary['failed'], 'request')} that failed.")
    if summary["has_sessions"]:
        sentences.append("Each prompt takes in its session's earlier turns; if the file's do already, use --columns.")
    elif summary["hash_block_tokens"]:
        sentences.append(f"A hash id stands for {counted(summary['hash_block_tokens'], 'token')}.")
    if (taken["requests"], taken["seconds"]) != (summary["requests"], summary["seconds"]):
        sentences.append(f"From {duration(taken['start'])} on, the engine gets {pace_of(taken)}.")
    return " ".join(sentences)


def _arrivals(
    found: Format, columns: Columns, reading: Reading, pace: Pace, block_tokens: int
) -> tuple[np.ndarray, str | None]:
    """In seconds and in the file's order, and the unit that the file had them in."""
    times, opens = columns.times, opens_a_session(columns)
    if reading.request_rate:
        unit, times = None, np.full(len(opens), np.nan)
        times[opens] = np.random.default_rng(0).exponential(1 / reading.request_rate, opens.sum()).cumsum()
    elif times is None or (columns.sessions and np.isnan(times[opens]).any()):
        lacking = f", as the column {found.time} is missing" if found.time else ""
        raise FileError(f"has no arrival times{lacking}; give --request-rate, in requests a second, to make some up")
    elif columns.has_dates:
        unit = "date"
    else:
        unit = reading.unit or _unit_of(found, times, bool(any(columns.hash_ids) and block_tokens == HASH_BLOCK_TOKENS))
        times -= np.nanmin(times)
        times *= UNITS[unit][0]
    if columns.sessions:
        join_turns(columns, times, columns.delays * UNITS[reading.unit or "ms"][0], block_tokens, pace)
    return times, unit


def _unit_of(found: Format, times: np.ndarray, has_mooncakes_hashes: bool) -> str:
    least, most = np.nanmin(times), np.nanmax(times)
    for unit, (seconds, _) in UNITS.items():
        if _UNIX_TIMES_S[0] <= least * seconds <= most * seconds <= _UNIX_TIMES_S[1] and found.unit != "ns":
            return unit
    if found.unit:
        return found.unit
    if least == most or (has_mooncakes_hashes and found.may_be_mooncake and (times == times.round()).all()):
        return "ms"
    spans = " or ".join(f"{duration((most - least) * UNITS[unit][0])} in {UNITS[unit][1]}" for unit in ("s", "ms"))
    raise FileError(f"{found.time}: the unit is not known, and the times span {spans}; give --time-unit s or ms")


def _chained(hash_ids: tuple[int, ...]) -> tuple[int, ...]:
    """Some traces hash each block by itself. The simulator needs an id to stand for all the blocks up to its own."""
    return tuple(accumulate(hash_ids, lambda before, own: hash((before, own))))
