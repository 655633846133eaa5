"""The general plugin: with SLOTWISE_OBSERVE set, a stock vLLM reports its steps to a sidecar."""

import functools
import logging
import os
from typing import Any

# Under vLLM's own logger, whose handlers are the only ones in its processes.
logger = logging.getLogger("vllm.slotwise")


def register() -> None:
    """vLLM calls this in each of its processes, and would not start if it raised."""
    if target := os.environ.get("SLOTWISE_OBSERVE", "").strip():
        try:
            _wrap_workers(target)
            _reach_ray()
        except Exception:
            logger.exception("Slotwise cannot observe this release of vLLM")


def _wrap_workers(target: str) -> None:
    from slotwise.vllm.observe.observer import Observer
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute_model, shutdown = WorkerWrapperBase.execute_model, WorkerWrapperBase.shutdown
    if hasattr(execute_model, "is_observed"):
        return

    @functools.wraps(execute_model)
    def observed_execute_model(wrapper: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        # Not getattr, which the wrapper passes on to its worker.
        own, runner = vars(wrapper), getattr(wrapper.worker, "model_runner", None)
        observer = own.get("slotwise_observer")
        if observer is None or own.get("slotwise_runner") is not runner:  # vllm-gaudi can swap models.
            if observer:
                observer.close(wait=False)
            observer = Observer(target, wrapper.worker)
            own.update(slotwise_observer=observer, slotwise_runner=runner)
        observer.before_step(scheduler_output)
        return execute_model(wrapper, scheduler_output, *args, **kwargs)

    @functools.wraps(shutdown)
    def observed_shutdown(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if observer := vars(wrapper).get("slotwise_observer"):
            observer.close()
            wrapper.slotwise_runner = None
        return shutdown(wrapper, *args, **kwargs)

    vars(observed_execute_model)["is_observed"] = True
    WorkerWrapperBase.execute_model, WorkerWrapperBase.shutdown = observed_execute_model, observed_shutdown
    logger.info("Slotwise is loaded, and waits for a worker's first step")


def _reach_ray() -> None:
    from vllm import envs
    from vllm.ray import ray_env

    # Engines that Ray starts, for data parallelism, get only the variables that vLLM lists.
    ray_env.DEFAULT_ENV_VAR_PREFIXES.update(("SLOTWISE_OBSERVE", "SLOTWISE_TLS_"))
    if not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True):
        logger.warning("Slotwise sees no step of Ray's older executor; unset VLLM_USE_RAY_V2_EXECUTOR_BACKEND")
