"""Makes this process one in which vLLM's GPU model runners can be built and stepped without a GPU.

It patches torch and Triton for the whole process. Nothing of vLLM may be imported before `set_up`.
"""

import atexit
import json
import os
import shutil
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

ENVIRONMENT = {
    # Nothing leaves the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Triton imports without a driver, and nothing is compiled.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # An installed plugin, or debug logging, would change what is timed.
    "VLLM_PLUGINS": "",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
# Never built: the runners only read sizes from it.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1 << 20,
    "vocab_size": 32000,
}


def vllm_release():
    """The installed release, such as (0, 36), or None. It does not import vLLM."""
    try:
        return tuple(map(int, metadata.version("vllm").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return None


# Release 0.34 dropped the V1 runner, and split the capture sizes into two lists.
HAS_V1_RUNNER = (0, 0) < (vllm_release() or (0, 0)) < (0, 34)
HAS_TWO_GRAPH_LISTS = (vllm_release() or (0, 0)) >= (0, 34)


@cache
def set_up():
    """Prepares the process, once, and returns the folder of the model's config."""
    folder = Path(tempfile.mkdtemp(prefix="slotwise-peer-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "config.json").write_text(json.dumps(MODEL))
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(folder / "cache"))
    # Without bytecode, every import of vLLM takes three times as long.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False

    import torch

    torch.set_num_threads(1)
    _claim_graph_support()
    _stub_device()
    _register_model()
    _join_groups(folder / "store")
    return folder


def _claim_graph_support():
    import vllm.platforms
    from vllm.platforms.interface import Platform, PlatformEnum

    class HostPlatform(Platform):
        _enum = PlatformEnum.OOT
        device_name = device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"

        @classmethod
        def support_static_graph_mode(cls):
            return True

        @classmethod
        def is_pin_memory_available(cls):
            return False

        @classmethod
        def get_current_memory_usage(cls, device=None):
            return 0

        def get_global_graph_pool(self):
            return None

    vllm.platforms.current_platform = HostPlatform()


def _no_launch(*args, **kwargs):
    pass


def _stub_device():
    # First, since later modules bind what it patches: CUDA's events, streams and copies.
    import vllm.v1.worker.cpu.shm  # noqa: F401

    # isort: split
    from triton.runtime.interpreter import InterpretedFunction
    from vllm.v1.worker.gpu import buffer_utils

    InterpretedFunction.__getitem__ = lambda kernel, grid: _no_launch
    if HAS_V1_RUNNER:
        from vllm.v1.worker import block_table

        # V1's one kernel sits behind a Python launcher, which is part of the launch.
        block_table._COMPUTE_SLOT_MAPPING_KERNEL.__class__.__call__ = _no_launch
    # A GPU reads V2's pinned buffers in place. The fallback would add a copy to each write.
    buffer_utils.is_uva_available = lambda: True


def _register_model():
    from vllm.model_executor.models import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # Given only a name, vLLM inspects the class in a child process, which would import everything again.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def _join_groups(store):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel()


def vllm_config(stream_config, v2=True, compilation=None):
    """vLLM's config for the engine that a stream was recorded from.

    `compilation` is what a user would give as `--compilation-config`. It replaces the stream's graph settings.
    """
    if not (v2 or HAS_V1_RUNNER):
        raise ValueError("This release of vLLM has no V1 runner")
    folder = set_up()
    from vllm import config, envs

    envs.disable_envs_cache()
    if HAS_V1_RUNNER:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(v2))
    # As an engine does once it has started. Otherwise each step would parse variables again.
    envs.enable_envs_cache()
    max_model_len = stream_config["max_model_len"]
    num_drafts = stream_config.get("num_spec_tokens")
    # This drafter needs no model, and the V2 runner can build it.
    drafter = {"method": "ngram_gpu", "num_speculative_tokens": num_drafts, "prompt_lookup_max": 3}
    return config.VllmConfig(
        model_config=config.ModelConfig(
            model=str(folder), skip_tokenizer_init=True, dtype="float32", max_model_len=max_model_len
        ),
        cache_config=config.CacheConfig(
            block_size=stream_config["kv_groups"][0]["block_size"],
            enable_prefix_caching=stream_config["prefix_caching"],
            **_given(stream_config, "prefix_match_unit", "mamba_cache_mode"),
        ),
        scheduler_config=config.SchedulerConfig(
            max_model_len=max_model_len,
            is_encoder_decoder=False,
            max_num_seqs=stream_config["max_num_seqs"],
            max_num_batched_tokens=stream_config["max_num_batched_tokens"],
            async_scheduling=stream_config["async_scheduling"],
            **_given(stream_config, "long_prefill_token_threshold", "policy"),
            # 2 is the default, and the only depth before 0.35.
            **(
                {"async_scheduling_depth": depth}
                if (depth := stream_config.get("async_scheduling_depth") or 2) > 2
                else {}
            ),
        ),
        speculative_config=config.SpeculativeConfig(**drafter) if num_drafts else None,
        compilation_config=config.CompilationConfig(
            **(_compilation(stream_config) if compilation is None else compilation)
        ),
    )


def _given(stream_config, *names):
    return {name: stream_config[name] for name in names if stream_config.get(name) is not None}


def _compilation(stream_config):
    lists = _given(stream_config, "prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes")
    lists = lists or {"cudagraph_capture_sizes": stream_config["capture_sizes"]}
    return {"cudagraph_mode": stream_config["graph_mode"], **{name: list(sizes) for name, sizes in lists.items()}}
