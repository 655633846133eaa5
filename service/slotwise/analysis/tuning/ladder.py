"""The loads that a padded config allows, and the few buckets that cover them all whatever the fit."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeVar

from slotwise.planner.config import Config
from slotwise.planner.layouts.padded.buckets.lookup import fallback_value
from slotwise.planner.layouts.padded.buckets.warmed import usable_prompt_buckets
from slotwise.planner.settings.bucketing import Bucket, ceil_div

Rung = TypeVar("Rung")

_MAX_READERS_PER_BLOCK = 3


class Reach:
    """The largest loads that a config allows. Decode rows and blocks leave out drafts, which the device adds."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.block_size = size = config.kv_groups[0].block_size
        self.length = min(config.max_model_len, config.num_blocks * size)
        budget = config.max_num_batched_tokens
        longest_pass = min(budget, config.max_model_len * (config.max_num_seqs if config.merged_prefill else 1))
        # Only the longest query may be no whole number of blocks: a longer one would be filtered out.
        self.query = max(min(longest_pass, config.num_blocks * size), 2)
        self.group_rows = 1 if config.merged_prefill else min(config.max_prefill_batch_size, budget // size)
        self.decode_rows = min(config.max_num_seqs, budget, config.num_blocks)
        # Warming a bucket gathers all its blocks, so one for every row at full length could exhaust the device.
        warmed = max((blocks for _, _, blocks in config.decode_buckets), default=0) // config.decode_query_len
        self._decode_blocks = max(warmed, _MAX_READERS_PER_BLOCK * config.num_blocks)

    def context_blocks(self, query: int) -> int:
        """The most blocks of context that a query of this length can have."""
        return max(ceil_div(self.length - query, self.block_size), 0)

    def decode_blocks(self, rows: int) -> int:
        if self.config.contiguous_pa:
            return self.config.num_blocks
        return min(rows * ceil_div(self.length, self.block_size), self._decode_blocks)


def finest_ladder(make: Callable[[int], set[Rung]], budget: int) -> set[Rung]:
    """The ladder with the closest rungs that takes at most a quarter of the budget, or else the shortest ladder."""
    for power in range(1, 32):
        if 4 * len(ladder := make(2**power)) <= budget:
            break
    return ladder


def rungs(lowest: int, top: int, ratio: int, unit: int = 1) -> list[int]:
    """Multiples of `unit` from `lowest` up, each about `ratio` times the last, and then `top`."""
    values = [top]
    while (value := unit * ceil_div(values[-1], unit * ratio)) < values[-1] and values[-1] >= lowest * ratio:
        values.append(value)
    return values[::-1]


def prompt_ladder(reach: Reach, ratio: int) -> set[Bucket]:
    config, size, ladder = reach.config, reach.block_size, set()
    queries = rungs(max(size, 2), reach.query, ratio, size)
    for below, query in pairwise([0, *queries]):
        most = reach.context_blocks(below + 1)
        contexts = rungs(max(query // size, 1), most, 2 * ratio) + [0] * (ratio < reach.query)
        ladder |= {(1, query, blocks) for blocks in contexts}
    mended = (_within_filters(config, bucket) for bucket in (*ladder, *_group_ladder(reach)))
    return set(usable_prompt_buckets(mended, config.capacity, config.bucketing))


def decode_ladder(reach: Reach, ratio: int) -> set[Bucket]:
    return {
        (rows, 1, blocks)
        for rows in rungs(1, reach.decode_rows, ratio)
        for blocks in rungs(2 * rows, reach.decode_blocks(rows), 2 * ratio)
    }


def _within_filters(config: Config, bucket: Bucket) -> Bucket:
    rows, query, blocks = bucket
    seqs, slices = config.max_num_seqs, config.bucketing
    if config.merged_prefill:
        blocks = min(blocks, seqs * ((config.max_model_len - query // seqs) // config.kv_groups[0].block_size))
    # Sliced attention drops a long query without context unless it is whole slices. One block of context keeps it.
    return rows, query, blocks or int(query >= slices.slice_threshold and query % (slices.slice_size or 1) > 0)


def _group_ladder(reach: Reach) -> Iterable[Bucket]:
    """Greedy grouping merges prompts even into a shape that is not warmed, so each such shape needs a bucket."""
    config, size = reach.config, reach.block_size
    most = min(reach.group_rows, config.max_num_seqs) if config.prefill_grouping == "greedy" else 1
    for rows in {min(fallback_value(count, 2), config.max_num_seqs) for count in range(2, most + 1)}:
        query = min(config.max_num_batched_tokens // rows // size * size, reach.query)
        if rows <= reach.group_rows and query > 1:
            yield rows, query, 0
