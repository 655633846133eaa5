"""Whether a padded batch runs in a captured graph, and whether that graph was warmed."""

from slotwise.planner.arrays import Int64s
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.batch import BUCKET_MISSES
from slotwise.planner.layouts.padded.settings import PaddedSettings
from slotwise.planner.settings.bucketing import Bucket
from slotwise.planner.shape import ABOVE_MAX_SIZE, CONTEXT_ABOVE_MAX_SIZE, GRAPHS_DISABLED, HAS_GRAPH

WARMED, _BUCKETING_DISABLED, _TOO_MANY_ROWS, _QUERY_TOO_LONG, _TOO_MANY_BLOCKS, _NO_SUCH, _NEVER_WARMED = range(
    len(BUCKET_MISSES)
)


@kernel
def why_bypass(settings: PaddedSettings, shape: Bucket, is_decode: bool) -> int:
    """An index into REASON_CODES. A graph saves launch time but holds device memory, so large shapes go without."""
    (rows, query, blocks), limit = shape, settings.max_graph_tokens
    if not settings.has_graphs:
        return GRAPHS_DISABLED
    if not limit or (is_decode and settings.graph_counts_context):
        return HAS_GRAPH
    if rows * query > limit:
        return ABOVE_MAX_SIZE
    is_above = settings.graph_counts_context and rows * (query + blocks * settings.context_block_size) > limit
    return CONTEXT_ABOVE_MAX_SIZE if is_above else HAS_GRAPH


@kernel
def why_missed(largest: Int64s, need: Bucket, is_covered: bool) -> int:
    """An index into BUCKET_MISSES. `largest` is the most that any warmed bucket has on each axis, or empty."""
    if is_covered:
        return _NEVER_WARMED
    if not len(largest):
        return _BUCKETING_DISABLED
    if need[0] > largest[0]:
        return _TOO_MANY_ROWS
    return _QUERY_TOO_LONG if need[1] > largest[1] else _TOO_MANY_BLOCKS if need[2] > largest[2] else _NO_SUCH
