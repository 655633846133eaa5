"""The defaults and checks of the flat layout's settings."""

from slotwise.planner import limits
from slotwise.planner.errors import ConfigError
from slotwise.planner.layouts.flat.capture_sizes import at_most, capped, decode_request_sizes, default_capture_sizes
from slotwise.planner.settings.fields import Settings
from slotwise.planner.settings.profiles import TWO_LIST_SETTINGS


def complete_capture_sizes(config: Settings, default_cap: int = limits.INT32_MAX) -> None:
    """`default_cap` bounds the default sizes, unless the config names its largest size."""
    cap, is_given = config.max_cudagraph_capture_size, "capture_sizes" in config.model_fields_set
    if cap and cap > limits.MAX_CAPTURE_SIZE:
        raise ConfigError(f"{cap} is above the limit of {limits.MAX_CAPTURE_SIZE}", "max_cudagraph_capture_size")
    for name in (name for name in TWO_LIST_SETTINGS if getattr(config, name) is not None):
        if config.graph_rule != "v2":
            raise ConfigError("belongs to vLLM's V2 runner, so it needs profile cuda-v2 or graph_rule v2", name)
        if not config.has_two_graph_lists:
            raise ConfigError("needs the prefill or the decode sizes beside it", name)
    sizes = config.capture_sizes if is_given else _default_sizes(config, cap, default_cap)
    most = 0 if config.graph_mode == "NONE" else min(config.max_num_batched_tokens, cap or limits.INT32_MAX)
    config._settle(capture_sizes=at_most(sizes, most))
    if config.has_two_graph_lists:
        _complete_two_lists(config, is_given)


def decode_graph_token_sizes(config: Settings) -> tuple[int, ...]:
    """Under two lists, that of the decode graphs in tokens, within the token budgets."""
    budget = min(config.max_num_batched_tokens, config.max_decode_cudagraph_capture_tokens or limits.INT32_MAX)
    counts = capped(config.decode_cudagraph_capture_request_sizes or (), budget // config.decode_query_len)
    return tuple(count * config.decode_query_len for count in counts)


def check_sharding(config: Settings) -> None:
    for kind, rank, size in (("pcp", config.pcp_rank, config.pcp_size), ("dcp", config.dcp_rank, config.dcp_size)):
        if rank >= size:
            raise ConfigError(f"{rank} is outside its group: {kind}_size is {size}", f"{kind}_rank")
    for index, group in enumerate(config.kv_groups):
        if group.sharded and not group.recurrent and group.block_size % config.cp_interleave:
            problem = f"{config.cp_interleave} does not divide block_size {group.block_size} of KV group {index}"
            raise ConfigError(problem, "cp_interleave")
        if config.tokens_per_block[index] > limits.INT32_MAX:
            raise ConfigError(f"times {config.cp_size} ranks overflows int32", f"kv_groups.{index}.block_size")


def _default_sizes(config: Settings, cap: int | None, default_cap: int) -> tuple[int, ...]:
    interactive = config.performance_mode == "interactivity"
    sizes = default_capture_sizes(
        config.max_num_seqs, config.max_num_batched_tokens, config.decode_query_len, cap, interactive
    )
    return tuple(size + -size % config.sequence_parallel_size for size in at_most(sizes, cap or default_cap))


def _complete_two_lists(config: Settings, has_capture_sizes: bool) -> None:
    """As in vLLM, a list that is not given follows from the default sizes, and `capture_sizes` is their union."""
    defaults, given = _default_sizes(config, None, limits.INT32_MAX), config.capture_sizes
    prefill, decode = config.prefill_cudagraph_capture_token_sizes, config.decode_cudagraph_capture_request_sizes
    if decode is None:
        decode = decode_request_sizes(defaults, config.decode_query_len, config.max_num_seqs)
    if config.graph_mode == "NONE":
        prefill = decode = ()
    prefill = at_most(defaults if prefill is None else prefill, config.max_num_batched_tokens)
    config._settle(
        prefill_cudagraph_capture_token_sizes=prefill,
        decode_cudagraph_capture_request_sizes=at_most(decode, config.max_num_seqs),
    )
    decode_tokens = decode_graph_token_sizes(config)
    union = tuple(sorted({*decode_tokens, *prefill}))
    config._settle(capture_sizes=decode_tokens if config.graph_mode == "FULL_DECODE_ONLY" else union)
    clash = "cannot be combined with the prefill and decode sizes, as in vLLM; give only those"
    if has_capture_sizes and given not in (union, config.capture_sizes):
        raise ConfigError(clash, "capture_sizes")
    if config.max_cudagraph_capture_size not in (None, max(config.capture_sizes, default=None)):
        raise ConfigError(clash, "max_cudagraph_capture_size")
