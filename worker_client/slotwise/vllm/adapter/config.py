"""From vLLM's config objects to Slotwise's settings."""

import math
from typing import Any

from slotwise.planner.limits import MAX_ID_LENGTH

Settings = dict[str, Any]

# The guard's rule holds for exactly these. A subclass exists to keep its blocks in some other way.
_GUARDED_MANAGERS = "FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager", "MambaManager"


def cache_settings(vllm_config: Any, kv_cache_config: Any) -> Settings:
    """The limits, and those KV groups that Slotwise can model."""
    scheduler, speculation = vllm_config.scheduler_config, vllm_config.speculative_config
    groups = [group for group in kv_groups(kv_cache_config) if group]
    return {
        "model": str(vllm_config.model_config.served_model_name)[:MAX_ID_LENGTH],
        "num_blocks": kv_cache_config.num_blocks,
        "kv_groups": groups,
        "prefix_match_unit": _prefix_match_unit(vllm_config, groups),
        "prefix_replay_tokens": max(map(_prefix_replay_tokens, kv_cache_config.kv_cache_groups), default=0),
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "max_model_len": vllm_config.model_config.max_model_len,
        "num_spec_tokens": speculation.num_speculative_tokens if speculation else 0,
    }


def _prefix_match_unit(vllm_config: Any, groups: list[Settings]) -> int | None:
    """None where no prefix hit can end inside a block, and with a KV connector, which fills blocks without a copy."""
    cache_config, parallel = vllm_config.cache_config, vllm_config.parallel_config
    has_states = any(each.get("recurrent") for each in groups)
    if not (has_states and cache_config.enable_prefix_caching) or vllm_config.kv_transfer_config:
        return None
    # Without the option, vLLM matches by the largest unit that divides the blocks of all groups.
    shards = parallel.decode_context_parallel_size
    spans = [each["block_size"] * (shards if each["sharded"] and not each.get("recurrent") else 1) for each in groups]
    unit: int = cache_config.prefix_match_unit or math.gcd(*spans)
    return unit if unit < max(spans) else None


def _prefix_replay_tokens(group: Any) -> int:
    if hasattr(group, "manager_cls"):
        return int(group.prefix_replay_tokens)
    spec = group.kv_cache_spec
    return int(getattr(spec, "prefix_replay_tokens", 0))  # From 0.31.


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
        _group_by_manager(group) if hasattr(group, "manager_cls") else _group_by_spec(group)
        for group in kv_cache_config.kv_cache_groups
    ]


def groups_with_slots(runner: Any) -> list[int]:
    """The others are addressed by their layers themselves, and the runner leaves their slots blank."""
    kv_cache_config = runner.kv_cache_config
    return [index for index, group in enumerate(kv_cache_config.kv_cache_groups) if _has_slots(group)]


def _has_slots(group: Any) -> bool:
    if hasattr(group, "manager_cls"):
        return bool(group.uses_slot_mapping)
    spec = group.kv_cache_spec
    return bool(getattr(spec, "uses_slot_mapping", True))  # From 0.30.


def _group_by_manager(group: Any) -> Settings | None:
    """From 0.35. The class must match exactly, because a subclass exists to keep its blocks in some other way."""
    manager, params = group.manager_cls.__name__, group.manager_config.params
    settings = {"block_size": group.block_size, "sharded": group.dcp_sharded} | _guarding(manager)
    if manager == "MambaManager":
        return settings | {"recurrent": True, "num_speculative_blocks": params.num_speculative_blocks}
    if manager == "SlidingWindowManager":
        return settings | {"sliding_window": params.sliding_window}
    if manager == "ChunkedLocalAttentionManager":
        return settings | {"attention_chunk_size": params.attention_chunk_size}
    return settings if manager in ("FullAttentionManager", "SinkFullAttentionManager") else None


def _group_by_spec(group: Any) -> Settings | None:
    """Up to 0.34. Subclasses count, because most differ only in what a block holds, as those for MLA do."""
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    spec = group.kv_cache_spec
    if hasattr(spec, "kv_cache_specs"):  # Layers of one kind and several sizes.
        spec = next(iter(spec.kv_cache_specs.values()))
    kinds = {kind.__name__ for kind in type(spec).__mro__}
    settings = {"block_size": spec.block_size, "sharded": getattr(spec, "dcp_sharded", True)}
    role = [group.role] if hasattr(group, "role") else []  # From 0.30 it may choose the manager.
    manager = KVCacheSpecRegistry.get_manager_class(spec, *role)
    settings |= _guarding(manager.__name__ if manager else "")
    if "MambaSpec" in kinds:
        return settings | {"recurrent": True, "num_speculative_blocks": spec.num_speculative_blocks}
    if "SlidingWindowSpec" in kinds:
        return settings | {"sliding_window": spec.sliding_window}
    if "ChunkedLocalAttentionSpec" in kinds:
        return settings | {"attention_chunk_size": spec.attention_chunk_size}
    # R-SWA derives from full attention, but frees the blocks between the prompt and its window.
    return settings if "FullAttentionSpec" in kinds and "RSWASpec" not in kinds else None


def _guarding(manager: str) -> Settings:
    return {} if manager in _GUARDED_MANAGERS else {"guarded": False}
