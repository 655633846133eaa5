"""A padded config as kernels see it, and the scratch space in which they cut a step."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import Float64s, Int32s, Int64s
from slotwise.planner.config import Config


class PaddedSettings(NamedTuple):
    block_size: int
    num_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    max_context_blocks: int
    max_decode_blocks: int  # Of any warmed bucket.
    max_prefill_batch_size: int
    merged_prefill: bool
    contiguous_pa: bool
    always_one_logit: bool
    slice_size: int  # 0 for none.
    slice_threshold: int
    is_cheapest: bool
    launch_cost: int
    attention_parity_tokens: int
    memory_budget: int  # 0 for none.
    dtype_bytes: int
    kv_width: int  # KV heads times head size.
    num_unfused_heads: int  # 0 for a fused kernel.
    prompt_buckets: Int64s  # [count, 3], sorted.
    decode_buckets: Int64s


class Pass(NamedTuple):
    """A batch before it is filled. Its requests are `members[start:end]`."""

    start: int
    end: int
    is_decode: int
    contiguous: int
    needed_rows: int
    needed_query: int
    needed_blocks: int
    rows: int
    query: int
    blocks: int
    is_warmed: int
    num_tokens: int
    num_blocks: int  # Real entries of the block list.
    num_logits: int
    num_drafts: int


class CutScratch(NamedTuple):
    """Nothing here carries over from one step to the next. Arrays are [max_num_seqs + 1] unless stated."""

    passes: Int64s  # [max_num_seqs, fields of Pass]
    readers: Int32s  # [num_blocks] under contiguous attention, and else empty.
    costs: Float64s
    members: Int32s  # Indices into the step's list of requests, in launch order.
    ends: Int32s  # Where each group of members ends.
    waves: Int32s
    earliest: Int32s
    columns: Int32s
    stack: Int32s
    candidates: Int32s
    starts: Int32s


def padded_settings_of(config: Config) -> PaddedSettings:
    capacity = config.capacity
    return PaddedSettings(
        block_size=capacity.block_size,
        num_blocks=config.num_blocks,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_model_len=config.max_model_len,
        max_context_blocks=capacity.max_context_blocks,
        max_decode_blocks=max((blocks for _, _, blocks in config.decode_buckets), default=0),
        max_prefill_batch_size=config.max_prefill_batch_size,
        merged_prefill=config.merged_prefill,
        contiguous_pa=config.contiguous_pa,
        always_one_logit=config.always_one_logit,
        slice_size=config.bucketing.slice_size or 0,
        slice_threshold=config.bucketing.slice_threshold,
        is_cheapest=config.prefill_grouping == "cheapest",
        launch_cost=config.launch_cost,
        attention_parity_tokens=config.attention_parity_tokens,
        memory_budget=config.prefill_memory_budget or 0,
        dtype_bytes=config.dtype_bytes,
        kv_width=(config.num_kv_heads or 0) * (config.head_size or 0),
        num_unfused_heads=0 if config.fused_attention else config.num_heads or 0,
        prompt_buckets=np.array(config.prompt_buckets, np.int64).reshape(-1, 3),
        decode_buckets=np.array(config.decode_buckets, np.int64).reshape(-1, 3),
    )


def cut_scratch_for(config: Config) -> CutScratch:
    length = config.max_num_seqs + 1
    return CutScratch(
        np.empty((config.max_num_seqs, len(Pass._fields)), np.int64),
        np.empty(config.num_blocks if config.contiguous_pa else 0, np.int32),
        np.empty(length, np.float64),
        *(np.empty(length, np.int32) for _ in CutScratch._fields[3:]),
    )
