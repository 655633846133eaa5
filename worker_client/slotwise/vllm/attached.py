"""What the two variables ask of one worker: to drive its runner, to observe it, or both."""

from typing import Any

from slotwise.client.planner import EMBEDDED, connect
from slotwise.planner.config import Config
from slotwise.vllm.adapter.gaudi_seam import is_gaudi, is_gaudi_host
from slotwise.vllm.adapter.hooks import worker_runner
from slotwise.vllm.adapter.releases import explain
from slotwise.vllm.gaudi.driver import Driver
from slotwise.vllm.gaudi.settings import prepare_warm_up
from slotwise.vllm.observe.log import logger
from slotwise.vllm.observe.observer import Observer


def prepare_to_drive(worker: Any) -> None:
    """The kernels are loaded before the engine serves, since a first compile takes a minute."""
    try:
        if is_gaudi_host():
            prepare_warm_up(worker)
            connect(EMBEDDED, Config(profile="gaudi", num_blocks=1, max_num_seqs=1, max_model_len=128)).close()
    except Exception as error:
        logger.warning("Slotwise cannot prepare for the first step: %s", explain(error))


class Attached:
    def __init__(self, worker: Any, drive: str, observe: str) -> None:
        self._driver: Driver | None = None
        if drive and not type(worker).__module__.startswith("slotwise."):  # The example worker drives itself.
            self._driver = _driver_for(drive, worker)
            if drive != EMBEDDED:  # A sidecar that plans the steps has counted them.
                observe = "" if self._driver and self._driver.planner else observe or drive
        self._observer = Observer(observe, worker) if observe else None

    def before_step(self, scheduler_output: Any) -> None:
        if self._observer:
            self._observer.before_step(scheduler_output)

    def after_step(self) -> None:
        if self._observer:
            self._observer.after_step()

    def close(self, wait: bool) -> None:
        if self._observer:
            self._observer.close(wait)
        if self._driver:
            self._driver.close()


def _driver_for(target: str, worker: Any) -> Driver | None:
    runner = worker_runner(worker)
    if not is_gaudi(runner):
        kind = type(runner or worker)
        logger.warning("Slotwise does not drive %s.%s, and can only observe it", kind.__module__, kind.__qualname__)
        return None
    try:
        return Driver(target, worker)
    except Exception as error:
        logger.warning(
            "Slotwise does not drive this release of vllm-gaudi, and can only observe it. %s", explain(error)
        )
        return None
