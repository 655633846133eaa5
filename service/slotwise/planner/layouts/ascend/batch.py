"""The arrays that Ascend's kernels need, besides those of a flat batch."""

from typing import Literal, get_args

from slotwise.planner.format import Array, Field, Tag, gap
from slotwise.planner.layouts.flat.batch import ShardedBatch

AttentionState = Literal["PrefillNoCache", "PrefillCacheHit", "DecodeOnly", "ChunkedPrefill", "SpecDecoding"]
ATTENTION_STATES: tuple[AttentionState, ...] = get_args(AttentionState)
SlotLayout = Literal["tokens", "padded", "compacted"]
SLOT_LAYOUTS: tuple[SlotLayout, ...] = get_args(SlotLayout)


class AscendBatch(ShardedBatch):
    """One rank's rows. Slots and `logits_indices` refer to the restored rows: all ranks' rows, back in order."""

    _tag = Tag(b"sw1ascd.")
    attention_state = Field(ATTENTION_STATES)
    backend_attention_state = Field(ATTENTION_STATES)
    slot_layout = Field(SLOT_LAYOUTS)
    num_decodes = Field[int]()  # They come first.
    num_decode_tokens = Field[int]()
    num_kv_lens = Field[int](in_json=False)
    num_head_rows = Field[int](in_json=False)  # One chunk of each prefill. It is 0 without PCP.
    _header_gap = gap()
    context_lens = Array("int32", "num_reqs", pad=0)
    num_pads = Array("int32", "num_reqs", pad=0)  # Each request's restored rows, less its tokens.
    token_groups = Array("int32", "num_tokens_after_padding", pad=-1)  # Each row's request, or -1 for any padding.
    # restored[x] = gathered[restore_idx[x]], where each rank gives `num_tokens` rows.
    restore_idx = Array("int32", "pcp_size * num_tokens", pad=0)
    # What each rank stores: up to each decode token, then of each prefill's context.
    local_kv_lens = Array("int32", "num_kv_lens, pcp_size, dcp_size", pad=0)
    local_kv_rows = Array("int32", "num_kv_lens", pad=0)  # Each of those entries' row of `block_table`.
    q_head_idx = Array("int32", "num_head_rows", pad=0)  # Into this rank's prefill rows.
    q_tail_idx = Array("int32", "num_head_rows", pad=0)
    q_full_idx = Array("int32", "2 * num_head_rows", pad=0)  # Puts the heads' outputs, then the tails', in row order.
    # Into the restored prefill rows: the keys that a chunk sees in full, and those that it sees under a causal mask.
    kv_head_nomask_idx = Array("int32", "pcp_rank * num_head_rows", pad=0)
    kv_head_mask_idx = Array("int32", "num_head_rows", pad=0)
    kv_tail_nomask_idx = Array("int32", "(2 * pcp_size - 1 - pcp_rank) * num_head_rows", pad=0)
    kv_tail_mask_idx = Array("int32", "num_head_rows", pad=0)
    unpad_mask = Array("bool", "pcp_size * num_tokens", pad=0)  # The entries of padded slots that stand for a token.
    _gap = gap()
