"""The platform that runs the paged worker under vLLM's engine, and refuses what that worker lacks."""

from typing import Any

import torch

from slotwise.planner.errors import ConfigError
from slotwise.vllm.drive import VARIABLE
from vllm.platforms.interface import Platform, PlatformEnum

WORKER = "slotwise.vllm.drive.worker.DriveWorker"


class DrivePlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    _vocab_size: int

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32]

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        """vLLM then resolves the graph mode and sizes as on CUDA. Batches are padded to them, but none is captured."""
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.model_config is None:  # vLLM makes such a config for its defaults.
            return
        if asked := [option for option, is_set in _lacking(vllm_config).items() if is_set]:
            raise ConfigError(f"the paged worker does not support {', '.join(asked)}", VARIABLE)
        vllm_config.parallel_config.worker_cls = WORKER
        cls._vocab_size = vllm_config.model_config.get_vocab_size()

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        """This runs in the front end, so a refusal costs one request and not the engine."""
        from slotwise.vllm.drive.sampling import require_supported  # vLLM is still being imported when this file is.

        require_supported(processed_inputs["prompt_token_ids"], cls._vocab_size, params)


def _lacking(config: Any) -> dict[str, object]:
    """By option, whether it asks for something that the worker would otherwise ignore."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    return {
        "more than one rank": parallel.world_size > 1 or parallel.data_parallel_size > 1,
        "pooling models": model.runner_type != "generate",
        "multimodal models": model.is_multimodal_model,
        "quantized models": model.quantization,
        "--aux-output-config": config.aux_output_config.enabled,
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--diffusion-config": config.diffusion_config,
        "a --dtype other than float32": model.dtype != torch.float32,
        "--ec-transfer-config": config.ec_transfer_config,
        "--enable-lora": config.lora_config,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--hf-config-path": model.hf_config_path,
        "--hf-overrides": model.hf_overrides,
        "--kv-cache-dtype": cache.cache_dtype != "auto",
        "--kv-offloading-size": cache.kv_offloading_size,
        "--kv-transfer-config": config.kv_transfer_config,
        "--load-format": config.load_config.load_format != "auto",
        "--logits-processors": model.logits_processors,
        "--prefix-match-unit": cache.prefix_match_unit,
        "--profiler-config": config.profiler_config.profiler,
        "--return-sampling-mask": model.return_sampling_mask,
        # Under priorities, any number of preempted requests could hold a fixed row.
        "--scheduling-policy priority": config.scheduler_config.policy != "fcfs",
        "--speculative-config": config.speculative_config,
        "--watermark-config": config.watermark_config,
        "--weight-transfer-config": config.weight_transfer_config,
        "--worker-cls": parallel.worker_cls not in ("auto", WORKER),
    }
