"""The buckets that are kept whatever the load. They keep every load warmed that is warmed now."""

from collections.abc import Iterable
from itertools import pairwise

from slotwise.analysis.tuning.ladder import rungs
from slotwise.analysis.tuning.reach import Reach, frontier
from slotwise.planner.config import Config
from slotwise.planner.layouts.padded.buckets.lookup import fallback_value
from slotwise.planner.layouts.padded.buckets.warmed import usable_prompt_buckets
from slotwise.planner.settings.bucketing import Bucket


def prompt_ladder(reach: Reach, ratio: int) -> set[Bucket]:
    config, unit, wanted = reach.config, reach.query_unit, set(_group_ladder(reach))
    for below, query in pairwise([0, *rungs(max(unit, 2), reach.query, ratio, unit)]):
        most = min(reach.context_blocks(below + 1), reach.affordable_context(1, query))
        contexts = rungs(max(query // reach.block_size, 1), most, 2 * ratio) + [0] * (ratio < reach.query)
        wanted |= {(1, query, blocks) for blocks in contexts}
    mended = (_within_filters(config, bucket) for bucket in wanted)
    affordable = (each for each in mended if 0 <= each[2] <= reach.affordable_context(*each[:2]))
    ladder = set(usable_prompt_buckets(affordable, config.capacity, config.bucketing))
    ladder |= frontier([*ladder, *reach.prompts])
    # The longest context stays, as the one of its query that the warm-up reaches.
    longest = {bucket[:2]: bucket for bucket in sorted(ladder)}
    return {bucket for bucket in ladder if not reach.is_past_warm_up(bucket) or bucket == longest[bucket[:2]]}


def decode_ladder(reach: Reach, ratio: int) -> set[Bucket]:
    ladder = {
        (rows, 1, blocks)
        for rows in rungs(1, reach.decode_rows, ratio)
        for blocks in rungs(2 * rows, reach.decode_blocks(rows), 2 * ratio)
        if rows <= blocks
    }
    # No load needs more than these, so a present bucket beyond them is covered by a smaller one.
    counts = ((min(rows, reach.decode_rows), blocks) for rows, _, blocks in reach.decodes)
    present = [(rows, 1, min(blocks, rows * reach.blocks_per_row)) for rows, blocks in counts]
    return ladder | frontier([*ladder, *present])


def present_rows_ladder(reach: Reach) -> set[Bucket]:
    """Each present number of rows, with its most blocks."""
    return set({bucket[0]: bucket for bucket in reach.decodes}.values())


def _within_filters(config: Config, bucket: Bucket) -> Bucket:
    rows, query, blocks = bucket
    seqs, slices = config.max_num_seqs, config.bucketing
    if config.merged_prefill:
        blocks = min(blocks, seqs * ((config.max_model_len - query // seqs) // config.capacity.block_size))
    # Sliced attention drops a long query without context unless it is whole slices. One block of context keeps it.
    is_dropped = query >= slices.slice_threshold and query % (slices.slice_size or 1) > 0
    return rows, query, blocks or int(is_dropped and rows == 1)


def _group_ladder(reach: Reach) -> Iterable[Bucket]:
    """Greedy grouping merges prompts even into a shape that is not warmed, so each such shape needs a bucket."""
    config, unit = reach.config, reach.query_unit
    most = min(reach.group_rows, config.max_num_seqs) if config.prefill_grouping == "greedy" else 1
    for rows in {min(fallback_value(count, 2), config.max_num_seqs) for count in range(2, most + 1)}:
        query = min(config.max_num_batched_tokens // rows // unit * unit, reach.query)
        if rows <= reach.group_rows and query > 1:
            yield rows, query, 0
