"""Measuring what an engine's capturing or compiling of its shapes takes."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_KEPT_AS = "slotwise_warm_up"


def measure_warm_up(worker: Any) -> None:
    """Call this before the worker warms up. It has no runner yet, so the runner is wrapped only then."""
    own_warm_up = worker.compile_or_warm_up_model

    def warm_up(*args: Any, **kwargs: Any) -> Any:
        unwrap = None
        with suppress(Exception):  # A runner that captures nothing has nothing to measure.
            unwrap = _wrap_capture(worker.model_runner)
        try:
            return own_warm_up(*args, **kwargs)
        finally:
            if unwrap:
                unwrap()

    worker.compile_or_warm_up_model = warm_up


def measured_warm_up(runner: Any) -> tuple[float, int | None] | None:
    """Its seconds and its bytes of device memory."""
    found: tuple[float, int | None] | None = vars(runner).get(_KEPT_AS)
    return found


def _wrap_capture(runner: Any) -> Callable[[], object]:
    own, hpu_runner = vars(runner), runner
    is_gaudi = hasattr(runner, "bucketing_manager")
    capture = hpu_runner.warmup_graphs if is_gaudi else runner.capture_model
    name = "warmup_graphs" if is_gaudi else "capture_model"
    earlier = own.get(name)

    def measured(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = capture(*args, **kwargs)
        # vllm-gaudi warms prompts and then decodes, and returns the memory first among other things.
        memory = result[0] if isinstance(result, tuple) and result else result
        seconds, total = own.get(_KEPT_AS) or (0.0, None)
        if isinstance(memory, (int, float)) and 0 < memory < 2**60:
            total = (total or 0) + int(memory)
        own[_KEPT_AS] = seconds + time.perf_counter() - started, total
        return result

    own[name] = measured
    return lambda: own.update({name: earlier}) if earlier else own.pop(name, None)
