"""Whether and where a stock engine's steps are timed."""

import os
from typing import Any

from slotwise.client.timer import StepTimer
from slotwise.vllm.adapter.gaudi_seam import is_gaudi
from slotwise.vllm.adapter.hooks import worker_device, worker_runner
from slotwise.vllm.observe.log import logger

VARIABLE = "SLOTWISE_DEVICE_TIMER"


def timer_for(worker: Any) -> StepTimer:
    """Recording an event is untested on a Gaudi device and might stall it, so there it must be asked for."""
    default = "off" if is_gaudi(worker_runner(worker)) else "on"
    if (wanted := os.environ.get(VARIABLE, "").strip().lower() or default) not in ("on", "off"):
        logger.warning("Slotwise takes %s as %s, since it must be on or off", VARIABLE, wanted := default)
    if wanted == "off":
        logger.info("Slotwise times this engine's steps only on the host. %s=on times them on the device", VARIABLE)
    return StepTimer(worker_device(worker) if wanted == "on" else None, logger)
