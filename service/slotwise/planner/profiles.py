"""Which defaults each profile sets, and which settings each layout has."""

from collections.abc import Mapping
from typing import Any

from slotwise.planner.kv_group import KVGroup

_CUDA = {
    "layout": "flat",
    "null_block": 0,
    "kv_groups": (KVGroup(),),
    "slot_dtype": "int64",
    "order": "four_region",
    "graph_rule": "v1",
    "graph_mode": "FULL_AND_PIECEWISE",
}
_ASCEND = _CUDA | {"kv_groups": (KVGroup(block_size=128),), "graph_rule": "acl"}

# A profile is only a set of defaults. No stage asks for its name.
PROFILES: Mapping[str, Mapping[str, Any]] = {
    "cuda": _CUDA,
    "cuda-v2": _CUDA | {"order": "sorted", "graph_rule": "v2"},
    "gaudi": _CUDA
    | {
        "layout": "padded",
        "null_block": None,
        "kv_groups": (KVGroup(block_size=128),),
        "order": "decode_first",
        "graph_mode": "FULL",
    },
    "ascend": _ASCEND,
    "ascend-310p": _ASCEND | {"graph_rule": "acl_310p", "slot_dtype": "int32"},
}

# The graph sizes of vLLM 0.34 and later.
TWO_LIST_SETTINGS = (
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_tokens",
)
LAYOUT_SETTINGS: Mapping[str, tuple[str, ...]] = {
    "flat": (
        "graph_rule",
        "performance_mode",
        "capture_sizes",
        *TWO_LIST_SETTINGS,
        "pcp_size",
        "pcp_rank",
        "pcp_split",
        "dcp_size",
        "dcp_rank",
        "cp_interleave",
        "mla",
        "spec_method",
        "chunked_prefill",
        "sequence_parallel_size",
    ),
    "padded": (
        "max_prefill_batch_size",
        "merged_prefill",
        "contiguous_pa",
        "always_one_logit",
        "graph_bypass",
        "prefill_grouping",
        "launch_cost",
        "attention_parity_tokens",
        "prefill_memory_budget",
        "num_kv_heads",
        "num_heads",
        "dtype_bytes",
        "fused_attention",
        "bucketing",
        "bucket_file",
        "prompt_buckets",
        "decode_buckets",
    ),
}


def foreign_settings(layout: str) -> list[str]:
    """The settings that mean nothing under `layout`."""
    return [name for other, names in LAYOUT_SETTINGS.items() if other != layout for name in names]
