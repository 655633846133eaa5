"""Whether a padded batch runs in a captured graph, and whether that graph was warmed."""

from collections.abc import Sequence

from slotwise.planner.batch import BucketMiss, Reason
from slotwise.planner.buckets.settings import Bucket
from slotwise.planner.config import Config


def why_bypass(config: Config, shape: Bucket, is_decode: bool) -> Reason | None:
    """A graph saves launch time but holds device memory, so large shapes go without."""
    rows, query, blocks = shape
    limit = config.max_cudagraph_capture_size
    if config.graph_mode == "NONE":
        return "graphs_disabled"
    if config.graph_bypass == "padded_tokens":
        return "above_max_capture_size" if limit and rows * query > limit else None
    limit = limit or config.max_num_batched_tokens
    if is_decode or rows * (query + blocks * config.kv_groups[0].block_size) <= limit:
        return None
    return "above_max_capture_size" if rows * query > limit else "context_above_max_capture_size"


def why_missed(largest: Sequence[int], need: Bucket) -> BucketMiss:
    """`largest` is the most that any warmed bucket has on each axis, or empty if there is none."""
    if not largest:
        return "bucketing_disabled"
    axes: tuple[BucketMiss, ...] = "too_many_rows", "query_too_long", "too_many_blocks"
    above = (miss for miss, needed, most in zip(axes, need, largest, strict=True) if needed > most)
    return next(above, "no_such_combination")
