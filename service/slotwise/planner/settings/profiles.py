"""Which defaults each profile sets."""

from collections.abc import Mapping
from typing import Any

from slotwise.planner.settings.kv_group import KVGroup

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
