"""Checks on settings that are sound one by one, but not together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slotwise.planner import limits
from slotwise.planner.errors import ConfigError
from slotwise.planner.kv_group import KVGroup
from slotwise.planner.profiles import PROFILES, TWO_LIST_SETTINGS, foreign_settings

if TYPE_CHECKING:
    from slotwise.planner.config import Config

_MAX_MLA_DECODE_THRESHOLD = 16


def check_config(config: Config) -> None:
    for name in foreign_settings(config.layout):
        default = PROFILES[config.profile].get(name, type(config).model_fields[name].default)
        if name in config.model_fields_set and getattr(config, name) not in (default, ()):
            raise ConfigError(f"has no meaning in the {config.layout} layout of profile {config.profile}", name)
    if config.layout == "padded":
        _check_padded(config)
    else:
        _check_context_parallelism(config)
        _check_acl(config)
        _check_graph_lists(config)
    _check_indices_fit(config)
    _check_memory_is_bounded(config)


def entries_per_request(kv_groups: tuple[KVGroup, ...], max_model_len: int, cp_size: int) -> int:
    widths = (group.table_width(max_model_len, cp_size) * group.kernel_blocks_per_block for group in kv_groups)
    return len(kv_groups) * max(widths)


def _check_padded(config: Config) -> None:
    group, *others = config.kv_groups
    if others or not group.is_full_attention or group.kernel_blocks_per_block > 1:
        problem = "the padded layout takes one group of full attention, with no kernel block size of its own"
        raise ConfigError(problem, "kv_groups")
    if config.contiguous_pa and config.num_blocks >= limits.MAX_BLOCK_LIST_ENTRIES:
        raise ConfigError(f"must be below {limits.MAX_BLOCK_LIST_ENTRIES} under contiguous_pa", "num_blocks")
    if config.prefill_memory_budget or config.num_kv_heads:
        for name in ("num_kv_heads", "head_size", *([] if config.fused_attention else ["num_heads"])):
            if getattr(config, name) is None:
                raise ConfigError("is required to work out the memory of a prefill", name)
    for name in ("prompt_buckets", "decode_buckets"):
        if not getattr(config, name) and config.bucketing.strategy != "none":
            problem = "has none that suit block_size, max_model_len and max_num_batched_tokens"
            raise ConfigError(f"{problem}; list some, or set bucketing.strategy to none", name)
    if config.merged_prefill and config.prompt_buckets and config.prompt_buckets[0][0] != 1:
        raise ConfigError("needs a bucket of one row under merged_prefill", "prompt_buckets")
    for bucket in config.decode_buckets:
        if bucket[1] != 1:
            raise ConfigError(f"{list(bucket)} has a query other than 1; each draft takes a row", "decode_buckets")


def _check_context_parallelism(config: Config) -> None:
    for kind, rank, size in (("pcp", config.pcp_rank, config.pcp_size), ("dcp", config.dcp_rank, config.dcp_size)):
        if rank >= size:
            raise ConfigError(f"{rank} is outside its group: {kind}_size is {size}", f"{kind}_rank")
    for index, group in enumerate(config.kv_groups):
        if group.sharded and not group.recurrent and group.block_size % config.cp_interleave:
            problem = f"{config.cp_interleave} does not divide block_size {group.block_size} of KV group {index}"
            raise ConfigError(problem, "cp_interleave")
        if config.tokens_per_block[index] > limits.INT32_MAX:
            raise ConfigError(f"times {config.cp_size} ranks overflows int32", f"kv_groups.{index}.block_size")

    unsupported = "vLLM's own PCP split is not supported; head_tail, the one of the ascend profiles, gives other arrays"
    if config.pcp_split != "head_tail":
        raise ConfigError(unsupported, "pcp_split")
    if config.pcp_size > 1 and not config.uses_acl:
        raise ConfigError(unsupported, "pcp_size")
    if config.pcp_size > 1 and config.order == "sorted":
        raise ConfigError("sorted does not put decodes first, which the PCP split needs", "order")


def _check_acl(config: Config) -> None:
    if config.mla and config.graph_rule == "acl_310p":
        raise ConfigError("the 310P has no MLA kernel", "mla")
    if config.slot_dtype != "int32" and config.graph_rule == "acl_310p":
        raise ConfigError("the 310P takes only int32 slots", "slot_dtype")
    if config.mla and config.uses_acl and config.decode_threshold > _MAX_MLA_DECODE_THRESHOLD:
        problem = f"{config.decode_threshold} is above {_MAX_MLA_DECODE_THRESHOLD}, the most that MLA's decode takes"
        raise ConfigError(problem, "decode_threshold")
    if config.sequence_parallel_size > 1 and not config.uses_acl:
        raise ConfigError("is supported only under the ascend profiles", "sequence_parallel_size")
    if config.uses_acl and (config.max_batch_len + config.max_num_seqs) * config.cp_size > limits.MAX_LOCAL_KV_LENS:
        problem = f"times {config.cp_size} ranks is above the limit of {limits.MAX_LOCAL_KV_LENS}"
        raise ConfigError(problem, "max_num_batched_tokens")


def _check_graph_lists(config: Config) -> None:
    for name in (name for name in TWO_LIST_SETTINGS if getattr(config, name) is not None):
        if config.graph_rule != "v2":
            raise ConfigError("belongs to vLLM's V2 runner, so it needs profile cuda-v2 or graph_rule v2", name)
        if not config.has_two_graph_lists:
            raise ConfigError("needs the prefill or the decode sizes beside it", name)


def _check_indices_fit(config: Config) -> None:
    if config.null_block is not None and config.null_block >= config.num_blocks:
        raise ConfigError(f"{config.null_block} is outside the cache of {config.num_blocks} blocks", "null_block")
    for index, group in enumerate(config.kv_groups):
        num_scratch_blocks = int(config.layout == "padded")
        last_slot = (config.num_blocks + num_scratch_blocks) * group.block_size - 1
        if config.slot_dtype == "int32" and last_slot > limits.INT32_MAX:
            problem = f"slot {last_slot} of KV group {index} overflows int32; lower num_blocks, or use int64"
            raise ConfigError(problem + " where the device can", "slot_dtype")
        if config.num_blocks * group.kernel_blocks_per_block - 1 > limits.INT32_MAX:
            raise ConfigError("kernel block ids overflow int32", f"kv_groups.{index}.kernel_block_size")


def _check_memory_is_bounded(config: Config) -> None:
    if config.max_tracked_requests < config.max_num_seqs:
        raise ConfigError(f"must be at least max_num_seqs ({config.max_num_seqs})", "max_tracked_requests")
    entries = config.max_tracked_requests * entries_per_request(config.kv_groups, config.max_model_len, config.cp_size)
    if entries > limits.MAX_BLOCK_TABLE_ENTRIES:
        raise ConfigError(
            f"block tables for {config.max_tracked_requests} requests would hold {entries} entries, above the limit "
            f"of {limits.MAX_BLOCK_TABLE_ENTRIES}; lower this, max_num_seqs or max_tracked_requests",
            "max_model_len",
        )
    if len(config.kv_groups) * config.pcp_size * config.max_batch_len > limits.MAX_SLOTS_PER_STEP:
        problem = f"times the KV groups and pcp_size is above the limit of {limits.MAX_SLOTS_PER_STEP}"
        raise ConfigError(problem, "max_num_batched_tokens")
