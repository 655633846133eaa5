"""The slot of a token, on the rank that stores it.

Tokens are dealt to the `shards` ranks in turn, `interleave` at a time, and one block id stands for a block on each.
"""

from slotwise.planner.arrays import Int32s, Int64s
from slotwise.planner.kernel import kernel

PAD_SLOT = -1


@kernel
def local_len(length: int, rank: int, shards: int, interleave: int) -> int:
    """How many of a sequence's first `length` tokens a rank stores."""
    rounds, rest = divmod(length, interleave * shards)
    return rounds * interleave + min(max(rest - rank * interleave, 0), interleave)


@kernel
def fill_slots(
    table: Int32s, block_size: int, shards: int, interleave: int, rank: int, position: int, slots: Int64s
) -> None:
    """For the tokens from `position` on. `block_size` is one rank's, and `local` counts the tokens that it stores.

    slot = table[local // block_size] * block_size + local % block_size, with no division per token.
    """
    local, turn = position, 0  # `turn` counts from the start of this rank's stripe.
    stripe = period = 1
    if shards > 1:
        stripe, period = interleave, interleave * shards
        local, turn = local_len(position, rank, shards, interleave), (position - rank * interleave) % period
    column, offset = divmod(local, block_size)
    for token in range(len(slots)):
        if turn < stripe:
            slots[token], offset = table[column] * block_size + offset, offset + 1
            if offset == block_size:
                column, offset = column + 1, 0
        else:
            slots[token] = PAD_SLOT
        turn = turn + 1 if turn + 1 < period else 0
