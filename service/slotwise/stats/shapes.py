"""How often each shape was needed, and how long steps took. It is all that tuning has to know of a load."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, StrictInt, ValidationError

from slotwise.planner.config import Config
from slotwise.planner.counts import StepStats
from slotwise.planner.errors import ConfigError, FileError, brief, first_problem
from slotwise.planner.layouts import layout_of
from slotwise.planner.settings.bucketing import Bucket, as_merged, ceil_div
from slotwise.planner.settings.schema import Natural, Positive
from slotwise.stats.step_times import MAX_SAMPLES, StepTimes, StoredTimes

VERSION = 2
MAX_CELLS = 4096  # For each kind of pass.
# The settings that say which worker a config is for. Shapes do not depend on them.
IDENTITY = ("engine_id", "rank", "pcp_rank", "dcp_rank")

_EXACT, _FINEST = 32, 10  # In significant bits.
_Total = Annotated[StrictInt, Field(ge=0, lt=2**63)]
_Moment = Annotated[FiniteFloat, Field(ge=0, lt=2**35)]


class Cell(NamedTuple):
    """The passes that needed at most one shape, and what was real in all of them. A flat need is (1, tokens, 0)."""

    rows: int
    query: int
    blocks: int
    passes: int
    real_rows: int
    real_tokens: int
    real_blocks: int


class Prefills(NamedTuple):
    """One worker's prefill passes in the order in which they ran, each as a cell of its own."""

    earlier: list[Cell]  # Before the histogram's first step.
    counted: list[Cell]
    is_stock: bool  # The engine looked up their shapes, not a planner.


class ShapeHistogram:
    """Exact until a kind has `max_cells` needs, and then ever coarser. One thread may add while others read."""

    def __init__(self, config: Config, max_cells: int = MAX_CELLS, max_samples: int = MAX_SAMPLES) -> None:
        self.times = StepTimes(max_samples)
        self.config = config
        self.steps = 0
        self.span: tuple[float, float] | None = None  # When a sidecar saw the first and the last step, in Unix time.
        self.num_workers = 0  # Those that ran this config when the histogram was saved.
        self.prefills: list[Prefills] = []  # Only a histogram that was made from steps can have them.
        self._layout = layout_of(config)
        self.fixed_padding = dict.fromkeys(self._layout.fixed_causes, 0)
        self._tables = {kind: _Table(config, kind, max_cells) for kind in self._layout.pass_kinds}

    def add(self, stats: StepStats) -> None:
        self.steps += bool(stats.passes)
        for cause in self.fixed_padding:
            self.fixed_padding[cause] += stats.counts.padding_tokens[stats.counts.causes.index(cause)]
        for each in stats.passes:
            if found := self._layout.need_of(each):
                kind, need = found
                self._tables[kind].add(need, 1, need[0], each.num_tokens, each.num_blocks)

    def merge(self, other: "ShapeHistogram", kinds: Iterable[str] = ()) -> None:
        """`other` must have the same layout. With `kinds`, only those are taken."""
        self.steps += other.steps
        self.times.merge(other.times)
        for cause in self.fixed_padding:
            self.fixed_padding[cause] += other.fixed_padding.get(cause, 0)
        if spans := [span for span in (self.span, other.span) if span]:
            self.span = min(first for first, _ in spans), max(last for _, last in spans)
        for kind in kinds or self._tables:
            self._tables[kind].extend(other.cells(kind))

    def cells(self, kind: str) -> list[Cell]:
        return [Cell(*need, *totals) for need, totals in sorted(self._tables[kind].totals.copy().items())]

    def num_passes(self, kinds: Iterable[str]) -> int:
        return sum(cell.passes for kind in kinds for cell in self.cells(kind))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "config": shape_settings(self.config),
            "steps": self.steps,
            "span": self.span,
            "workers": self.num_workers,
            "fixed_padding": dict(self.fixed_padding),
            "times": self.times.to_dict(),
            "columns": list(Cell._fields),
            "needs": {kind: [list(cell) for cell in self.cells(kind)] for kind in self._tables},
        }

    @classmethod
    def from_dict(cls, fields: object) -> "ShapeHistogram":
        _check_version(fields)
        try:
            stored = _Stored.model_validate(fields)
            histogram = cls(Config.from_dict(stored.config))
        except ValidationError as error:
            problem, field = first_problem(error)
            raise FileError(f"{field}: {problem}") from None
        except ConfigError as error:
            raise FileError(f"config: {error}") from None
        histogram.steps, histogram.span, histogram.num_workers = stored.steps, stored.span, stored.workers
        histogram.times = StepTimes.from_stored(stored.times)
        histogram.fixed_padding = {cause: stored.fixed_padding.get(cause, 0) for cause in histogram.fixed_padding}
        for kind, rows in stored.needs.items():
            if kind not in histogram._tables:
                raise FileError(f"needs: {brief(kind)} is no kind of pass in the {histogram._layout.name} layout")
            histogram._tables[kind].extend(_checked(kind, rows))
        return histogram


def shape_settings(config: Config) -> dict[str, Any]:
    """A config's JSON form, the same for all workers that can share a histogram."""
    return {name: value for name, value in config.to_dict().items() if name not in IDENTITY}


