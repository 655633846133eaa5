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
        if (observer := vars(wrapper).get("slotwise_observer")) is None:
            observer = wrapper.slotwise_observer = Observer(target, wrapper.worker)
        observer.before_step(scheduler_output)
        return execute_model(wrapper, scheduler_output, *args, **kwargs)

    @functools.wraps(shutdown)
    def observed_shutdown(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if observer := vars(wrapper).get("slotwise_observer"):
            observer.close()
        return shutdown(wrapper, *args, **kwargs)

    vars(observed_execute_model)["is_observed"] = True
    WorkerWrapperBase.execute_model, WorkerWrapperBase.shutdown = observed_execute_model, observed_shutdown
