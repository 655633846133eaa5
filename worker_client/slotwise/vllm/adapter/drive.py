"""What the paged worker reads from vLLM and hands back to it, where that differs by release.

vLLM loads the platform plugin while it is still being imported itself, so each function here imports what it needs.
"""

from contextlib import suppress
from operator import attrgetter
from typing import Any

# Options that the worker would ignore, by the attribute of vLLM's config that is true when one is set.
_OPTIONS = {
    "quantized models": "model_config.quantization",
    "multimodal models": "model_config.is_multimodal_model",
    "--cpu-offload-gb": "offload_config.uva.cpu_offload_gb",
    "--diffusion-config": "diffusion_config",
    "--ec-transfer-config": "ec_transfer_config",
    "--enable-lora": "lora_config",
    "--enable-prompt-embeds": "model_config.enable_prompt_embeds",
    "--hf-config-path": "model_config.hf_config_path",
    "--hf-overrides": "model_config.hf_overrides",
    "--kv-offloading-size": "cache_config.kv_offloading_size",
    "--kv-transfer-config": "kv_transfer_config",
    "--logits-processors": "model_config.logits_processors",
    "--prefix-match-unit": "cache_config.prefix_match_unit",
    "--profiler-config": "profiler_config.profiler",
    "--speculative-config": "speculative_config",
    "--weight-transfer-config": "weight_transfer_config",
}
# The same, for options that only some releases have. Nobody can set one that is absent.
OPTIONS_OF_SOME_RELEASES = {
    "--enable-return-routed-experts": "model_config.enable_return_routed_experts",  # Up to 0.30.
    "--return-sampling-mask": "model_config.return_sampling_mask",  # From 0.28.
    "--watermark-config": "watermark_config",  # From 0.30.
    "--aux-output-config": "aux_output_config.enabled",  # From 0.31.
    "--masked-token-ids": "model_config.masked_token_ids",  # From 0.35.
    "--model-share-config": "model_share_config",  # From 0.36.
}


def has_accelerator(but: object) -> bool:
    """Whether any of vLLM's platforms or platform plugins answers, other than that of the CPU and this one."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import load_plugins_by_group

    detectors = [detect for name, detect in builtin_platform_plugins.items() if name != "cpu"]
    for detect in (*detectors, *load_plugins_by_group("vllm.platform_plugins").values()):
        with suppress(Exception):  # vLLM takes an error for a no.
            if detect is not but and detect():
                return True
    return False


def unsupported_options(vllm_config: Any, worker_cls: str) -> list[str]:
    """The options that ask for something that the paged worker lacks."""
    import torch

    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    is_set = {
        "more than one rank": parallel.world_size > 1 or parallel.data_parallel_size > 1,
        "pooling models": model.runner_type != "generate",
        "a --dtype other than float32": model.dtype != torch.float32,
        **{option: attrgetter(path)(vllm_config) for option, path in _OPTIONS.items()},
        **{option: _read_if_present(vllm_config, path) for option, path in OPTIONS_OF_SOME_RELEASES.items()},
        "--kv-cache-dtype": vllm_config.cache_config.cache_dtype != "auto",
        "--load-format": vllm_config.load_config.load_format != "auto",
        # Under priorities, any number of preempted requests could hold a fixed row.
        "--scheduling-policy priority": vllm_config.scheduler_config.policy != "fcfs",
        "--worker-cls": parallel.worker_cls not in ("auto", worker_cls),
    }
    return [option for option, value in is_set.items() if value]


def _read_if_present(vllm_config: Any, path: str) -> Any:
    try:
        return attrgetter(path)(vllm_config)
    except AttributeError:
        return None


def kv_cache_spec(**shape: Any) -> Any:
    """What a layer of full attention needs from the KV cache, as the engine asks for it up to 0.34."""
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    return FullAttentionSpec(**shape)


def kv_cache_layer_config(**shape: Any) -> Any:
    """The same from 0.35, where the manager of a layer's blocks says how the layer attends."""
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec

    return FullAttentionManager.layer_config(AttentionSpec(**shape))


def runner_output(req_ids: list[str], sampled_token_ids: list[list[int]]) -> Any:
    """A step's ModelRunnerOutput. A request in mid-prefill has an empty list of tokens."""
    from vllm.v1.outputs import ModelRunnerOutput

    fields: dict[str, Any] = {"req_ids": req_ids, "sampled_token_ids": sampled_token_ids}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # Up to 0.33.
        fields["req_id_to_index"] = {req_id: index for index, req_id in enumerate(req_ids)}
    return ModelRunnerOutput(**fields)
