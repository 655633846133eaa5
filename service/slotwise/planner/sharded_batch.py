"""The flat batches that carry more: under context parallelism, and for Ascend's kernels."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Literal, get_args

from slotwise.planner.batch import FlatBatch

if TYPE_CHECKING:
    from slotwise.planner.arrays import Bools, Int32s
    from slotwise.planner.config import Config

AttentionState = Literal["PrefillNoCache", "PrefillCacheHit", "DecodeOnly", "ChunkedPrefill", "SpecDecoding"]
ATTENTION_STATES: tuple[AttentionState, ...] = get_args(AttentionState)
SlotLayout = Literal["tokens", "padded", "compacted"]
SLOT_LAYOUTS: tuple[SlotLayout, ...] = get_args(SlotLayout)


@dataclass(eq=False)
class ShardedBatch(FlatBatch):
    """A slot is also -1 where another rank stores the token."""

    local_seq_lens: Int32s  # [R] The part of `seq_lens` that this rank stores, padded with 0.


@dataclass(eq=False)
class AscendBatch(ShardedBatch):
    """One rank's rows. With `P` PCP ranks, `N` is `P * num_tokens`, and `slot_mapping` has `P * T` entries a group.

    Slots and `logits_indices` then refer to the padded layout, in which all ranks' rows are back in order.
    """

    context_lens: Int32s  # [n]
    num_pads: Int32s  # [n] Each request's entries in the padded layout, less its tokens.
    token_groups: Int32s  # [T] The request that each row is of, or -1 for any kind of padding.
    restore_idx: Int32s  # [N] restored[x] = gathered[restore_idx[x]], where each rank gives `num_tokens` rows.
    local_kv_lens: Int32s  # [E, P, D] Stored on each rank: per decode token, then of each prefill's context.
    local_kv_rows: Int32s  # [E] Each entry's row of `block_table`. Both are padded to `T` in a decode graph.
    q_head_idx: Int32s  # Into this rank's prefill rows. These seven are empty without PCP.
    q_tail_idx: Int32s
    q_full_idx: Int32s  # Puts the heads' outputs, followed by the tails', back in row order.
    kv_head_nomask_idx: Int32s  # Into the restored prefill rows: the keys that a chunk sees in full,
    kv_head_mask_idx: Int32s  # and those that it sees under a causal mask.
    kv_tail_nomask_idx: Int32s
    kv_tail_mask_idx: Int32s
    unpad_mask: Bools  # [N] The entries of the padded slots that stand for a token.
    _: KW_ONLY
    num_decodes: int  # They come first.
    num_decode_tokens: int
    attention_state: AttentionState
    backend_attention_state: AttentionState
    slot_layout: SlotLayout

    def _context_lens(self) -> Int32s:
        return self.context_lens


ASCEND_ARRAYS = tuple(each.name for each in fields(AscendBatch)[len(fields(ShardedBatch)) :] if not each.kw_only)


def ascend_shapes(
    config: Config, num_reqs: int, num_tokens: int, padded_tokens: int, num_lens: int, num_head_rows: int
) -> list[tuple[int, ...]]:
    """The shapes of ASCEND_ARRAYS."""
    size, rank = config.pcp_size, config.pcp_rank
    indices = [(num_head_rows * chunks,) for chunks in (1, 1, 2, rank, 1, 2 * size - 1 - rank, 1)]
    layout, lens = (size * num_tokens,), (num_lens, size, config.dcp_size)
    return [(num_reqs,), (num_reqs,), (padded_tokens,), layout, lens, (num_lens,), *indices, layout]
