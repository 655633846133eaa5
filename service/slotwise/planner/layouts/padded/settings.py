"""A padded config as kernels see it, and the scratch space in which they cut a step."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import Float64s, Int32s, Int64Grid, Int64s
from slotwise.planner.settings.fields import Settings

_QUERY_STEP = 32


class PaddedSettings(NamedTuple):
    block_size: int  # The cache's. The lists of a prefill and of a decode may each name parts of its blocks.
    context_block_size: int
    decode_block_size: int
    scratch_block: int  # In a decode's list. It follows the cache's last block.
    query_step: int  # Of a missed shape.
    warms_every_bucket: bool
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
    has_graphs: bool
    max_graph_tokens: int  # A larger batch bypasses its graph. 0 for no limit.
    graph_counts_context: bool
    prompt_buckets: Int64Grid  # [count, 3], sorted.
    decode_buckets: Int64Grid
    largest_prompt: Int64s  # The most that any bucket has on each axis. Empty if there is no bucket.
    largest_decode: Int64s


class CutScratch(NamedTuple):
    """Nothing here carries over from one step to the next. Arrays are [max_num_seqs + 1] unless stated."""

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


class PaddedRules(NamedTuple):
    settings: PaddedSettings
    cut: CutScratch


def padded_settings_of(config: Settings) -> PaddedSettings:
    capacity, counts_context = config.capacity, config.graph_bypass == "with_context"
    prompts, decodes = (
        np.array(each, np.int64).reshape(-1, 3) for each in (config.prompt_buckets, config.decode_buckets)
    )
    return PaddedSettings(
        block_size=config.kv_groups[0].block_size,
        context_block_size=capacity.block_size,
        decode_block_size=capacity.decode_block_size,
        scratch_block=config.num_blocks * config.kv_groups[0].kernel_blocks_per_block,
        query_step=max(_QUERY_STEP, config.mamba_chunk_size or 0),
        warms_every_bucket=config.warms_every_bucket,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_model_len=config.max_model_len,
        max_context_blocks=capacity.max_context_blocks,
        max_decode_blocks=max((blocks for _, _, blocks in config.decode_buckets), default=0),
        max_prefill_batch_size=1 if config.mamba_chunk_size else config.max_prefill_batch_size,  # As its kernels need.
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
        has_graphs=config.graph_mode != "NONE",
        max_graph_tokens=config.max_cudagraph_capture_size or config.max_num_batched_tokens * counts_context,
        graph_counts_context=counts_context,
        prompt_buckets=prompts,
        decode_buckets=decodes,
        largest_prompt=prompts.max(0) if len(prompts) else prompts.ravel(),
        largest_decode=decodes.max(0) if len(decodes) else decodes.ravel(),
    )


def cut_scratch_for(config: Settings) -> CutScratch:
    length = config.max_num_seqs + 1
    return CutScratch(
        np.empty(config.num_blocks if config.contiguous_pa else 0, np.int32),
        np.empty(length, np.float64),
        *(np.empty(length, np.int32) for _ in CutScratch._fields[2:]),
    )
