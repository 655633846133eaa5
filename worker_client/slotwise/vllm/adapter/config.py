"""From vLLM's config objects to Slotwise's settings."""

from typing import Any

from slotwise.planner.limits import MAX_ID_LENGTH

Settings = dict[str, Any]


def cache_settings(vllm_config: Any, kv_cache_config: Any) -> Settings:
    """The limits, and those KV groups that Slotwise can model."""
    scheduler, speculation = vllm_config.scheduler_config, vllm_config.speculative_config
    return {
        "model": str(vllm_config.model_config.served_model_name)[:MAX_ID_LENGTH],
        "num_blocks": kv_cache_config.num_blocks,
        "kv_groups": [group for group in kv_groups(kv_cache_config) if group],
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "max_model_len": vllm_config.model_config.max_model_len,
        "num_spec_tokens": speculation.num_speculative_tokens if speculation else 0,
    }


def graph_settings(vllm_config: Any) -> Settings:
    """As configured. A runner may settle on a weaker mode once it knows its attention backends."""
    compilation = vllm_config.compilation_config
    is_v2 = getattr(vllm_config, "use_v2_model_runner", True)  # From 0.34 there is no other runner.
    settings = {"profile": "cuda-v2" if is_v2 else "cuda", "graph_mode": compilation.cudagraph_mode.name}
    if not hasattr(compilation, "decode_cudagraph_capture_request_sizes"):  # Up to 0.33 there is one list.
        return settings | {"capture_sizes": list(compilation.cudagraph_capture_sizes or ())}
    # vLLM has resolved both lists by now, whichever keys the user gave. Without graphs it may leave them None.
    return settings | {
        "prefill_cudagraph_capture_token_sizes": list(compilation.prefill_cudagraph_capture_token_sizes or ()),
        "decode_cudagraph_capture_request_sizes": list(compilation.decode_cudagraph_capture_request_sizes or ()),
        "max_decode_cudagraph_capture_tokens": compilation.max_decode_cudagraph_capture_tokens,
    }


def kv_groups(kv_cache_config: Any) -> list[Settings | None]:
    """In vLLM's order, with None for a group whose blocks Slotwise does not model."""
    return [
        _group_by_manager(group) if hasattr(group, "manager_cls") else _group_by_spec(group.kv_cache_spec)
        for group in kv_cache_config.kv_cache_groups
    ]


def _group_by_manager(group: Any) -> Settings | None:
    """From 0.35. The class must match exactly, because a subclass exists to keep its blocks in some other way."""
    manager, params = group.manager_cls.__name__, group.manager_config.params
    settings = {"block_size": group.block_size, "sharded": group.dcp_sharded}
    if manager == "MambaManager":
        return settings | {"recurrent": True, "num_speculative_blocks": params.num_speculative_blocks}
    if manager == "SlidingWindowManager":
        return settings | {"sliding_window": params.sliding_window}
    if manager == "ChunkedLocalAttentionManager":
        return settings | {"attention_chunk_size": params.attention_chunk_size}
    return settings if manager in ("FullAttentionManager", "SinkFullAttentionManager") else None


def _group_by_spec(spec: Any) -> Settings | None:
    """Up to 0.34. Subclasses count, because most differ only in what a block holds, as those for MLA do."""
    if hasattr(spec, "kv_cache_specs"):  # Layers of one kind and several sizes.
        spec = next(iter(spec.kv_cache_specs.values()))
    kinds = {kind.__name__ for kind in type(spec).__mro__}
    settings = {"block_size": spec.block_size, "sharded": getattr(spec, "dcp_sharded", True)}
    if "MambaSpec" in kinds:
        return settings | {"recurrent": True, "num_speculative_blocks": spec.num_speculative_blocks}
    if "SlidingWindowSpec" in kinds:
        return settings | {"sliding_window": spec.sliding_window}
    if "ChunkedLocalAttentionSpec" in kinds:
        return settings | {"attention_chunk_size": spec.attention_chunk_size}
    # R-SWA derives from full attention, but frees the blocks between the prompt and its window.
    return settings if "FullAttentionSpec" in kinds and "RSWASpec" not in kinds else None
