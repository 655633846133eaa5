"""Prompt and decode buckets for a load: a safety ladder, and the rest of the budget placed freely."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from slotwise.analysis.tuning.bucket_ladders import decode_ladder, present_rows_ladder, prompt_ladder
from slotwise.analysis.tuning.chains import best_chains
from slotwise.analysis.tuning.demand import DECODES, PROMPTS, demand
from slotwise.analysis.tuning.ladder import finest_ladder
from slotwise.analysis.tuning.placement import Grid, Plane, place
from slotwise.analysis.tuning.prices import Prices
from slotwise.analysis.tuning.reach import Reach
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


def fit_prompt_buckets(load: ShapeHistogram, budget: int, prices: Prices, may_grow: bool = False) -> list[Bucket]:
    config, reach, cells = load.config, Reach(load.config, may_grow), load.cells("prefill")
    ladder, unit = finest_ladder(partial(prompt_ladder, reach), budget), reach.query_unit
    singles = [cell for cell in cells if cell.rows == 1]
    groups = [cell for cell in cells if cell.rows > 1 and not cell.blocks]
    limit = min(config.max_cudagraph_capture_size or reach.query, reach.query)
    queries = _axis(
        unit, reach.query, unit, cells, 1, [*(bucket[1] for bucket in ladder), max(limit - limit % unit, unit)]
    )
    contexts = _axis(0, reach.context_blocks(1), 1, singles, 2, (bucket[2] for bucket in ladder))
    # Each query can have one bucket past the context that the warm-up gives it.
    longest = {
        query: blocks for rows, query, blocks in ladder if rows == 1 and reach.is_past_warm_up((1, query, blocks))
    }
    for query in {*queries.tolist()} - {*longest}:
        longest[query] = next((each for each in contexts.tolist() if reach.is_past_warm_up((1, query, each))), 0)

    def is_usable(bucket: Bucket) -> bool:
        rows, query, blocks = bucket
        is_warmed = rows > 1 or blocks == longest[query] or not reach.is_past_warm_up(bucket)
        is_kept = query > 1 and bool(usable_prompt_buckets([bucket], config.capacity, config.bucketing))
        return is_warmed and is_kept and blocks <= reach.affordable_context(rows, query)

    alone = _Lattice(config, [1], queries, contexts, singles, prices)
    _, query, blocks = alone.shapes
    possible = blocks <= np.array([[reach.context_blocks(below + 1)] for below in [0, *queries[:-1]]])
    floors = alone.reals(query, query / reach.block_size)
    weights = demand(PROMPTS, queries, contexts, alone.passes, alone.reals(query, blocks), possible, floors)
    weights[1] *= 1 if prices.model else CONTEXT_WEIGHT
    lattices = [(alone, alone.plane(weights, ladder, is_usable))]
    if reach.group_rows > 1:
        rows = _axis(2, reach.group_rows, 1, groups, 0, (bucket[0] for bucket in ladder if bucket[0] > 1))
        shared = _Lattice(config, rows, queries, [0], groups, prices)
        tokens = shared.shapes[0] * shared.shapes[1]
        reals = shared.reals(tokens, 0 * tokens)
        weights = demand(
            PROMPTS, rows, queries, shared.passes, reals, tokens <= config.max_num_batched_tokens, reals + 1
        )
        share = sum(cell.real_tokens for cell in groups) / max(sum(cell.real_tokens for cell in singles), 1)
        lattices.append((shared, shared.plane(weights * min(share, 100), ladder, is_usable)))
    place([plane for _, plane in lattices], budget - len(ladder))
    return sorted(ladder.union(*(lattice.buckets(plane) for lattice, plane in lattices)))


def fit_decode_buckets(load: ShapeHistogram, budget: int, prices: Prices, may_grow: bool = False) -> list[Bucket]:
    """As they stand in a bucket file. The budget also counts those that the device adds for drafts."""
    config, reach, per_request = load.config, Reach(load.config, may_grow), load.config.decode_query_len
    cells = load.cells("decode") + [
        cell._replace(rows=ceil_div(cell.rows, per_request), blocks=ceil_div(cell.blocks, per_request))
        for cell in load.cells("drafts")
    ]
    num_seeds = max(budget // (3 if per_request > 1 else 1), 1)
    # vllm-gaudi gives a decode with drafts the rows of its requests' bucket, times its most drafts plus one. Which of
    # those products are warmed would change with the rows, so they stay.
    keeps_rows = per_request > 1 and bool(reach.decodes) and not config.warms_every_bucket
    most_rows = reach.decode_rows
    if keeps_rows:
        ladder = present_rows_ladder(reach)
    elif config.contiguous_pa:
        most_rows = min(most_rows, reach.decodes[-1][0]) if reach.decodes and not may_grow else most_rows
        ladder = {(most_rows, 1, reach.decode_blocks(1))}
    else:
        ladder = finest_ladder(partial(decode_ladder, reach), num_seeds // 2)  # Drift stands in for more rungs.
    counts = _axis(1, most_rows, 1, cells, 0, (bucket[0] for bucket in ladder))
    totals = _axis(1, max(bucket[2] for bucket in ladder), 1, cells, 2, (bucket[2] for bucket in ladder))
    lattice = _Lattice(config, counts, [1], totals, cells, prices)
    rows, _, blocks = lattice.shapes
    possible = (rows <= blocks) & (blocks <= np.array([[reach.decode_blocks(count)] for count in counts.tolist()]))
    reals = lattice.reals(rows, blocks)
    weights = demand(DECODES, counts, totals, lattice.passes, reals, possible, reals)
    if config.contiguous_pa and not keeps_rows:
        ladder = set(lattice.at(best_chains(weights, lattice.sizes[0, :, 0], lattice.sizes[1, 0], num_seeds)))
    tops = {rows: blocks for rows, _, blocks in sorted(ladder)}

    def is_usable(bucket: Bucket) -> bool:
        has_own_rows = not (keeps_rows or config.contiguous_pa)
        return bucket[0] <= bucket[2] <= (reach.decode_blocks(bucket[0]) if has_own_rows else tops.get(bucket[0], 0))

    plane = lattice.plane(weights, ladder, is_usable)
    if per_request > 1:  # Where the buckets for drafts coincide, there is room for more.
        while (spare := (budget - len(usable_decode_buckets(lattice.buckets(plane), config.capacity))) // 3) > 0:
            if not place([plane], spare):
                break
    else:
        place([plane], budget - len(ladder))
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
        prices: Prices,
    ) -> None:
        self._config, self._is_timed = config, prices.model is not None
        axes = rows, queries, blocks
        size = [len(axis) for axis in axes if isinstance(axis, np.ndarray)]
        self.shapes = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(3, *size)
        self._buckets: list[Bucket] = list(map(tuple, self.shapes.reshape(3, -1).T.tolist()))
        needs = np.array(cells, float).reshape(-1, len(Cell._fields)).T
        at = [np.minimum(np.searchsorted(axis, need), len(axis) - 1) for axis, need in zip(axes, needs, strict=False)]
        passes = np.zeros([len(axis) for axis in axes])
        np.add.at(passes, tuple(at), needs[Cell._fields.index("passes")])
        self.passes = passes.reshape(size)
        settings, is_decode = padded_settings_of(config), bool(self.shapes[1].max() == 1)
        is_bypassed = self._where(lambda bucket: bool(why_bypass(settings, bucket, is_decode)))
        self.sizes = prices.of_buckets(is_decode, is_bypassed, self.shapes, settings.context_block_size)
        if settings.memory_budget and not is_decode:  # Such a pass may fail, so it costs as much as a whole step.
            whole_step = self.sizes[0].max() if self._is_timed else settings.max_num_batched_tokens
            self.sizes[0] += whole_step * self._where(lambda bucket: is_over_budget(settings, *bucket))

    def reals(self, *counted: Grid) -> Grid:
        """What each term's padding is held against. Counts each have their own whole, whereas times have one."""
        return np.stack([self.sizes.sum(0)] * 2 if self._is_timed else counted)

    def plane(self, weights: Grid, ladder: set[Bucket], is_usable: Callable[[Bucket], bool]) -> Plane:
        return Plane(weights, self.sizes, self._where(is_usable), self._where(ladder.__contains__))

    def buckets(self, plane: Plane) -> list[Bucket]:
        return self.at(plane.chosen)

    def at(self, points: Grid) -> list[Bucket]:
        return [self._buckets[at] for at in np.flatnonzero(points)]

    def _where(self, holds: Callable[[Bucket], bool]) -> Grid:
        return np.array([*map(holds, self._buckets)]).reshape(self.passes.shape)


def _axis(low: int, high: int, unit: int, cells: list[Cell], axis: int, required: Iterable[int]) -> Grid:
    """Multiples of `unit`, a few percent apart."""
    values, value = {high}, low
    while value < high:
        values.add(value)
        value += unit << max((value // unit // _STEPS_PER_OCTAVE).bit_length() - 1, 0)
    passes: Counter[int] = Counter()
    for cell in cells:
        passes[cell[axis] + -cell[axis] % unit] += cell.passes
    values.update(value for value, _ in passes.most_common(_NUM_COMMON_VALUES))
    return np.array(sorted({*required, *(value for value in values if min(low, high) <= value <= high)}))
