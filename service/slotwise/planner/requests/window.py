"""What a sliding window or chunked-local attention leaves of a block table."""

from slotwise.planner.kernel import kernel


@kernel
def first_visible_column(num_computed_tokens: int, sliding_window: int, chunk_size: int, block_size: int) -> int:
    """The scheduler frees the blocks before this one, and another request may own them by now. A size of 0 is none."""
    if chunk_size:
        return (num_computed_tokens - num_computed_tokens % chunk_size) // block_size
    return max(0, num_computed_tokens - sliding_window + 1) // block_size if sliding_window else 0
