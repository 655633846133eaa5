"""Which shapes are warmed. vllm-gaudi warms a bucket by running made-up requests, which may take another bucket."""

from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.buckets.lookup import contiguous_shape, first_fit
from slotwise.planner.layouts.padded.settings import PaddedSettings


@kernel
def warm_context(settings: PaddedSettings, query: int) -> int:
    """The most blocks of context that the warm-up gives this query. A shorter chunk in its bucket can have more."""
    return max((settings.max_model_len - query) // settings.context_block_size, 0)


@kernel
def is_prompt_warmed(settings: PaddedSettings, rows: int, query: int, blocks: int) -> bool:
    buckets, looked_up = settings.prompt_buckets, (rows, query, blocks)
    if not (settings.warms_every_bucket or settings.merged_prefill):
        context = min(blocks, warm_context(settings, query))
        may_share = rows <= settings.max_prefill_batch_size and (
            not context or (settings.is_cheapest and settings.memory_budget > 0)
        )
        looked_up = rows if may_share else 1, query, context
    at = first_fit(buckets, *looked_up)
    return at < len(buckets) and (buckets[at, 0], buckets[at, 1], buckets[at, 2]) == (rows, query, blocks)


@kernel
def is_decode_warmed(settings: PaddedSettings, rows: int, blocks: int, contiguous: bool) -> bool:
    buckets = settings.decode_buckets
    listed = min(blocks, settings.scratch_block) if contiguous else blocks
    at = first_fit(buckets, rows, 1, listed)
    if at == len(buckets) or buckets[at, 0] != rows or not (buckets[at, 2] == blocks or listed < blocks):
        return False
    # Each request of a contiguous warm-up has two blocks.
    return (
        settings.warms_every_bucket or not contiguous or contiguous_shape(settings, rows, 2 * rows, listed)[0] == rows
    )
