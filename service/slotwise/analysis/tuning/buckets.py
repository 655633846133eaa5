"""Prompt and decode buckets for a load: a safety ladder, and the rest of the budget placed freely."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from slotwise.analysis.tuning.demand import demand
from slotwise.analysis.tuning.ladder import Reach, decode_ladder, finest_ladder, prompt_ladder
from slotwise.analysis.tuning.placement import Grid, Plane, place
from slotwise.planner.config import Config
from slotwise.planner.layouts.padded.buckets.warmed import usable_decode_buckets, usable_prompt_buckets
from slotwise.planner.layouts.padded.bypass import why_bypass
from slotwise.planner.layouts.padded.cut.costs import is_over_budget
from slotwise.planner.layouts.padded.settings import padded_settings_of
from slotwise.planner.settings.bucketing import Bucket, ceil_div
from slotwise.stats.shapes import Cell, ShapeHistogram

# A padded query token runs through the whole model, and padded context only through attention.
CONTEXT_WEIGHT = 0.25
_STEPS_PER_OCTAVE = 16
_NUM_COMMON_VALUES = 24  # So many of the commonest needs are candidates as they are, so a steady load fits exactly.


def fit_prompt_buckets(load: ShapeHistogram, budget: int, no_graph_cost: int) -> list[Bucket]:
    config, reach, cells = load.config, Reach(load.config), load.cells("prefill")
    ladder, size = finest_ladder(partial(prompt_ladder, reach), budget), reach.block_size
    singles = [cell for cell in cells if cell.rows == 1]
    groups = [cell for cell in cells if cell.rows > 1 and not cell.blocks]
    limit = config.max_cudagraph_capture_size or reach.query
    queries = _axis(size, reach.query, size, cells, 1, [*(bucket[1] for bucket in ladder), limit - limit % size])
    contexts = _axis(0, reach.context_blocks(1), 1, singles, 2, (bucket[2] for bucket in ladder))

    def is_usable(bucket: Bucket) -> bool:
        return bucket[1] > 1 and bool(usable_prompt_buckets([bucket], config.capacity, config.bucketing))

    alone = _Lattice(config, [1], queries, contexts, singles, no_graph_cost)
    _, query, blocks = alone.shapes
    possible = blocks <= np.array([[reach.context_blocks(below + 1)] for below in [0, *queries[:-1]]])
    weights = demand(
        queries, contexts, alone.passes, np.stack([query, blocks]), possible, np.stack([query, query / size])
    )
    weights[1] *= CONTEXT_WEIGHT
    lattices = [(alone, alone.plane(weights, ladder, is_usable))]
    if reach.group_rows > 1:
        rows = _axis(2, reach.group_rows, 1, groups, 0, (bucket[0] for bucket in ladder))
        shared = _Lattice(config, rows, queries, [0], groups, no_graph_cost)
        tokens = shared.shapes[0] * shared.shapes[1]
        reals = np.stack([tokens, 0 * tokens])
        weights = demand(rows, queries, shared.passes, reals, tokens <= config.max_num_batched_tokens, reals + 1)
        share = sum(cell.real_tokens for cell in groups) / max(sum(cell.real_tokens for cell in singles), 1)
        lattices.append((shared, shared.plane(weights * min(share, 100), ladder, is_usable)))
    place([plane for _, plane in lattices], budget - len(ladder))
    return sorted(bucket for lattice, plane in lattices for bucket in lattice.buckets(plane))


def fit_decode_buckets(load: ShapeHistogram, budget: int, no_graph_cost: int) -> list[Bucket]:
    """As they stand in a bucket file. The budget also counts those that the device adds for drafts."""
    config, reach, per_request = load.config, Reach(load.config), load.config.decode_query_len
    cells = load.cells("decode") + [
        cell._replace(rows=ceil_div(cell.rows, per_request), blocks=ceil_div(cell.blocks, per_request))
        for cell in load.cells("drafts")
    ]
    num_seeds = max(budget // (3 if per_request > 1 else 1), 1)
    ladder = finest_ladder(partial(decode_ladder, reach), num_seeds)
    counts = _axis(1, reach.decode_rows, 1, cells, 0, (bucket[0] for bucket in ladder))
    totals = _axis(1, reach.decode_blocks(reach.decode_rows), 1, cells, 2, (bucket[2] for bucket in ladder))
    lattice = _Lattice(config, counts, [1], totals, cells, no_graph_cost)
    rows, _, blocks = lattice.shapes
    possible = (rows <= blocks) & (blocks <= np.array([[reach.decode_blocks(count)] for count in counts]))
    reals = np.stack([rows, blocks])
    weights = demand(counts, totals, lattice.passes, reals, possible, reals)
    plane = lattice.plane(weights, ladder, lambda bucket: bucket[0] <= bucket[2] <= reach.decode_blocks(bucket[0]))
    place([plane], num_seeds - len(ladder))
    # Where the buckets for drafts coincide, there is room for more.
    while (spare := (budget - len(usable_decode_buckets(lattice.buckets(plane), config.capacity))) // 3) > 0:
        if not place([plane], spare):
            break
    return lattice.buckets(plane)


class _Lattice:
    """The shapes that differ on two axes, and how many passes need each."""

    def __init__(
        self,
        config: Config,
        rows: Sequence[int] | Grid,
        queries: Sequence[int] | Grid,
        blocks: Sequence[int] | Grid,
        cells: list[Cell],
        no_graph_cost: int,
    ) -> None:
        self._config, self._no_graph_cost = config, no_graph_cost
        axes = rows, queries, blocks
        size = [len(axis) for axis in axes if isinstance(axis, np.ndarray)]
        self.shapes = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(3, *size)
        self._buckets: list[Bucket] = list(map(tuple, self.shapes.reshape(3, -1).T.tolist()))
        needs = np.array(cells, float).reshape(-1, len(Cell._fields)).T
        at = [np.minimum(np.searchsorted(axis, need), len(axis) - 1) for axis, need in zip(axes, needs, strict=False)]
        passes = np.zeros([len(axis) for axis in axes])
        np.add.at(passes, tuple(at), needs[Cell._fields.index("passes")])
        self.passes = passes.reshape(size)

    def plane(self, weights: Grid, ladder: set[Bucket], is_usable: Callable[[Bucket], bool]) -> Plane:
        rows, query, blocks = self.shapes
        is_decode = bool(query.max() == 1)
        settings = padded_settings_of(self._config)
        bypassed = self._where(lambda bucket: bool(why_bypass(settings, bucket, is_decode)))
        tokens = rows * query + self._no_graph_cost * bypassed
        if settings.memory_budget and not is_decode:  # Such a pass may fail, so it costs as much as a whole step.
            tokens += settings.max_num_batched_tokens * self._where(lambda bucket: is_over_budget(settings, *bucket))
        sizes = np.stack([tokens, blocks]).astype(float)
        return Plane(weights, sizes, self._where(is_usable), self._where(ladder.__contains__))

    def buckets(self, plane: Plane) -> list[Bucket]:
        return [self._buckets[at] for at in np.flatnonzero(plane.chosen)]

    def _where(self, holds: Callable[[Bucket], bool]) -> Grid:
        return np.array([*map(holds, self._buckets)]).reshape(self.passes.shape)


def _axis(low: int, high: int, unit: int, cells: list[Cell], axis: int, required: Iterable[int]) -> Grid:
    """Multiples of `unit`, a few percent apart."""
    values, value = {high, *required}, low
    while value < high:
        values.add(value)
        value += unit << max((value // unit // _STEPS_PER_OCTAVE).bit_length() - 1, 0)
    passes: Counter[int] = Counter()
    for cell in cells:
        passes[cell[axis] + -cell[axis] % unit] += cell.passes
    values.update(value for value, _ in passes.most_common(_NUM_COMMON_VALUES))
    return np.array(sorted(value for value in values if min(low, high) <= value <= high))
