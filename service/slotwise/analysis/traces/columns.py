"""All of a trace's requests, in the file's order. Each takes 20 bytes and its hash ids, so that a week of them fits."""

from array import array
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from slotwise.analysis.traces import HASH_BLOCK_TOKENS
from slotwise.analysis.traces.cells import Dates, Numbers, counts_of, is_date
from slotwise.analysis.traces.tables import Batch, Table
from slotwise.planner.errors import FileError, brief

_HASH_IDS: TypeAdapter[tuple[int, ...]] = TypeAdapter(tuple[int, ...])


class Columns(NamedTuple):
    times: np.ndarray | None  # None if the file has none.
    has_dates: bool  # The times were dates, and are now seconds.
    prompts: "array[int]"
    outputs: "array[int]"
    lines: "array[int]"  # 0 where that is not known.
    hash_ids: list[tuple[int, ...]]  # These three are empty unless the file has them.
    sessions: list[str]
    delays: np.ndarray
    num_failed: int

    def hash_block_tokens(self) -> int:
        """Files do not say what an id stands for. It is the largest block for which no prompt has too many ids."""
        size = HASH_BLOCK_TOKENS
        for ids, prompt, line in zip(self.hash_ids, self.prompts, self.lines, strict=False):
            if len(ids) > prompt:
                raise FileError(f"has {len(ids)} hash ids for a prompt of {prompt} tokens", line or None)
            while (len(ids) - 1) * size >= prompt:
                size //= 2
        return size


def read_columns(table: Table, on_batch: Callable[[], None]) -> Columns:
    names, may_lack_times = table.format.columns, "session" in table.roles
    times: Dates | Numbers | None = None
    prompts, outputs, all_lines, delays = (
        array("i"),
        array("i"),
        array("i"),
        Numbers(names.get("delay", ""), True, True),
    )
    hash_ids: list[tuple[int, ...]] = []
    sessions: list[str] = []
    num_rows = 0
    for batch in table.batches:
        num_rows += len(batch[0])
        lines, cells = _by_role(table, batch)
        if not lines:
            continue
        prompts.fromlist(counts_of(cells["prompt"], lines, names["prompt"], 1))
        outputs.fromlist(counts_of(cells["output"], lines, names["output"], 0))
        all_lines.fromlist([*lines])
        if "time" in cells:
            if times is None and (may_lack_times or not is_date(cells["time"][0])):
                times = Numbers(names["time"], table.has_decimal_points, may_lack_times)
            times = times or Dates(names["time"])
            times.extend(cells["time"], lines)
        hash_ids += (_hash_ids(*each, names["hashes"]) for each in zip(cells.get("hashes", ()), lines, strict=False))
        sessions += cells.get("session", ())
        if "delay" in cells:
            delays.extend(cells["delay"], lines)
        on_batch()
    if not prompts:
        raise FileError(f"has no requests{', but for some that failed' if num_rows else ''}")
    counts, extras = (prompts, outputs, all_lines), (hash_ids, sessions, delays.values())
    return Columns(
        times.values() if times else None, isinstance(times, Dates), *counts, *extras, num_rows - len(prompts)
    )


def _by_role(table: Table, batch: Batch) -> tuple[Sequence[int], dict[str, Sequence[str]]]:
    """Without the requests that failed."""
    lines, cells = batch[0], dict(zip(table.roles, batch[1], strict=True))
    if table.format.has_empty_rows:
        kept: Sequence[Any] = counts_of(cells["prompt"], lines, table.format.prompt, 0)
    elif "error" in cells:
        kept = [not error for error in cells["error"]]
    else:
        return lines, cells
    return [*compress(lines, kept)], {role: [*compress(column, kept)] for role, column in cells.items()}


def _hash_ids(cell: str, line: int, column: str) -> tuple[int, ...]:
    try:
        return _HASH_IDS.validate_json(cell.replace("'", '"') or "[]")
    except ValidationError:
        raise FileError(f"{column}: {brief(cell)} must be a list of whole numbers", line or None) from None
