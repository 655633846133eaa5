"""Getting between vLLM's executors and their workers."""

import functools
from collections.abc import Callable
from typing import Any


def hook_workers(
    on_start: Callable[[Any], None],
    before_step: Callable[[Any, Any], None],
    after_step: Callable[[Any], None],
    on_shutdown: Callable[[Any], None],
) -> bool:
    """Each gets the worker's wrapper, and `before_step` its SchedulerOutput too. False if already hooked."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    # All are read before any is replaced, so that a release that lacks one is left as it was.
    init_worker, shutdown = WorkerWrapperBase.init_worker, WorkerWrapperBase.shutdown
    execute_model = WorkerWrapperBase.execute_model
    if hasattr(execute_model, "is_observed"):
        return False

    @functools.wraps(init_worker)
    def observed_init_worker(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = init_worker(wrapper, *args, **kwargs)
        on_start(wrapper)
        return result

    @functools.wraps(execute_model)
    def observed_execute_model(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        before_step(wrapper, args[0] if args else kwargs.get("scheduler_output"))
        if (result := execute_model(wrapper, *args, **kwargs)) is not None:  # Otherwise `sample_tokens` ends the step.
            after_step(wrapper)
        return result

    def observed_sample_tokens(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = sample_tokens(wrapper)(*args, **kwargs)
        after_step(wrapper)
        return result

    def sample_tokens(wrapper: Any) -> Any:
        """A wrapper has none of its own, and passes the name on to its worker."""
        worker = wrapper.worker
        return worker.sample_tokens

    @functools.wraps(shutdown)
    def observed_shutdown(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        on_shutdown(wrapper)
        return shutdown(wrapper, *args, **kwargs)

    vars(observed_execute_model)["is_observed"] = True
    WorkerWrapperBase.init_worker, WorkerWrapperBase.shutdown = observed_init_worker, observed_shutdown
    WorkerWrapperBase.execute_model = observed_execute_model
    WorkerWrapperBase.sample_tokens = observed_sample_tokens
    return True


def worker_and_runner(wrapper: Any) -> tuple[Any, Any]:
    """This never raises, since it runs at each step even of an engine that cannot be read."""
    # A wrapper passes unknown names on to its worker, so it can stand in for one that is kept under another name.
    worker = vars(wrapper).get("worker", wrapper)
    return worker, worker_runner(worker)


def worker_runner(worker: Any) -> Any:
    return getattr(worker, "model_runner", None)


def worker_device(worker: Any) -> Any:
    return getattr(worker, "device", None)


def rank_and_model(worker: Any) -> tuple[Any, str]:
    """As much as can still be read of a worker that is not understood."""
    model = getattr(getattr(worker, "vllm_config", None), "model_config", None)
    return getattr(worker, "rank", 0), str(getattr(model, "served_model_name", None) or "")


def pass_on_through_ray(*prefixes: str) -> None:
    """Engines that Ray starts, for data parallelism, get only the variables that vLLM lists."""
    from vllm.ray import ray_env

    ray_env.DEFAULT_ENV_VAR_PREFIXES.update(prefixes)


def ray_bypasses_hooks() -> bool:
    """Ray's older executor, an option up to 0.32, calls the runner directly."""
    from vllm import envs

    return not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True)
