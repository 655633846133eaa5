"""A step drawn as rows of real and padded cells. A pass of any size takes a bounded number of boxes."""

import math
from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import groupby
from typing import NamedTuple

from slotwise.planner.config import Config
from slotwise.planner.counts import PHASES, Counts, PassStats, Row, StepStats

WIDTH = 640  # The width of every drawing, in SVG units.
MAX_PASSES = 4
_MAX_COLUMNS = 64
_MAX_CELLS = 512
_MAX_LINES = 16
_MAX_NAMED = 48
_MAX_PHASE_CHANGES = 32
_NUM_LISTED = 3


class Run(NamedTuple):
    kind: str  # A phase, or padding.
    num_tokens: int
    label: str


class Box(NamedTuple):
    x: float
    y: float
    width: float
    run: Run
    is_first: bool  # Whether its run starts here.


class Drawing(NamedTuple):
    pass_stats: PassStats
    real: int
    total: int
    boxes: list[Box]
    cell_edges: str  # An SVG path.
    run_edges: str  # An SVG path.
    cell_width: float
    line_height: int
    height: int
    tokens_per_cell: int
    num_entries: int  # The length of the pass's block list, with padding.
    longest: list[Row]


class Picture(NamedTuple):
    drawings: list[Drawing]
    num_passes: int
    real: int
    padding: int


def picture_of(stats: StepStats, config: Config) -> Picture:
    passes = list(zip(stats.passes, stats.rows(), strict=True))
    if len(passes) > MAX_PASSES:  # The last pass is kept, since it has the decodes.
        passes[MAX_PASSES - 1 : -1] = []
    counts = stats.counts
    drawings = [_draw(each, rows, counts, config) for each, rows in passes]
    return Picture(drawings, len(stats.passes), sum(counts.tokens), sum(counts.padding_tokens))


def _draw(pass_stats: PassStats, rows: list[Row], counts: Counts, config: Config) -> Drawing:
    line = num_entries = 0  # Tokens in a line. Only a prefill's rectangle has a width of its own.
    if not pass_stats.phase:
        rows = rows if config.pcp_size == 1 else []
        runs = _flat_runs(rows, counts)
    elif pass_stats.phase == "decode":
        num_rows, _, num_entries = pass_stats.shape
        runs = [*_requests(rows), Run("padding", num_rows - pass_stats.num_tokens, "decode_pad_rows")]
    else:
        num_rows, query, width = pass_stats.shape
        line, num_entries = query if num_rows <= _MAX_LINES else 0, num_rows * width
        runs = _prefill_runs(pass_stats, [[row] for row in rows] if line and not config.merged_prefill else [rows])

    total = sum(run.num_tokens for run in runs)
    per_cell = _power_of_two(line / _MAX_COLUMNS if line else total / _MAX_CELLS)
    line = line or per_cell * (16 if total <= 16 else 32 if total <= 128 else _MAX_COLUMNS)
    cell_width, num_lines = WIDTH / max(line / per_cell, 16), -(-total // line)
    line_height = round(cell_width if num_lines > 4 else max(cell_width, 20))
    height = num_lines * line_height
    boxes = list(_boxes(runs, line, cell_width / per_cell, line_height))
    cell_edges = [f"M{column * cell_width:.1f} 0v{height}" for column in range(1, -(-line // per_cell))]
    cell_edges += [f"M0 {y}h{WIDTH}" for y in range(line_height, height, line_height)]
    starts = (box for box in boxes if box.is_first and box.x and box.width > cell_width)
    return Drawing(
        pass_stats,
        real=sum(run.num_tokens for run in runs if run.kind != "padding"),
        total=total,
        boxes=boxes,
        cell_edges="".join(cell_edges),
        run_edges="".join(
            f"M{box.x} {box.y}v{line_height}" for box in starts if box.run.kind not in ("decode", "padding")
        ),
        cell_width=cell_width,
        line_height=line_height,
        height=height,
        tokens_per_cell=per_cell,
        num_entries=num_entries,
        longest=nlargest(_NUM_LISTED, rows, key=lambda row: (row.num_tokens, row.context_len)),
    )


def _flat_runs(rows: list[Row], counts: Counts) -> list[Run]:
    """Under PCP, one rank's rows do not tell tokens from padding, so `rows` is empty and the totals are drawn."""
    real = _requests(rows) or [Run(*each, "all ranks") for each in zip(PHASES, counts.tokens, strict=True)]
    causes = zip(counts.padding_tokens, counts.causes, strict=True)
    return [*real, *(Run("padding", *each) for each in causes)]


def _prefill_runs(pass_stats: PassStats, groups: list[list[Row]]) -> list[Run]:
    """The groups share the rows that are not empty equally, and each is followed by its padding."""
    (num_rows, query, _), filled = pass_stats.shape, pass_stats.need[0]
    runs = []
    for group in groups:
        rest = filled * query // len(groups) - sum(row.num_tokens for row in group)
        runs += [*_requests(group), Run("padding", rest, "query_length")]
    return [*runs, Run("padding", (num_rows - filled) * query, "prefill_pad_rows")]


def _requests(rows: Sequence[Row]) -> list[Run]:
    """The longest requests get a run each, and the others share one with their neighbours."""
    named = {row.req_id for row in nlargest(_MAX_NAMED, rows, key=lambda row: row.num_tokens)}
    if sum(1 for _ in groupby(row.phase for row in rows)) > _MAX_PHASE_CHANGES:
        rows = sorted(rows, key=lambda row: row.phase)
    runs = []
    for (phase, _), alike in groupby(rows, key=lambda row: (row.phase, row.req_id in named and row.req_id)):
        group = list(alike)
        label = group[0].req_id if len(group) == 1 else f"{len(group):,} requests"
        runs.append(Run(phase, sum(row.num_tokens for row in group), label))
    return runs


def _boxes(runs: list[Run], line: int, token_width: float, line_height: int) -> Iterator[Box]:
    at = 0
    for run in runs:
        start, end = at, at + run.num_tokens
        while at < end:
            number, offset = divmod(at, line)
            length = min(end - at, line - offset)
            yield Box(
                round(offset * token_width, 2), number * line_height, round(length * token_width, 2), run, at == start
            )
            at += length


def _power_of_two(least: float) -> int:
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()