def shapes_hash(config: Config) -> str:
    """Names a set of buckets or capture sizes, so that a canary can be told from the rest."""
    prompts = config.prompt_buckets
    if config.merged_prefill:
        prompts = tuple(sorted(set(map(as_merged, prompts))))
    shapes: list[object] = [config.capture_sizes, prompts, config.decode_buckets]
    if config.has_two_graph_lists:  # Two pairs of lists can have the same union.
        shapes += config.prefill_cudagraph_capture_token_sizes, config.decode_cudagraph_capture_request_sizes
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:12]


def shapes_document(histograms: Iterable[ShapeHistogram]) -> dict[str, Any]:
    """What `GET /debug/shapes` answers."""
    return {"version": VERSION, "histograms": [each.to_dict() for each in histograms]}


def read_shapes_document(document: dict[str, Any]) -> list[ShapeHistogram]:
    _check_version(document)
    listed = document.get("histograms")
    if not isinstance(listed, list):
        raise FileError(f"histograms: must be a list, not {brief(listed)}")
    return [ShapeHistogram.from_dict(each) for each in listed]


class _Table:
    """Needs are only ever rounded up, so a shape that covers a cell covers every pass in it."""

    def __init__(self, config: Config, kind: str, max_cells: int) -> None:
        self.totals: dict[Bucket, list[int]] = {}
        self._bits, self._max_cells = _EXACT, max_cells
        self._query_unit = config.capacity.query_unit if kind == "prefill" else 1
        shapes = config.prompt_buckets if kind == "prefill" else config.decode_buckets
        shapes += tuple((1, size, 0) for size in config.capture_sizes)
        most_blocks = config.capacity.max_context_blocks if kind == "prefill" else config.num_blocks
        shapes += ((config.max_num_seqs * config.decode_query_len, config.max_batch_len, most_blocks),)
        self._warmed = [sorted(set(axis)) for axis in zip(*shapes, strict=True)]

    def add(self, need: Bucket, passes: int, rows: int, tokens: int, blocks: int) -> None:
        if self._bits < _EXACT:
            need = self._rounded(need)
        totals = self.totals.get(need)
        if totals is None:
            self.totals[need] = [passes, rows, tokens, blocks]
            while len(self.totals) > self._max_cells and self._bits > 1:
                self._coarsen()
        else:
            self.totals[need] = [totals[0] + passes, totals[1] + rows, totals[2] + tokens, totals[3] + blocks]

    def extend(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self.add(cell[:3], *cell[3:])

    def _coarsen(self) -> None:
        self._bits = min(self._bits - 1, _FINEST)
        if self._bits == 1:  # Only powers of two are left, and there are few of those.
            self._warmed = [axis[-1:] for axis in self._warmed]
        coarser: dict[Bucket, list[int]] = {}
        for need, totals in self.totals.items():
            earlier = coarser.setdefault(cell := self._rounded(need), totals)
            if earlier is not totals:
                coarser[cell] = [one + other for one, other in zip(earlier, totals, strict=True)]
        self.totals = coarser

    def _rounded(self, need: Bucket) -> Bucket:
        rows, query, blocks = self._warmed
        return self._up(need[0], 1, rows), self._up(need[1], self._query_unit, query), self._up(need[2], 1, blocks)

    def _up(self, value: int, unit: int, warmed: list[int]) -> int:
        """Round up, but never past a limit or a warmed value, so that a need keeps the shape in which it ran."""
        spare_bits = ceil_div(value, unit).bit_length() - self._bits
        rounded = value + -value % (unit << spare_bits if spare_bits > 0 else unit)
        at = bisect_left(warmed, value)
        return warmed[at] if at < len(warmed) and warmed[at] < rounded else rounded


class _Stored(BaseModel):
    config: dict[str, Any]
    steps: _Total
    # Version 1 has none of the next four.
    times: StoredTimes = StoredTimes()
    span: tuple[_Moment, _Moment] | None = None
    workers: _Total = 0
    fixed_padding: dict[str, _Total] = {}
    needs: dict[str, list[tuple[Positive, Positive, Natural, _Total, _Total, _Total, _Total]]]


def _check_version(fields: object) -> None:
    version = fields.get("version") if isinstance(fields, dict) else None
    if type(version) is not int or not 1 <= version <= VERSION:
        raise FileError(f"version: {brief(version)} is not supported; this release reads versions 1 to {VERSION}")


def _checked(kind: str, rows: Iterable[tuple[int, ...]]) -> Iterator[Cell]:
    for index, cell in enumerate(map(Cell._make, rows)):
        most_rows = cell.passes * cell.rows
        fits = 0 < cell.passes <= cell.real_rows <= most_rows and cell.passes <= cell.real_tokens
        most_blocks = cell.blocks * (most_rows if kind == "prefill" else cell.passes)
        if not fits or cell.real_tokens > most_rows * cell.query or cell.real_blocks > most_blocks:
            raise FileError(f"needs.{kind}.{index}: the totals of {list(cell)} do not fit its shape and passes")
        yield cell
