"""Recognising a running worker, and reading its config. Shapes are settled in warm-up, so this waits for a step."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError
from slotwise.vllm.config import cache_settings, graph_settings, kv_groups
from slotwise.vllm.observe.probes import FlatProbe, GaudiProbe, Probe

Settings = dict[str, Any]


class UnknownEngineError(Exception):
    pass


class Engine(NamedTuple):
    name: str
    config: Config
    kept_groups: list[int] | None  # vLLM's KV groups that the config has, or None for all.
    probe: Callable[[], Probe] | None
    gaps: list[str]  # What Slotwise does not model.


def is_first_rank(worker: Any) -> bool:
    parallel = worker.vllm_config.parallel_config
    num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size * parallel.prefill_context_parallel_size
    return bool(worker.rank % num_ranks == 0)


def recognise(worker: Any) -> Engine:
    runner, vllm_config = getattr(worker, "model_runner", None), worker.vllm_config
    parallel, kind = vllm_config.parallel_config, type(runner or worker)
    name = f"{kind.__module__}.{kind.__qualname__}"
    is_v2 = hasattr(runner, "cudagraph_manager")
    probe: Callable[[], Probe] | None
    if hasattr(runner, "bucketing_manager"):
        shapes, probe = _gaudi_settings(runner), partial(GaudiProbe, runner)
    elif is_v2 or hasattr(runner, "cudagraph_dispatcher"):
        shapes = graph_settings(vllm_config) | _flat_settings(runner, vllm_config, is_v2)
        probe = partial(FlatProbe, runner, is_v2, parallel.data_parallel_size > 1)
    elif name.startswith("slotwise."):  # It runs what the planner says.
        shapes, probe = graph_settings(vllm_config), None
    else:
        raise UnknownEngineError(f"it knows the GPU, Gaudi and Ascend model runners, and not {name}")
    if getattr(vllm_config, "diffusion_config", None):
        raise UnknownEngineError("it does not model the steps of diffusion models")

    cache = runner.kv_cache_config  # type: ignore[union-attr]
    settings = cache_settings(vllm_config, cache) | shapes
    # Not data_parallel_rank, which is 0 in every rank of a dense model.
    settings["engine_id"] = f"{vllm_config.instance_id}-{parallel.data_parallel_index}"
    groups = kv_groups(cache)
    if shapes["profile"] == "gaudi":
        full = (index for index, group in groups.items() if not group.keys() & {"recurrent", "sliding_window"})
        groups = {index: {"block_size": groups[index]["block_size"]} for index in [*full][:1]}
        if not groups:
            raise UnknownEngineError("on Gaudi it needs a KV group of full attention")
    elif parallel.prefill_context_parallel_size > 1:
        groups, probe = {}, None
    try:
        config = _config(settings, groups)
    except ConfigError:
        if shapes["profile"] == "gaudi":
            raise
        # Such as tables above the sidecar's limit. A flat batch's shape does not depend on its blocks.
        config, groups = _config(settings, {}), {}
    is_whole = len(groups) == len(cache.kv_cache_groups)
    gaps = [*_gaps(vllm_config, runner, is_whole)]
    return Engine(name, config, None if groups and is_whole else [*groups], probe, gaps)


def _config(settings: Settings, groups: dict[int, Settings]) -> Config:
    empty = {"recurrent": True, "block_size": settings["max_model_len"]}
    return Config(**settings | {"kv_groups": [*groups.values()] or [empty]})


def _flat_settings(runner: Any, vllm_config: Any, is_v2: bool) -> Settings:
    parallel, modules = vllm_config.parallel_config, [kind.__module__ for kind in type(runner).__mro__]
    graphs = runner.cudagraph_manager if is_v2 else runner.cudagraph_dispatcher
    settings: Settings = {
        "profile": "cuda-v2" if is_v2 else "cuda",
        "graph_mode": graphs.cudagraph_mode.name if graphs else "NONE",
    }
    if (dcp_size := parallel.decode_context_parallel_size) > 1:
        settings |= {"dcp_size": dcp_size, "cp_interleave": parallel.cp_kv_cache_interleave_size}
    if is_v2:  # vllm-ascend's V2 runner dispatches as vLLM's does.
        return settings
    threshold = runner.reorder_batch_threshold
    settings |= {"order": "none"} if threshold is None else {"decode_threshold": max(threshold, 1)}
    if any(module.startswith("vllm_ascend.") for module in modules):
        speculation, is_310p = vllm_config.speculative_config, any("._310p." in module for module in modules)
        settings |= {
            "profile": "ascend-310p" if is_310p else "ascend",
            "head_size": vllm_config.model_config.get_head_size(),
            "mla": bool(vllm_config.model_config.use_mla),
            "spec_method": speculation.method if speculation else "",
            "chunked_prefill": bool(vllm_config.scheduler_config.enable_chunked_prefill),
            "sequence_parallel_size": runner._pad_for_sequence_parallelism(1),
        }
    return settings


def _gaudi_settings(runner: Any) -> Settings:
    if runner.is_pooling_model:
        raise UnknownEngineError("on Gaudi it does not model the passes of pooling models")
    manager = runner.bucketing_manager
    settings: Settings = {
        "profile": "gaudi",
        "graph_mode": "NONE" if runner.model_config.enforce_eager else "FULL",
        "max_prefill_batch_size": runner.max_prefill_batch_size,
        "merged_prefill": bool(runner.use_merged_prefill),
        "contiguous_pa": bool(runner.use_contiguous_pa),
    }
    # Only lazy mode has graphs to bypass. Otherwise each shape is compiled.
    if os.environ.get("PT_HPU_LAZY_MODE", "0") != "0":
        limit = max(runner.max_cudagraph_capture_size, 1)  # It is 0 under enforce_eager.
        settings |= {"graph_bypass": "with_context", "max_cudagraph_capture_size": limit}
    if not manager.initialized:
        return settings | {"bucketing": {"strategy": "none"}}
    for name in ("prompt_buckets", "decode_buckets"):
        settings[name] = [[*map(int, bucket)] for bucket in getattr(manager, name)]
    if manager.use_sliding_window:
        settings["bucketing"] = {"slice_size": manager.slice_size, "slice_threshold": manager.slice_thld}
    return settings


def _gaps(vllm_config: Any, runner: Any, has_all_groups: bool) -> Iterator[str]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if vllm_config.lora_config:
        yield "LoRA, whose graphs may differ from those expected"
    if model.is_multimodal_model or model.is_encoder_decoder:
        yield "encoders: their passes and their padding are not counted"
    if speculation := vllm_config.speculative_config:
        yield "the drafter: its own passes are not counted"
        if speculation.method == "ngram_gpu" or getattr(speculation, "enable_adaptive_verification", False):
            yield "drafts that the runner trims: they are counted as scheduled, so padding is understated"
    if getattr(runner, "interleaved_sliding_window", None) or getattr(runner, "model_has_chunked_attention", False):
        yield "Gaudi's further block lists for windowed layers: only that of full attention is counted"
    if parallel.data_parallel_size > 1:
        yield "the dummy passes that keep data-parallel ranks in step: only the padding of real steps is counted"
    if parallel.prefill_context_parallel_size > 1:
        yield "vLLM's prefill context parallelism: shapes are counted as if one rank ran each step, and blocks are not"
    elif not has_all_groups:
        yield "some of this model's KV groups: their blocks are not counted"
