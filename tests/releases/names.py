"""Which of an engine's classes each of the adapter's variables holds, and which names only some releases have.

reads.py finds the names themselves. Add to these tables when it reports a read that it cannot place.
"""

from itertools import pairwise

from slotwise.vllm.adapter import drive, gaudi_seam, results

RELEASES = ["0.26.0", "0.27.0", "0.27.1", *(f"0.{minor}.0" for minor in range(28, 37))]

CONFIG = "vllm.config:"
OUTPUT = "vllm.v1.core.sched.output:"
CACHE = "vllm.v1.kv_cache_interface:"
MANAGERS = "vllm.v1.core.single_type_kv_cache_manager:"
V1 = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
V2 = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
CPU = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"
V1_GRAPHS = "vllm.v1.cudagraph_dispatcher:CudagraphDispatcher"
V2_GRAPHS = "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager"
RUNNER_OUTPUT = "vllm.v1.outputs:ModelRunnerOutput"
WORKERS = "vllm.v1.worker.worker_base:"
V1_TABLE = "vllm.v1.worker.block_table:BlockTable"
V2_TABLES = "vllm.v1.worker.gpu.block_table:BlockTables"
REGISTRY = "vllm.v1.kv_cache_spec_registry:KVCacheSpecRegistry"
HPU = "vllm_gaudi.v1.worker.hpu_model_runner:"

# By the name of a variable or attribute. `variable.member` is for a member that only some of its classes have.
OWNERS = {
    "sys.modules.get('vllm')": "vllm",
    "vllm_config": CONFIG + "VllmConfig",
    **dict.fromkeys(("model", "model_config"), CONFIG + "ModelConfig"),
    **dict.fromkeys(("scheduler", "scheduler_config"), CONFIG + "SchedulerConfig"),
    "parallel_config": CONFIG + "ParallelConfig",
    "parallel": CONFIG + "ParallelConfig",
    "compilation": CONFIG + "CompilationConfig",
    "speculation": CONFIG + "SpeculativeConfig",
    "cache_config": CONFIG + "CacheConfig",
    "load_config": CONFIG + "LoadConfig",
    "offload_config": CONFIG + "OffloadConfig",
    "uva": CONFIG + "UVAOffloadConfig",
    "profiler_config": CONFIG + "ProfilerConfig",
    "aux_output_config": CONFIG + "AuxOutputConfig",
    "scheduler_output": OUTPUT + "SchedulerOutput",
    "cached": OUTPUT + "CachedRequestData",
    "request": OUTPUT + "NewRequestData",
    "kv_cache_config": CACHE + "KVCacheConfig",
    "group": CACHE + "KVCacheGroup",
    **dict.fromkeys(("group.kv_cache_spec", "group.role"), CACHE + "KVCacheGroupSpec"),
    "manager_config": CACHE + "ManagerConfig",
    "params.num_speculative_blocks": MANAGERS + "MambaManager.Params",
    "params.sliding_window": MANAGERS + "SlidingWindowManager.Params",
    "params.attention_chunk_size": MANAGERS + "ChunkedLocalAttentionManager.Params",
    "spec": CACHE + "KVCacheSpec",
    "spec.kv_cache_specs": CACHE + "UniformTypeKVCacheSpecs",
    "spec.num_speculative_blocks": CACHE + "MambaSpec",
    "spec.sliding_window": CACHE + "SlidingWindowSpec",
    "spec.attention_chunk_size": CACHE + "ChunkedLocalAttentionSpec",
    "worker": WORKERS + "WorkerBase",
    "getattr(worker, 'vllm_config', None)": CONFIG + "VllmConfig",
    "output": RUNNER_OUTPUT,
    "result.get_output": "vllm.v1.outputs:AsyncModelRunnerOutput",
    "runner.kv_cache_config": (V1, V2, CPU),
    "runner.capture_model": (V1, V2),
    "wrapper.worker": WORKERS + "WorkerWrapperBase",
    "runner.cudagraph_manager": V2,
    "runner.prepare_inputs": V2,
    "runner.cudagraph_dispatcher": V1,
    "runner.reorder_batch_threshold": V1,
    "runner._determine_batch_execution_and_padding": V1,
    "runner._pad_for_sequence_parallelism": V1,
    **dict.fromkeys(("v1_runner", "runner._prepare_inputs", "runner._build_attention_metadata"), V1),
    **dict.fromkeys(("v2_runner", "runner.prepare_attn"), V2),
    "input_batch": "vllm.v1.worker.gpu_input_batch:InputBatch",
    "v1_table": V1_TABLE,
    **dict.fromkeys(("slot_mapping", "block_table", "query_start_loc"), "vllm.v1.utils:CpuGpuBuffer"),
    "v2_batch": "vllm.v1.worker.gpu.input_batch:InputBatch",
    "block_tables": V2_TABLES,
    "graphs": (V1_GRAPHS, V2_GRAPHS),
    "descriptor": "vllm.forward_context:BatchDescriptor",
    "shape": "vllm.v1.worker.gpu.cudagraph_utils:BatchExecutionDescriptor",
    **dict.fromkeys(("hpu_runner", "runner.bucketing_manager", "_runner.input_batch"), HPU + "HPUModelRunner"),
    **dict.fromkeys(("buckets", "bucketing_manager"), "vllm_gaudi.extension.bucketing.common:HPUBucketingManager"),
    "contents": HPU + "BatchContents",
    "hpu_module": HPU.removesuffix(":"),
    "hpu_batch": "vllm_gaudi.v1.worker.hpu_input_batch:InputBatch",
    "prefill": HPU + "PrefillInputData",
    "decode": HPU + "DecodeInputData",
    **dict.fromkeys(("defragmenter", "type(defragmenter)"), "vllm_gaudi.extension.defragmentation:OnlineDefragmenter"),
    "hpu_request": "vllm_gaudi.v1.worker.hpu_input_batch:CachedRequestState",
    "hpu_worker": "vllm_gaudi.v1.worker.hpu_worker:HPUWorker",
    "hpu_phases": HPU + "PromptDecodeInfo",
    "hpu_metadata": "vllm_gaudi.v1.attention.backends.hpu_attn:HPUAttentionMetadataV1",
    "profiler.enabled": "vllm_gaudi.extension.profiler:HabanaHighLevelProfiler",
    **{
        f"metadata.{name}": "vllm_gaudi.attention.backends.hpu_attn:HPUAttentionMetadata"
        for name in ("is_prompt", "slot_mapping", "block_list", "block_groups", "context_lens_tensor")
    },
}

