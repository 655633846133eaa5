"""vLLM's `--compilation-config`, given as `--config`."""

import logging
from typing import Any

from slotwise.planner.errors import ConfigError
from slotwise.planner.settings.profiles import TWO_LIST_SETTINGS

logger = logging.getLogger(__name__)

_RENAMED = {"cudagraph_mode": "graph_mode", "cudagraph_capture_sizes": "capture_sizes"}
# Each of these only bounds a list that vLLM makes up when none is given.
_BOUNDS = {
    "max_prefill_cudagraph_capture_tokens": "prefill_cudagraph_capture_token_sizes",
    "max_decode_cudagraph_capture_requests": "decode_cudagraph_capture_request_sizes",
}
_IGNORED = {
    *("mode", "level", "backend", "custom_ops", "splitting_ops", "pass_config", "cache_dir", "debug_dump_path"),
    *("compile_sizes", "compile_ranges_endpoints", "compile_cache_save_format", "compile_mm_encoder"),
    *("inductor_compile_config", "inductor_passes", "use_inductor_graph_partition", "dynamic_shapes_config"),
    *("cudagraph_num_of_warmups", "cudagraph_copy_inputs", "cudagraph_specialize_lora", "use_breakable_cudagraph"),
    *("cudagraph_mm_encoder", "fast_moe_cold_start"),
}


def as_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Slotwise's own keys may stand beside vLLM's."""
    for theirs, ours in _RENAMED.items():
        if theirs in fields and ours in fields:
            raise ConfigError(f"is vLLM's name for {ours}; give only one of them", theirs)
    for bound, name in _BOUNDS.items():
        if fields.get(bound) is not None and fields.get(name) is None:
            raise ConfigError(f"is not modelled; list the sizes in {name}", bound)
    if ignored := sorted(fields.keys() & _IGNORED):
        logger.warning("These keys of vLLM are ignored, though they may change its graphs: %s", ", ".join(ignored))
    settings = {_RENAMED.get(key, key): value for key, value in fields.items() if key not in {*_IGNORED, *_BOUNDS}}
    if isinstance(mode := fields.get("cudagraph_mode"), str):
        settings["graph_mode"] = mode.upper()
    has_two_lists = any(settings.get(name) is not None for name in TWO_LIST_SETTINGS)
    # The releases that have two lists have only the V2 runner.
    return {"profile": "cuda-v2"} | settings if has_two_lists and "graph_rule" not in settings else settings
