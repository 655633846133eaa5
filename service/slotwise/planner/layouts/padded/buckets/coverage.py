"""The loads that a config allows and that no warmed bucket covers."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from slotwise.planner.layouts.padded.buckets.lookup import missed_query, missed_rows, prompt_shape
from slotwise.planner.layouts.padded.buckets.warm_up import is_prompt_warmed
from slotwise.planner.layouts.padded.settings import padded_settings_of
from slotwise.planner.settings.bucketing import Bucket, ceil_div
from slotwise.planner.settings.fields import Settings
from slotwise.planner.shape import BatchPhase


class Gap(NamedTuple):
    """Needs that miss, as the lowest and highest value on each axis. Not every corner can occur."""

    phase: BatchPhase
    rows: tuple[int, int]
    query: tuple[int, int]
    blocks: tuple[int, int]
    needs_shared_blocks: bool  # More blocks than the cache has: only prefix hits or drafts lead here.
    is_covered: bool = False  # A bucket covers these needs, but some run in a shape that the warm-up does not reach.


def find_gaps(config: Settings) -> list[Gap]:
    if not config.prompt_buckets:
        seqs, blocks = config.max_num_seqs, config.capacity.max_context_blocks
        everything = Gap("prefill", (1, seqs), (1, _longest_query(config)), (0, seqs * blocks), False)
        return [everything, *_decode_gaps(config)]
    return [
        *_single_prompt_gaps(config),
        *_cold_prompt_gaps(config),
        *_greedy_group_gaps(config),
        *_decode_gaps(config),
    ]


def bucket_warnings(config: Settings) -> tuple[str, ...]:
    """Only for the loads of a busy worker. Almost every list has a gap at the very longest contexts."""
    rows, query = _most_decode_rows(config), _longest_query(config)
    missed = []
    if config.decode_buckets and rows > config.decode_buckets[-1][0]:
        missed.append(f"the fullest decode batch ({rows} rows)")
    if config.prompt_buckets and query > max(bucket[1] for bucket in _for_one_row(config)):
        missed.append(f"the longest prompt chunk ({query} tokens)")
    return tuple(
        f"{load} has no warmed bucket, so it will compile a graph while serving; `slotwise buckets` lists every gap"
        for load in missed
    )


def _single_prompt_gaps(config: Settings) -> Iterator[Gap]:
    size, length = config.capacity.block_size, _longest_request(config)
    for lowest, highest, covered in _stairs(_for_one_row(config), 1, _longest_query(config)):
        # A longer query leaves less room for context.
        most = max(ceil_div(length - lowest, size), 0)
        if covered < most:
            highest = highest if covered < 0 else min(highest, length - covered * size - 1)
            yield Gap("prefill", (1, 1), (lowest, highest), (covered + 1, most), False)


def _cold_prompt_gaps(config: Settings) -> Iterator[Gap]:
    """The prompts that run in a bucket which the warm-up never reaches."""
    settings, size, length = padded_settings_of(config), config.capacity.block_size, _longest_request(config)
    earlier: dict[int, int] = {}  # For each query, the most context of the buckets that the lookup tries first.
    for rows, query, blocks in _for_one_row(config):
        if not is_prompt_warmed(settings, rows, query, blocks):
            may_group = 1 < rows <= settings.max_prefill_batch_size and config.prefill_grouping == "greedy"
            if may_group and prompt_shape(settings, rows, query, 0)[:3] == (rows, query, blocks):
                yield Gap("prefill", (2, rows), (1, query), (0, 0), False, True)
            taken = max((most for other, most in earlier.items() if other >= query), default=-1)
            for least in sorted({taken + 1, *(most + 1 for most in earlier.values() if taken < most < blocks)}):
                lowest = 1 + max((other for other, most in earlier.items() if most >= least), default=0)
                if least <= blocks and lowest <= _longest_query(config) and (least - 1) * size + lowest < length:
                    yield Gap("prefill", (1, 1), (lowest, query), (least, blocks), False, True)
        earlier[query] = max(earlier.get(query, 0), blocks)


def _greedy_group_gaps(config: Settings) -> Iterator[Gap]:
    """Greedy also merges fresh prompts into a shape that is not warmed, if that is within its limits."""
    if config.merged_prefill or config.prefill_grouping != "greedy":
        return
    settings, budget = padded_settings_of(config), config.max_num_batched_tokens

    @cache
    def fitting(covered: int, longest: int) -> tuple[int, int]:
        """The least and the greatest query that miss, and are rounded to at most `longest`."""
        queries = range(covered + 1, min(longest, _longest_request(config)) + 1)
        lowest, highest = (
            next((query for query in each if missed_query(settings, query) <= longest), 0)
            for each in (queries, reversed(queries))
        )
        return lowest, highest

    most_rows = min(settings.max_prefill_batch_size, config.max_num_seqs)
    by_query = [(rows, 0, query) for rows, query, _ in config.prompt_buckets]
    for fewest, most, covered in _stairs(by_query, 0, most_rows):
        for rows in range(max(fewest, 2), most + 1):
            padded_rows = missed_rows(settings, rows)
            queries = fitting(max(covered, 0), budget // padded_rows)
            if queries[0] and padded_rows <= settings.max_prefill_batch_size:
                yield Gap("prefill", (rows, rows), queries, (0, 0), False)


def _decode_gaps(config: Settings) -> Iterator[Gap]:
    per_row = ceil_div(_longest_request(config), config.capacity.decode_block_size)
    cache = config.num_blocks * config.kv_groups[0].kernel_blocks_per_block
    for lowest, highest, covered in _stairs(config.decode_buckets, 0, _most_decode_rows(config)):
        most = highest * per_row
        if config.contiguous_pa:  # The need is the highest block id, unless the step has drafts.
            most = max(cache, min(most, cache * config.decode_query_len))
        elif covered >= 0:
            lowest = max(lowest, covered // per_row + 1)
        if covered < most:
            yield Gap("decode", (lowest, highest), (1, 1), (max(covered + 1, 1), most), covered >= cache)
    if config.contiguous_pa:  # A decode keeps the rows of its first lookup, though only more rows reach its blocks.
        tops = {rows: blocks for rows, _, blocks in config.decode_buckets}
        for below, (rows, top) in zip([0, *tops], tops.items(), strict=False):
            if below < _most_decode_rows(config) and top < (most := min(cache, max(tops.values()))):
                yield Gap("decode", (1, rows), (1, 1), (top + 1, most), False, True)


def _stairs(buckets: Sequence[Bucket], axis: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Ranges of an axis from 1 to `end`, each with the most blocks that a bucket offers there, or -1 if none does."""
    stairs = [(end, -1)]
    for value, blocks in sorted(((min(bucket[axis], end), bucket[2]) for bucket in buckets), reverse=True):
        if blocks > stairs[-1][1]:
            stairs.append((value, blocks))
    lowest = 1
    for highest, covered in reversed(stairs):
        if lowest <= highest:
            yield lowest, highest, covered
        lowest = highest + 1


def _for_one_row(config: Settings) -> list[Bucket]:
    return [bucket for bucket in config.prompt_buckets if bucket[0] == 1 or not config.merged_prefill]


def _longest_request(config: Settings) -> int:
    return min(config.max_model_len, config.num_blocks * config.kv_groups[0].block_size)


def _longest_query(config: Settings) -> int:
    num_requests = config.max_num_seqs if config.merged_prefill else 1
    cache = config.num_blocks * config.kv_groups[0].block_size
    return min(config.max_num_batched_tokens, num_requests * config.max_model_len, cache)


def _most_decode_rows(config: Settings) -> int:
    return min(config.max_num_seqs, config.max_num_batched_tokens, config.num_blocks) * config.decode_query_len