# Reads of Python's objects and of our own.
NOT_THE_ENGINES = {
    "cudagraph_mode.name",
    "mode.name",
    "super().start",
    "super().stop",
    "manager.__name__",
    "execute_model.is_observed",
    "hf_text_config.attention_chunk_size",
    "dtype.itemsize",
    "tokens.dtype",
    "planned.plan",
    "builtin_platform_plugins.items",
}
# Variables that hold our own objects or torch, and members that only arrays and signatures have.
NOT_THE_ENGINES_HOLDERS = {"batch", "plan", "plan.stats()", "stats", "_torch"}
NOT_THE_ENGINES_MEMBERS = {"astype", "tolist", "to", "type", "masked_fill_", "parameters"}

_SPECS = "FullAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec", "MambaSpec", "RSWASpec"
_MANAGERS = "FullAttention", "SinkFullAttention", "SlidingWindow", "ChunkedLocalAttention", "Mamba"
# Classes that the adapter knows by a string.
CLASSES = {
    **{name: CACHE + name for name in _SPECS},
    **{f"{name}Manager": f"{MANAGERS}{name}Manager" for name in _MANAGERS},
    "StandaloneCPUModelRunner": CPU,
}


def member(owner, name):
    return f"{owner}.{name}" if ":" in owner else f"{owner}:{name}"


def _along(paths):
    """The names on dotted paths from vLLM's config."""
    for path in paths:
        words = ["vllm_config", *path.split(".")]
        yield from (member(OWNERS[holder], name) for holder, name in pairwise(words))


