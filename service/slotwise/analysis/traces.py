"""Request traces: Azure's and BurstGPT's CSV, Mooncake's JSON Lines, and a built-in seeded workload."""

import csv
import random
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from slotwise.analysis.files import Line, json_objects
from slotwise.analysis.timestamps import seconds_from_dates, seconds_from_numbers
from slotwise.planner.errors import FileError, brief, first_problem

# Prompt tokens that one hash id stands for.
HASH_BLOCK_TOKENS = 512
# The arrival, the prompt's length and the output's.
AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
BURSTGPT_COLUMNS = ("Timestamp", "Request tokens", "Response tokens")

_MAX_TITLE_LINES = 1000
_WHOLE_NUMBER = re.compile(
    r"""(\d{1,12})(?:[.,]00?)?                # 374, or 374.00
    | (?!\d{1,3}[.,]000$)                     # Not 1.000, which may be one or a thousand,
      ([1-9]\d{0,2}(?:[.,'\s]\d{3}){1,3})     # but 1,313 or 1 313.
    """,
    re.VERBOSE,
)


class TraceRequest(NamedTuple):
    arrival_s: float
    num_prompt_tokens: int
    num_output_tokens: int
    hash_ids: tuple[int, ...] = ()  # Equal ids mean an equal prompt up to the end of that hash block.
    line: int | None = None


class _MooncakeRow(BaseModel):
    timestamp: Annotated[float, Field(ge=-1e18, le=1e18)]
    input_length: Annotated[int, Field(ge=1)]
    output_length: Annotated[int, Field(ge=0)]
    hash_ids: tuple[int, ...] = ()


def read_mooncake(lines: Iterable[Line]) -> list[TraceRequest]:
    requests = []
    for number, fields in json_objects(lines):
        try:
            row = _MooncakeRow.model_validate({key.lower(): value for key, value in fields.items()})
        except ValidationError as error:
            problem, field = first_problem(error)
            raise FileError(f"{field}: {problem}", number) from None
        needed = -(-row.input_length // HASH_BLOCK_TOKENS)
        if len(row.hash_ids) > needed:
            problem = f"has {len(row.hash_ids)} ids, but one per {HASH_BLOCK_TOKENS} tokens makes {needed}"
            raise FileError(f"hash_ids: {problem}", number)
        requests.append(TraceRequest(row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids, number))
    return _by_arrival(requests)


def read_azure(lines: Iterable[Line]) -> list[TraceRequest]:
    """Also reads BurstGPT's CSV, which has other column names and its times in seconds."""
    at, names = _find_header(lines)
    is_burstgpt = names is BURSTGPT_COLUMNS
    counted = [
        ((number, time), _tokens(prompt, names[1], int(not is_burstgpt), number), _tokens(output, names[2], 0, number))
        for number, (time, prompt, output) in _csv_rows(islice(lines, at, None), names)
    ]
    # BurstGPT lists a request that failed before it ran as one without tokens.
    rows = [row for row in counted if row[1]]
    if not rows:
        raise FileError("has a header but no requests")
    times = [time for time, _, _ in rows]
    in_seconds = is_burstgpt and ":" not in times[0][1]
    arrivals = (seconds_from_numbers if in_seconds else seconds_from_dates)(times, names[0])
    return _by_arrival(
        [
            TraceRequest(arrival, prompt, output, (), number)
            for arrival, ((number, _), prompt, output) in zip(arrivals, rows, strict=True)
        ]
    )


def builtin_trace(num_requests: int = 600) -> list[TraceRequest]:
    """Chat-like traffic in bursts, where half of the requests start with one of four long system prompts."""
    rng = random.Random(0)
    requests, clock = [], 0.0
    for index in range(num_requests):
        clock += rng.expovariate(30 if index % 300 < 150 else 4)
        prompt, output = 1 + int(rng.lognormvariate(5.8, 1.0)), 1 + int(rng.lognormvariate(4.8, 0.7))
        shared = (rng.randrange(4),) if rng.random() < 0.5 else ()
        requests.append(TraceRequest(clock, prompt + HASH_BLOCK_TOKENS * len(shared), output, shared))
    return requests


def _find_header(lines: Iterable[Line]) -> tuple[int, tuple[str, str, str]]:
    for at, (_, text) in enumerate(islice(lines, _MAX_TITLE_LINES)):
        for names in (AZURE_COLUMNS, BURSTGPT_COLUMNS):
            if all(_column_key(name) in _column_key(text) for name in names):
                return at, names
    wanted = f"{', '.join(AZURE_COLUMNS)} (Azure) or {', '.join(BURSTGPT_COLUMNS)} (BurstGPT)"
    raise FileError(f"is not JSON Lines, and as a CSV it needs a header with the columns {wanted}")


def _csv_rows(lines: Iterable[Line], names: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """The cells of the named columns in each row below the header, which comes first."""
    wanted = [_column_key(name) for name in names]
    rows = _split(iter(lines))
    number, titles = next(rows)
    header = [_column_key(cell) for cell in titles]
    for name, key in zip(names, wanted, strict=True):
        if header.count(key) != 1:
            raise FileError(f"needs exactly one column {name}", number)
    columns = [header.index(key) for key in wanted]
    for number, cells in rows:
        if not any(cells) or cells == titles:
            continue
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise FileError(f"has {len(cells)} cells under a header of {len(header)}", number)
        yield number, [cells[column] for column in columns]


def _split(lines: Iterator[Line]) -> Iterator[tuple[int, list[str]]]:
    delimiter = ""
    try:
        for number, text in lines:
            delimiter = delimiter or csv.Sniffer().sniff(text, ",;\t|").delimiter
            yield number, _cells(text, delimiter)
    except csv.Error as error:
        raise FileError(f"is not CSV separated by commas, semicolons, tabs or bars: {error}") from None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _column_key(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def _tokens(cell: str, column: str, least: int, line: int) -> int:
    match = _WHOLE_NUMBER.fullmatch(cell)
    count = int(re.sub(r"\D", "", match[1] or match[2])) if match else -1
    if count < least:
        problem = f"{brief(cell)} must be a whole number of at least {least}, in plain digits"
        raise FileError(f"{column}: {problem}", line)
    return count


def _by_arrival(requests: list[TraceRequest]) -> list[TraceRequest]:
    requests = sorted(requests, key=lambda request: request.arrival_s)
    return [request._replace(arrival_s=request.arrival_s - requests[0].arrival_s) for request in requests]
