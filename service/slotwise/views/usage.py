"""Which buckets or capture sizes are used, unused and missed."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from itertools import groupby, islice
from typing import NamedTuple

from slotwise.planner.counts import Dimensions
from slotwise.views.activity import Activity, Uses

MAX_CHIPS, MAX_LISTED = 200, 4000
_MAX_LINES = 40
_MAX_MISSES = 24
_NUM_COSTLIEST = 4
_BUCKETS = ("prefill", "decode")


class Chip(NamedTuple):
    shape: Dimensions
    state: str  # unused, missed, or by its share of the passes: rare, common or hot.
    passes: int


class Cost(NamedTuple):
    shape: Dimensions
    passes: int
    padding_tokens: int
    token_waste: float
    padding_blocks: int
    block_waste: float


class Usage(NamedTuple):
    kind: str  # prefill or decode for buckets; flat for a single list of graphs, or tokens and requests for two.
    num_used: int
    num_unused: int
    num_missed: int  # These three count shapes, not passes.
    missed_passes: int
    lines: list[tuple[Dimensions, list[Chip]]]  # Shapes that differ only in their last dimension.
    num_hidden: int
    costliest: list[Cost]
    unused: list[tuple[Dimensions, list[int]]]  # In lines, as above. Empty if they are all drawn.


def usage_of(activity: Activity) -> list[Usage]:
    query_len = activity.config.decode_query_len
    return [_usage(kind, activity.warmed[kind], uses, query_len) for kind, uses in activity.uses.items()]


def _usage(kind: str, warmed: Sequence[Dimensions], uses: Uses, decode_query_len: int) -> Usage:
    """Its cost does not grow with the number of warmed shapes."""
    used: Counter[Dimensions] = Counter()
    for shape, use in uses.warmed.items() if warmed else ():
        # A contiguous block list is cut off at the cache's size, so its bucket may be the next one up.
        # An observed engine may also pad past the last bucket, as for its data-parallel peers.
        used[warmed[min(bisect_left(warmed, shape), len(warmed) - 1)]] += use[0]
    missed = {shape: use[0] for shape, use in uses.missed.items()}
    total = sum(used.values()) + sum(missed.values())

    def chip(shape: Dimensions) -> Chip:
        passes = used[shape]
        state = "hot" if 10 * passes >= total else "common" if 100 * passes >= total else "rare"
        return Chip(shape, state if passes else "unused", passes)

    misses = [Chip(shape, "missed", missed[shape]) for shape in nlargest(_MAX_MISSES, missed, key=missed.__getitem__)]
    fits = len(warmed) <= MAX_CHIPS and len({shape[:-1] for shape in warmed}) <= _MAX_LINES
    chips = [*map(chip, warmed if fits else nlargest(MAX_CHIPS, used, key=used.__getitem__)), *misses]
    lines = [(start, list(line)) for start, line in groupby(sorted(chips), key=lambda each: each.shape[:-1])]
    lines = sorted(nlargest(_MAX_LINES, lines, key=lambda line: sum(each.passes for each in line[1])))
    num_hidden = len(warmed) + len(missed) - sum(len(line) for _, line in lines)

    ran = [*uses.warmed.items(), *(uses.missed.items() if kind in _BUCKETS else ())]
    costs = (_cost(kind, shape, decode_query_len, *use) for shape, use in ran)
    padded = [cost for cost in costs if cost.padding_tokens or cost.padding_blocks]
    tokens, blocks = sum(cost.padding_tokens for cost in padded), sum(cost.padding_blocks for cost in padded)
    costliest = nlargest(
        _NUM_COSTLIEST,
        padded,
        key=lambda cost: cost.padding_tokens / (tokens or 1) + cost.padding_blocks / (blocks or 1),
    )
    num_unused = len(warmed) - len(used)
    listed = islice((shape for shape in warmed if shape not in used), MAX_LISTED if num_hidden else 0)
    unused = [(start, [shape[-1] for shape in line]) for start, line in groupby(listed, key=lambda shape: shape[:-1])]
    return Usage(kind, len(used), num_unused, len(missed), sum(missed.values()), lines, num_hidden, costliest, unused)


def _cost(kind: str, shape: Dimensions, decode_query_len: int, passes: int, tokens: int, blocks: int) -> Cost:
    rows, query, width = shape if kind in _BUCKETS else (shape[0], decode_query_len if kind == "requests" else 1, 0)
    slots, entries = passes * rows * query, passes * width * (rows if kind == "prefill" else 1)
    return Cost(
        shape, passes, slots - tokens, 1 - tokens / slots, entries - blocks, 1 - blocks / entries if entries else 0
    )
