"""The general plugin. With SLOTWISE_OBSERVE a stock vLLM reports its steps, and with SLOTWISE_DRIVE it takes plans."""

import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

from slotwise.vllm.gaudi.slicing import guard_bucket_file
from slotwise.vllm.observe.log import logger

_VARIABLES = "SLOTWISE_DRIVE", "SLOTWISE_OBSERVE"
# Set once the sidecar is being told of a failure to load, so that the engine's other processes do not tell it again.
_TOLD = "SLOTWISE_OBSERVE_TOLD"
_NOTICE_PROGRAM = """
import sys
sys.path = [entry for entry in sys.path if entry]  # Not the current folder, whose files could shadow modules.
from slotwise.vllm.observe.notice import hold_until_input_closes
hold_until_input_closes(*sys.argv[1:])
"""


def register() -> None:
    """vLLM calls this in each of its processes, and would not start if it raised."""
    guard_bucket_file(os.environ)
    drive, observe = (os.environ.get(name, "").strip() for name in _VARIABLES)
    if not (drive or observe):
        return
    from slotwise.vllm.adapter.releases import explain

    try:
        is_first_call = _hook_workers(drive, observe)
    except Exception as error:
        logger.exception("Slotwise cannot observe this release of vLLM: %s", explain(error))
        with suppress(OSError, ValueError):
            _tell_from_a_process(observe or drive, explain(error))
        return
    try:
        if is_first_call:
            _reach_ray()
    except Exception as error:
        logger.warning("Slotwise may not reach workers that Ray starts. %s", explain(error))


def _hook_workers(drive: str, observe: str) -> bool:
    from slotwise.vllm.adapter.hooks import hook_workers, worker_and_runner
    from slotwise.vllm.adapter.warm_up import measure_warm_up
    from slotwise.vllm.attached import Attached, prepare_to_drive

    def on_start(wrapper: Any) -> None:
        # Not as the plugin loads. From 0.31, `vllm serve` loads plugins before it sets up logging, which loses
        # the line, and a forked process does not load them again.
        logger.info("Slotwise is loaded, and waits for a worker's first step")
        with suppress(Exception):
            measure_warm_up(worker_and_runner(wrapper)[0])
        if drive:
            prepare_to_drive(worker_and_runner(wrapper)[0])

    def before_step(wrapper: Any, scheduler_output: Any) -> None:
        own, (worker, runner) = vars(wrapper), worker_and_runner(wrapper)
        attached = own.get("slotwise_attached")
        if attached is None or own.get("slotwise_runner") is not runner:  # vllm-gaudi can swap models.
            if attached:
                attached.close(wait=False)
            attached = Attached(worker, drive, observe)
            own.update(slotwise_attached=attached, slotwise_runner=runner)
        attached.before_step(scheduler_output)

    def after_step(wrapper: Any) -> None:
        if attached := vars(wrapper).get("slotwise_attached"):
            attached.after_step()

    def on_shutdown(wrapper: Any) -> None:
        if attached := vars(wrapper).pop("slotwise_attached", None):
            attached.close(wait=True)

    return hook_workers(on_start, before_step, after_step, on_shutdown)


def _reach_ray() -> None:
    from slotwise.vllm.adapter.hooks import pass_on_through_ray, ray_bypasses_hooks

    pass_on_through_ray(*_VARIABLES, "SLOTWISE_DEVICE_", "SLOTWISE_PREFILL_", "SLOTWISE_TLS_")
    if ray_bypasses_hooks():
        logger.warning("Slotwise sees no step of Ray's older executor; unset VLLM_USE_RAY_V2_EXECUTOR_BACKEND")


def _tell_from_a_process(target: str, detail: str) -> None:
    """Not from a thread, since vLLM may yet fork this process, and gRPC's threads do not survive that safely."""
    if _TOLD in os.environ:
        return
    os.environ[_TOLD] = "1"
    # The writing end is never closed here, so the child's input ends when the engine's processes have.
    reading, _ = os.pipe()
    try:
        command = [sys.executable, "-c", _NOTICE_PROGRAM, target, detail]
        subprocess.Popen(command, stdin=reading, stdout=subprocess.DEVNULL)
    finally:
        os.close(reading)
