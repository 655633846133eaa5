"""The settings that a fit depends on: which inputs may be merged, and what `--check` compares."""

from collections.abc import Mapping
from typing import Any

from slotwise.planner.config import Config

NUM_LISTS = "num_graph_lists"
_SHARED = ("profile", "model", "max_num_seqs", "max_num_batched_tokens", "num_spec_tokens", "graph_mode")
_BY_LAYOUT = {
    "flat": ("graph_rule", "pcp_size", "sequence_parallel_size"),
    "padded": (
        *("num_blocks", "max_model_len", "max_prefill_batch_size", "merged_prefill", "contiguous_pa"),
        *("prefill_grouping", "prefill_memory_budget", "graph_bypass", "max_cudagraph_capture_size"),
    ),
}


def fitted_for(config: Config) -> dict[str, Any]:
    settings = {name: getattr(config, name) for name in ("layout", *_SHARED, *_BY_LAYOUT[config.layout])}
    if config.layout == "flat":
        settings[NUM_LISTS] = 1 + config.has_two_graph_lists
    if config.has_two_graph_lists:
        settings["max_decode_cudagraph_capture_tokens"] = config.max_decode_cudagraph_capture_tokens
    if config.layout == "padded":
        settings["block_size"] = config.kv_groups[0].block_size
        settings |= config.bucketing.model_dump(include={"slice_size", "slice_threshold"})
    return settings


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """A model without a name may be any."""
    pairs = {name: (value, other[name]) for name, value in one.items() if name in other and other[name] != value}
    return {name: pair for name, pair in pairs.items() if name != "model" or all(pair)}