_SHAPE = "block_size", "num_kv_heads", "head_size", "dtype"
# Functions that use names which their code does not spell out.
INDIRECT = {
    "hooks.py:hook_workers": [],
    "warm_up.py:measured_warm_up": [],
    "warm_up.py:_wrap_capture": [],
    "gaudi_seam.py:require_known_seam": [member(OWNERS["hpu_runner"], name) for name in gaudi_seam.METHODS],
    "gaudi_seam.py:wrap_seam": [],
    "hooks.py:worker_and_runner": [WORKERS + "WorkerWrapperBase.worker"],
    "results.py:watch_results": [member(OWNERS["worker"], name) for name in results._METHODS],
    "results.py:when_fetched": [member(OWNERS["result.get_output"], "get_output")],
    "drive.py:unsupported_options": [*_along(drive._OPTIONS.values())],
    "drive.py:_read_if_present": [*_along(drive.OPTIONS_OF_SOME_RELEASES.values())],
    "drive.py:kv_cache_spec": [f"{CACHE}FullAttentionSpec.{name}" for name in _SHAPE],
    "drive.py:kv_cache_layer_config": [f"{CACHE}AttentionSpec.{name}" for name in _SHAPE],
    "drive.py:runner_output": [f"{RUNNER_OUTPUT}.{name}" for name in ("req_ids", "sampled_token_ids")],
}

# The first and last release 0.N of the names that come or go. An entry for a class covers its members.
# Every other name must be in every release.
SINCE = {
    CONFIG + "ModelConfig.return_sampling_mask": 28,
    CONFIG + "SpeculativeConfig.enable_adaptive_verification": 28,
    OUTPUT + "NewRequestData.prompt_len": 29,
    CONFIG + "VllmConfig.watermark_config": 30,
    CONFIG + "VllmConfig.aux_output_config": 31,
    CONFIG + "AuxOutputConfig": 31,
    CACHE + "KVCacheSpec.dcp_sharded": 31,
    CACHE + "KVCacheSpec.prefix_replay_tokens": 31,
    CACHE + "KVCacheSpec.uses_slot_mapping": 30,
    CACHE + "KVCacheGroupSpec.role": 30,
    CONFIG + "CompilationConfig.prefill_cudagraph_capture_token_sizes": 34,
    CONFIG + "CompilationConfig.decode_cudagraph_capture_request_sizes": 34,
    CONFIG + "CompilationConfig.max_decode_cudagraph_capture_tokens": 34,
    CPU: 34,
    CONFIG + "ModelConfig.masked_token_ids": 35,
    CACHE + "KVCacheGroup": 35,
    CACHE + "ManagerConfig": 35,
    MANAGERS + "FullAttentionManager.layer_config": 35,
    **{f"{MANAGERS}{kind}Manager.Params": 35 for kind in ("SlidingWindow", "ChunkedLocalAttention", "Mamba")},
    CONFIG + "VllmConfig.model_share_config": 36,
}
UNTIL = {
    WORKERS + "WorkerWrapperBase.sample_tokens": 25,  # The adapter adds this, and would hide a release's own.
    CONFIG + "ModelConfig.enable_return_routed_experts": 30,
    V1 + "._pad_for_sequence_parallelism": 31,
    "vllm:envs.VLLM_USE_RAY_V2_EXECUTOR_BACKEND": 32,
    V2_TABLES + ".kernel_block_sizes": 31,
    V1: 33,
    V1_TABLE: 33,
    OWNERS["input_batch"]: 33,
    REGISTRY: 34,
    CACHE + "KVCacheSpec.prefix_replay_tokens": 34,
    V1_GRAPHS: 33,
    CONFIG + "VllmConfig.use_v2_model_runner": 33,
    OUTPUT + "CachedRequestData.resumed_req_ids": 33,
    RUNNER_OUTPUT + ".req_id_to_index": 33,
    CACHE + "KVCacheGroupSpec": 34,
    CACHE + "UniformTypeKVCacheSpecs": 34,
    CACHE + "MambaSpec.num_speculative_blocks": 34,
    **{CACHE + name: 34 for name in _SPECS if name != "MambaSpec"},
}


def is_expected(name, release):
    def covers(entry):
        return name == entry or name.startswith(entry + ".")

    major, minor = map(int, release.split(".")[:2])
    has_come = all((major, minor) >= (0, first) for entry, first in SINCE.items() if covers(entry))
    return has_come and all((major, minor) <= (0, last) for entry, last in UNTIL.items() if covers(entry))
