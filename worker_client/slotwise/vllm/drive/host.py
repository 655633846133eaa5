"""The platform that runs the paged worker under vLLM's engine, and refuses what that worker lacks."""

from typing import Any

import torch

from slotwise.planner.errors import ConfigError
from slotwise.vllm.adapter.drive import unsupported_options
from slotwise.vllm.adapter.releases import explain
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
        try:
            asked = unsupported_options(vllm_config, WORKER)
        except AttributeError as error:
            raise ConfigError(explain(error), VARIABLE) from error
        if asked:
            raise ConfigError(f"the paged worker does not support {', '.join(asked)}", VARIABLE)
        vllm_config.parallel_config.worker_cls = WORKER
        cls._vocab_size = vllm_config.model_config.get_vocab_size()

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        """This runs in the front end, so a refusal costs one request and not the engine."""
        from slotwise.vllm.drive.sampling import require_supported  # vLLM is still being imported when this file is.

        require_supported(processed_inputs["prompt_token_ids"], cls._vocab_size, params)
