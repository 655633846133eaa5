"""Recognising a worker's model runner, and reading the settings that it reached in warm-up."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from slotwise.client.gaudi_env import NEVER_BYPASSED, is_lazy
from slotwise.vllm.adapter.arrays import GaudiArrays, V1Arrays, V2Arrays
from slotwise.vllm.adapter.config import Settings, cache_settings, graph_settings, kv_groups
from slotwise.vllm.adapter.gaudi_seam import is_gaudi
from slotwise.vllm.adapter.readers import Reader
from slotwise.vllm.adapter.shapes import FlatShapes, GaudiShapes, Shapes


class UnknownEngineError(Exception):
    """The engine could be read, but is of a kind that Slotwise does not model."""


class Runner(NamedTuple):
    name: str
    settings: Settings
    kv_groups: list[Settings | None]  # In vLLM's order, with None for those that are not modelled.
    shapes: Callable[[], Shapes] | None  # None where the runner has no shape of its own to read.
    arrays: Callable[[Callable[[Any], None]], Reader] | None  # None where its arrays cannot be compared.
    gaps: list[str]  # What Slotwise does not model.


def is_first_rank(worker: Any) -> bool:
    parallel = worker.vllm_config.parallel_config
    num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size * parallel.prefill_context_parallel_size
    return bool(worker.rank % num_ranks == 0)


def read_runner(worker: Any) -> Runner:
    runner: Any = getattr(worker, "model_runner", None)
    vllm_config, kind = worker.vllm_config, type(runner or worker)
    parallel, name = vllm_config.parallel_config, f"{kind.__module__}.{kind.__qualname__}"
    is_v2, gaps = hasattr(runner, "cudagraph_manager"), [*_gaps(vllm_config)]
    shapes: Callable[[], Shapes] | None = None
    arrays: Callable[[Callable[[Any], None]], Reader] | None = None
    if is_gaudi(runner):
        settings, shapes = _gaudi_settings(runner), partial(GaudiShapes, runner)
        arrays = partial(GaudiArrays, runner)
        gaps += _gaudi_gaps(runner)
    elif is_v2 or hasattr(runner, "cudagraph_dispatcher"):
        settings = graph_settings(vllm_config) | _flat_settings(runner, vllm_config, is_v2)
        shapes = partial(FlatShapes, runner, is_v2, parallel.data_parallel_size > 1)
        arrays = partial(V2Arrays if is_v2 else V1Arrays, runner)
    elif "StandaloneCPUModelRunner" in {base.__name__ for base in kind.__mro__}:  # It has no graphs, so never pads.
        settings = graph_settings(vllm_config) | {"graph_mode": "NONE"}
    elif name.startswith("slotwise."):  # It runs what the planner says.
        settings = graph_settings(vllm_config)
    else:
        raise UnknownEngineError(f"it knows the GPU, CPU, Gaudi and Ascend model runners, and not {name}")
    if vllm_config.diffusion_config:
        raise UnknownEngineError("it does not model the steps of diffusion models")

    settings = cache_settings(vllm_config, runner.kv_cache_config) | settings
    # Not data_parallel_rank, which is 0 in every rank of a dense model.
    settings["engine_id"] = f"{vllm_config.instance_id}-{parallel.data_parallel_index}"
    groups = kv_groups(runner.kv_cache_config)
    if is_gaudi(runner):
        groups = [group and _with_kernel_blocks(group, runner) for group in groups]
    if parallel.prefill_context_parallel_size > 1 and settings["profile"] != "gaudi":
        groups, shapes, arrays = [None] * len(groups), None, None  # This rank runs only a part of each step.
    return Runner(name, settings, groups, shapes, arrays, gaps)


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
        }
        if hasattr(runner, "_pad_for_sequence_parallelism"):  # From 0.32 vLLM's runner does not pad for this.
            settings["sequence_parallel_size"] = runner._pad_for_sequence_parallelism(1)
        if (vllm_config.additional_config or {}).get("enable_shared_expert_dp"):
            multiple, sizes = parallel.tensor_parallel_size, graph_settings(vllm_config).get("capture_sizes", [])
            query_len = 1 + speculation.num_speculative_tokens if speculation else 1
            settings |= {"capture_size_multiple": multiple, "capture_sizes": _as_given(sizes, multiple, query_len)}
    return settings


def _as_given(sizes: list[int], multiple: int, query_len: int) -> list[int]:
    """vllm-ascend kept only multiples, and has since rounded them up to whole decodes. These round to the same."""
    given = {size - size % multiple for size in sizes}
    if (top := max(sizes, default=0)) % multiple:  # A larger size stood above it, and was rounded out of the list.
        above = top + -top % multiple
        given.add(above if above % query_len else above + multiple)
    return sorted(given - {0})


def _gaudi_settings(hpu_runner: Any) -> Settings:
    if hpu_runner.is_pooling_model:
        raise UnknownEngineError("on Gaudi it does not model the passes of pooling models")
    buckets = hpu_runner.bucketing_manager
    settings: Settings = {
        "profile": "gaudi",
        "graph_mode": "NONE" if hpu_runner.model_config.enforce_eager else "FULL",
        "max_prefill_batch_size": hpu_runner.max_prefill_batch_size,
        "merged_prefill": bool(hpu_runner.use_merged_prefill),
        "contiguous_pa": bool(hpu_runner.use_contiguous_pa),
        "mamba_chunk_size": hpu_runner.mamba_chunk_size or None,
        # In some hybrid models, prompt buckets count other blocks than decode buckets do.
        "prompt_block_size": hpu_runner.block_size if hpu_runner.block_size != hpu_runner.attn_block_size else None,
    }
    if is_lazy(os.environ):
        settings["max_cudagraph_capture_size"] = max(hpu_runner.max_cudagraph_capture_size, 1)  # 0 if it is eager.
    else:
        settings |= NEVER_BYPASSED
    if not buckets.initialized:
        return settings | {"bucketing": {"strategy": "none"}}
    settings["prompt_buckets"] = [[*map(int, bucket)] for bucket in buckets.prompt_buckets]
    settings["decode_buckets"] = [[*map(int, bucket)] for bucket in buckets.decode_buckets]
    if buckets.use_sliding_window:
        settings["bucketing"] = {"slice_size": buckets.slice_size, "slice_threshold": buckets.slice_thld}
    return settings


def _with_kernel_blocks(group: Settings, hpu_runner: Any) -> Settings:
    size = hpu_runner.attn_block_size
    return group if group["block_size"] == size else group | {"kernel_block_size": size}


def _gaudi_gaps(hpu_runner: Any) -> Iterator[str]:
    has_windows = getattr(hpu_runner, "interleaved_sliding_window", None)
    if has_windows or getattr(hpu_runner, "model_has_chunked_attention", False):
        yield "Gaudi's further block lists for windowed layers: only that of full attention is counted"


def _gaps(vllm_config: Any) -> Iterator[str]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if vllm_config.lora_config:
        yield "LoRA, whose graphs may differ from those expected"
    if model.is_multimodal_model or model.is_encoder_decoder:
        yield "encoders: their passes and their padding are not counted"
    if speculation := vllm_config.speculative_config:
        yield "the drafter: its own passes are not counted"
        is_adaptive = getattr(speculation, "enable_adaptive_verification", False)  # From 0.28.
        if speculation.method == "ngram_gpu" or is_adaptive:
            yield "drafts that the runner trims: they are counted as scheduled, so padding is understated"
        if is_adaptive:
            yield "adaptive verification, whose decode graphs have other sizes than those expected"
        if speculation.uses_dynamic_speculative_decoding():
            yield "dynamic speculation: only the decode graphs for the most drafts are expected"
    if parallel.data_parallel_size > 1:
        yield "the dummy passes that keep data-parallel ranks in step: only the padding of real steps is counted"
    if parallel.prefill_context_parallel_size > 1:
        yield "vLLM's prefill context parallelism: shapes are counted as if one rank ran each step, and blocks are not"
