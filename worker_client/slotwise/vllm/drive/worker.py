"""The paged worker, behind the interface that vLLM's engine calls."""

import os
from collections.abc import Callable
from typing import Any

import torch

from slotwise.client import Config, connect
from slotwise.paged import PagedModel, PagedWorker
from slotwise.vllm import to_step
from slotwise.vllm.adapter.config import cache_settings, graph_settings
from slotwise.vllm.adapter.drive import kv_cache_layer_config, kv_cache_spec, runner_output
from slotwise.vllm.drive import VARIABLE
from slotwise.vllm.drive.sampling import sample
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

DEFAULT_CACHE_BYTES = 2**30


class DriveRunner:
    """Turns a SchedulerOutput of either format into a ModelRunnerOutput."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, model: PagedModel) -> None:
        self.vllm_config, self.kv_cache_config = vllm_config, kv_cache_config
        config = Config.from_dict(cache_settings(vllm_config, kv_cache_config) | graph_settings(vllm_config))
        self.planner = connect(os.environ[VARIABLE], config)
        self._worker = PagedWorker(model, self.planner, self._sample)
        self._params: dict[str, Any] = {}

    def run(self, scheduler_output: Any) -> Any:
        for req_id in scheduler_output.finished_req_ids:
            self._params.pop(req_id, None)
        new = scheduler_output.scheduled_new_reqs
        self._params |= {request.req_id: request.sampling_params for request in new}
        prompts = {request.req_id: request.prefill_token_ids or request.prompt_token_ids for request in new}
        sampled = self._worker.execute(to_step(scheduler_output), prompts)

        req_ids = list(scheduler_output.num_scheduled_tokens)
        return runner_output(req_ids, [[sampled[req_id]] if req_id in sampled else [] for req_id in req_ids])

    def _sample(self, req_id: str, position: int, logits: torch.Tensor) -> int:
        return sample(self._params[req_id], position, logits)


class DriveWorker(WorkerBase):  # type: ignore[misc]
    model_runner: DriveRunner

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        torch.manual_seed(self.model_config.seed)
        if not torch.accelerator.is_available():  # vLLM calls these at exit, and they would raise.
            torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config = self.model_config
        self._model = PagedModel.load(
            config.model,
            revision=config.revision,
            code_revision=config.code_revision,
            trust_remote_code=config.trust_remote_code,
            token=config.hf_token,
            cache_dir=self.load_config.download_dir,
        )

    def get_model(self) -> Any:
        return self._model.module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return self._describe_layers(kv_cache_spec)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """An engine calls either this or `get_kv_cache_spec`."""
        return self._describe_layers(kv_cache_layer_config)

    def _describe_layers(self, describe: Callable[..., Any]) -> dict[str, Any]:
        model, block_size = self._model, self.cache_config.block_size
        needs = describe(
            block_size=block_size, num_kv_heads=model.num_kv_heads, head_size=model.head_size, dtype=torch.float32
        )
        return {f"layers.{layer}": needs for layer in range(model.num_layers)}

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or DEFAULT_CACHE_BYTES

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.model_runner = DriveRunner(self.vllm_config, kv_cache_config, self._model)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """The engine asks for the output with `sample_tokens`, unless the step has no tokens."""
        self._output = self.model_runner.run(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._output

    def reset_encoder_cache(self) -> None:
        """There is none, but the engine asks when it pauses."""

    def shutdown(self) -> None:
        if self.model_runner is not None:
            self.model_runner.planner.close()
