"""From axes, or from a file's triples, to the buckets that a worker warms."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import product

from slotwise.planner.errors import ConfigError
from slotwise.planner.layouts.padded.buckets.axes import LONG_CONTEXT, decode_axes, prompt_axes
from slotwise.planner.limits import MAX_BUCKETS
from slotwise.planner.settings.bucketing import Bucket, Bucketing, Capacity


def generate_prompt_buckets(capacity: Capacity, bucketing: Bucketing) -> tuple[Bucket, ...]:
    rows, queries, contexts = prompt_axes(capacity, bucketing)
    budget = capacity.max_num_batched_tokens
    queries = sorted({query + -query % (capacity.mamba_chunk_size or 1) for query in queries})
    # For each query, the row counts that the token budget allows.
    fitting = [bisect_right(rows, 1 if capacity.merged_prefill else budget // max(query, 1)) for query in queries]
    _require_few("prompt", sum(fitting) * len(contexts))
    buckets = (
        (count, query, context)
        for (query, longest), end in zip(
            _longest_contexts(queries, contexts, capacity, bucketing), fitting, strict=True
        )
        for count in rows[:end]
        for context in (*contexts[:-1], longest)
    )
    return usable_prompt_buckets(buckets, capacity, bucketing)


def generate_decode_buckets(capacity: Capacity, bucketing: Bucketing) -> tuple[Bucket, ...]:
    rows, blocks = decode_axes(capacity, bucketing)
    _require_few("decode", len(rows) * len(blocks))
    return usable_decode_buckets(product(rows, [1], blocks), capacity)


def usable_prompt_buckets(buckets: Iterable[Bucket], capacity: Capacity, bucketing: Bucketing) -> tuple[Bucket, ...]:
    seqs, length = capacity.max_prefill_seqs, capacity.max_model_len

    def is_usable(rows: int, query: int, blocks: int) -> bool:
        is_sliced = blocks == 0 and query >= bucketing.slice_threshold
        if not rows * query or (is_sliced and query % (bucketing.slice_size or 1)):
            return False
        if capacity.merged_prefill:
            return blocks <= seqs * ((length - query // seqs) // capacity.block_size)
        fits_budget = rows * query <= capacity.max_num_batched_tokens
        return fits_budget and query <= length and blocks <= capacity.max_context_blocks

    return tuple(sorted({bucket for bucket in buckets if is_usable(*bucket)}))


def usable_decode_buckets(buckets: Iterable[Bucket], capacity: Capacity) -> tuple[Bucket, ...]:
    def clamped(rows: int, blocks: int) -> Bucket:
        return rows, 1, blocks if capacity.contiguous_pa else min(blocks, rows * capacity.max_blocks_per_seq)

    seeds = {
        clamped(rows, blocks) for rows, _, blocks in buckets if rows and (capacity.contiguous_pa or rows <= blocks)
    }
    per_request = 1 + capacity.num_spec_tokens
    with_drafts = {clamped(rows * per_request, blocks * per_request) for rows, _, blocks in seeds}
    with_drafts |= {clamped(rows * per_request, blocks) for rows, _, blocks in seeds if rows * per_request <= blocks}
    return tuple(sorted(seeds | with_drafts))


def _longest_contexts(
    queries: list[int], contexts: list[int], capacity: Capacity, bucketing: Bucketing
) -> Iterator[tuple[int, int]]:
    """For a long model, each query's last context is what the model's length leaves beside it."""
    limit, longest = bucketing.prompt_ctx.max, contexts[-1]
    for query in queries:
        edge = (capacity.max_model_len - query) // capacity.block_size
        if capacity.max_model_len >= LONG_CONTEXT and 0 <= edge < (math.inf if limit is None else limit):
            longest = edge
        yield query, longest


def _require_few(phase: str, count: int) -> None:
    if count > MAX_BUCKETS:
        problem = f"would make {count} {phase} buckets, above the limit of {MAX_BUCKETS}; take larger steps"
        raise ConfigError(problem, "bucketing")
