"""From vLLM's config objects to Slotwise's settings."""

from typing import Any

from slotwise.planner.limits import MAX_ID_LENGTH

_FULL = {"FullAttentionSpec", "ChunkedLocalAttentionSpec"}


def cache_settings(vllm_config: Any, kv_cache_config: Any) -> dict[str, Any]:
    """The limits, and those KV groups that Slotwise can model."""
    scheduler, speculation = vllm_config.scheduler_config, vllm_config.speculative_config
    return {
        "model": str(vllm_config.model_config.served_model_name)[:MAX_ID_LENGTH],
        "num_blocks": kv_cache_config.num_blocks,
        "kv_groups": [*kv_groups(kv_cache_config).values()],
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "max_model_len": vllm_config.model_config.max_model_len,
        "num_spec_tokens": speculation.num_speculative_tokens if speculation else 0,
    }


def graph_settings(vllm_config: Any) -> dict[str, Any]:
    """As configured. A runner may settle on a weaker mode once it knows its attention backends."""
    compilation = vllm_config.compilation_config
    return {
        "profile": "cuda-v2" if vllm_config.use_v2_model_runner else "cuda",
        "graph_mode": compilation.cudagraph_mode.name,
        "capture_sizes": list(compilation.cudagraph_capture_sizes or ()),
    }


def kv_groups(kv_cache_config: Any) -> dict[int, dict[str, Any]]:
    """By vLLM's index. Groups whose slots do not follow the request's positions are left out."""
    groups = (_kv_group(group.kv_cache_spec) for group in kv_cache_config.kv_cache_groups)
    return {index: group for index, group in enumerate(groups) if group}


def _kv_group(spec: Any) -> dict[str, Any] | None:
    if hasattr(spec, "kv_cache_specs"):  # Layers of one kind and several sizes.
        spec = next(iter(spec.kv_cache_specs.values()))
    # By name, since each release of vLLM has other classes.
    kinds = {kind.__name__ for kind in type(spec).__mro__}
    group = {"block_size": spec.block_size, "sharded": getattr(spec, "dcp_sharded", True)}
    if "MambaSpec" in kinds:
        return {**group, "recurrent": True, "num_speculative_blocks": spec.num_speculative_blocks}
    if "SlidingWindowSpec" in kinds:
        return {**group, "sliding_window": spec.sliding_window}
    return group if kinds & _FULL else None
