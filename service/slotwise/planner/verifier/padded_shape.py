"""A padded batch's shape: the bucket that it takes, and whether the warm-up has reached that shape."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slotwise.planner.verifier.compare import equal, require
from slotwise.planner.verifier.padded_arrays import context_block_size, decode_block_size
from slotwise.planner.verifier.row import Row

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.layouts.padded.batch import PaddedBatch

Triple = tuple[int, int, int]


def verify_shape(config: Config, need: Triple, group: list[Row], batch: PaddedBatch) -> None:
    """The shape covers the need. It is the one that the buckets give, or says that they give none."""
    rows, query, blocks = need
    shape = batch.shape
    equal("need", list(batch.need), list(need))
    require(shape[0] >= rows and shape[1] >= query and shape[2] >= blocks, f"shape: {shape} does not cover {need}")
    is_merged = config.merged_prefill and batch.phase == "prefill"
    require(shape[0] == 1 or not is_merged, "shape: a merged prefill has one row")
    require(shape[1] == 1 or batch.phase == "prefill", "shape: a decode has one token a row")
    if batch.contiguous:
        require(shape[2] <= _cache_blocks(config) + 1, "shape: a contiguous list runs past the cache")
        num_read = sum(row.positions.start // decode_block_size(config) + 1 for row in group)
        first = _contiguous_fit(config, rows, num_read, blocks)
    else:
        first = _first_fit(config.decode_buckets if batch.phase == "decode" else config.prompt_buckets, need)
    if first is None or (is_merged and first[0] > 1):
        require(batch.bucket_miss is not None, f"bucket_miss: is not set, but no bucket covers {need}")
        return
    require(shape == first, f"shape: is {shape}, but the first bucket that fits is {first}")
    equal("bucket_miss", [batch.bucket_miss], [None if _is_warmed(config, batch) else "never_warmed"])


def _first_fit(buckets: tuple[Triple, ...], need: Triple) -> Triple | None:
    for bucket in buckets:
        if bucket[0] >= need[0] and bucket[1] >= need[1] and bucket[2] >= need[2]:
            return bucket
    return None


def _contiguous_fit(config: Config, rows: int, num_read: int, length: int) -> Triple | None:
    largest = max((bucket[2] for bucket in config.decode_buckets), default=0)
    for_rows = _first_fit(config.decode_buckets, (rows, 1, min(num_read, largest)))
    for_list = for_rows and _first_fit(config.decode_buckets, (for_rows[0], 1, length))
    return (for_rows[0], 1, min(for_list[2], _cache_blocks(config) + 1)) if for_rows and for_list else None


def _is_warmed(config: Config, batch: PaddedBatch) -> bool:
    """Whether the requests with which vllm-gaudi warms this shape's bucket come to run in it."""
    rows, query, blocks = shape = batch.shape
    if batch.contiguous:
        listed = min(blocks, _cache_blocks(config))
        has_bucket = any(bucket[0] == rows and bucket[2] >= listed for bucket in config.decode_buckets)
        return has_bucket and (config.warms_every_bucket or _contiguous_fit(config, rows, 2 * rows, listed) == shape)
    if batch.phase == "decode" or config.merged_prefill or config.warms_every_bucket:
        return True
    context = min(blocks, max(config.max_model_len - query, 0) // context_block_size(config))
    shares_context = config.prefill_grouping == "cheapest" and config.prefill_memory_budget is not None
    if rows > config.max_prefill_batch_size or config.mamba_chunk_size or (context and not shares_context):
        rows = 1
    return _first_fit(config.prompt_buckets, (rows, query, context)) == shape


def _cache_blocks(config: Config) -> int:
    return config.num_blocks * config.kv_groups[0].block_size // decode_block_size(config)
