"""A CSV or JSON file as the columns that its format names, in batches of rows."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from slotwise.analysis.files import MAX_LINES, Lines, json_objects, json_value
from slotwise.analysis.traces.formats import Format, column_key, format_with
from slotwise.planner.errors import FileError, brief

_MAX_TITLE_LINES = _MAX_RECORDS_TO_TELL = 1000
_MAX_HEADER_LENGTH, _MAX_CSV_LINE_LENGTH = 2**16, 2**18
_BATCH = 256  # Rows. With more, the garbage collector would run over them.
_MAX_DEPTH = 4
_SEPARATORS = ",;\t|"

Record = tuple[int, Mapping[str, Any]]
Batch = tuple[Sequence[int], list[Sequence[str]]]  # The rows' lines, or 0s, and the text in each column's cells.


class Table(NamedTuple):
    format: Format
    roles: list[str]  # Those of the format's columns that the file has.
    batches: Iterator[Batch]
    has_decimal_points: bool  # A point in a number cannot be a mark between thousands.


def is_json_lines(lines: Lines) -> bool:
    return not _is_document(lines) and any(text.lstrip().startswith("{") for _, text in islice(lines, 10))


def open_table(lines: Lines, formats: Collection[Format]) -> Table:
    if _is_document(lines):
        value = json_value(lines.text())
        return _json_table([(0, each) for each in (value if isinstance(value, list) else [value])], formats)
    return _json_table(json_objects(lines), formats) if is_json_lines(lines) else _csv_table(lines, formats)


def _is_document(lines: Lines) -> bool:
    """One JSON list, or one object over several lines."""
    first = next(iter(lines))[1].strip()
    return first in ("{", "[") or first.startswith("[{")


def _csv_table(lines: Lines, formats: Collection[Format]) -> Table:
    titles: list[str] = []
    for number, text in islice(lines, _MAX_TITLE_LINES):
        for separator in _SEPARATORS:
            head = text[:_MAX_HEADER_LENGTH].replace("\0", " ")  # Python 3.10's reader raises at a NUL.
            header = next(csv.reader([head], delimiter=separator, skipinitialspace=True))
            titles = max(titles, header, key=len)
            if found := format_with(header, False, formats):
                keys, places = [*map(column_key, header)], dict[str, int]()
                for role, name in found.columns.items():
                    if keys.count(column_key(name)) > 1:
                        raise FileError(f"needs exactly one column {name}", number)
                    places |= {role: keys.index(column_key(name))} if column_key(name) in keys else {}
                batches = _csv_batches(lines, number, separator, header, [*places.values()])
                return Table(found, [*places], batches, separator == ",")
    raise _unknown(titles, formats)


def _csv_batches(
    lines: Lines, header_line: int, separator: str, header: list[str], places: list[int]
) -> Iterator[Batch]:
    below = islice(chain.from_iterable(map(io.StringIO, lines.pieces(_MAX_CSV_LINE_LENGTH))), header_line, None)
    reader, first = csv.reader(below, delimiter=separator, skipinitialspace=True), header_line + 1
    try:
        while rows := [*islice(reader, _BATCH)]:
            numbers: Sequence[int] = range(first, end := header_line + reader.line_num + 1)
            if end > MAX_LINES:
                raise FileError(f"is past the limit of {MAX_LINES} lines")
            columns: list[Sequence[str]] = [*zip(*rows, strict=False)]
            is_even = {*map(len, rows)} == {len(header)} and len(numbers) == len(rows)
            if not is_even or not {"", header[places[-1]]}.isdisjoint(columns[places[-1]]):
                numbers, columns = _tidied(rows, first, header, max(places) + 1)
            if numbers:
                yield numbers, [columns[place] for place in places]
            first = end
    except csv.Error as error:
        raise FileError(f"is not CSV: {error}", header_line + reader.line_num) from None


def _tidied(rows: list[list[str]], number: int, header: list[str], num_needed: int) -> Batch:
    """Without empty rows and repeated headers. A quoted cell can span several lines."""
    kept = {}
    for cells in rows:
        if any(map(str.strip, cells)) and cells != header:
            if len(cells) < num_needed or any(cells[len(header) :]):
                raise FileError(f"has {len(cells)} cells under a header of {len(header)}", number)
            kept[number] = cells
        number += 1 + "".join(cells).count("\n")
    return [*kept], [*zip(*kept.values(), strict=False)]


def _json_table(objects: Iterable[tuple[int, Any]], formats: Collection[Format]) -> Table:
    """The first records may be those of failed requests, which lack some columns."""
    records: Iterator[Record] = ((number, _flattened(each)) for number, each in objects)
    first, names = [], dict[str, None]()
    for number, record in islice(records, _MAX_RECORDS_TO_TELL):
        first.append((number, record))
        names |= dict.fromkeys(record)
    if not (found := format_with(names, True, formats)):
        raise _unknown(names, formats)
    present = set(map(column_key, names))
    keys = {role: column_key(name) for role, name in found.columns.items() if column_key(name) in present}
    return Table(found, [*keys], _json_batches(_json_rows(chain(first, records), found, keys)), True)


def _json_batches(rows: Iterator[tuple[int, tuple[Any, ...]]]) -> Iterator[Batch]:
    """Cells are written as a CSV file would have them, so that both are read by the same rules."""
    while batch := [*islice(rows, _BATCH)]:
        numbers, cells = zip(*batch, strict=True)
        yield numbers, [["" if each is None else str(each) for each in column] for column in zip(*cells, strict=True)]


def _json_rows(
    records: Iterable[Record], found: Format, keys: Mapping[str, str]
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    for number, record in records:
        values = {column_key(name): value for name, value in record.items()}
        cells = tuple(map(values.get, keys.values()))
        if not isinstance(prompts := values.get(keys["prompt"]), list):
            yield number, cells
            continue
        # A benchmark's result is one object, with a list for each column.
        for role, column in zip(keys, cells, strict=True):
            if not isinstance(column, list) or len(column) != len(prompts):
                raise FileError(f"{found.columns[role]}: must be a list as long as {found.prompt}", number or None)
        yield from ((number, row) for row in zip(*cells, strict=True))


def _flattened(value: Any, prefix: str = "", depth: int = _MAX_DEPTH) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FileError(f"lists {brief(value)}, where each request must be an object")
    flat = {}
    for name, inner in value.items():
        flat[prefix + name] = inner
        if isinstance(inner, dict) and depth > 1:
            flat |= _flattened(inner, f"{prefix}{name}.", depth - 1)
    return flat


def _unknown(names: Collection[str], formats: Collection[Format]) -> FileError:
    if "request_throughput" in names:
        return FileError("has only a benchmark's totals; save it with --save-detailed, or SGLang's --output-details")
    has = f"it has {', '.join(brief(name) for name in islice(names, 12))}"
    if len(formats) == 1:
        wanted = next(iter(formats))
        return FileError(f"lacks the column {wanted.prompt} or {wanted.output}; {has}")
    return FileError(f"has the columns of no known trace; {has}. Name them with --columns TIME,PROMPT,OUTPUT")
