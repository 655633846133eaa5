"""What a sliding window leaves of a block table."""

from slotwise.planner.kernel import kernel


@kernel
def first_visible_column(num_computed_tokens: int, sliding_window: int, block_size: int) -> int:
    """The scheduler frees the blocks before this one, and another request may own them by now. 0 is no window."""
    return max(0, num_computed_tokens - sliding_window + 1) // block_size if sliding_window else 0
