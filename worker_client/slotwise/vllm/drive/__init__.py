"""The platform plugin. Every vLLM beside Slotwise imports this, so it loads nothing more until it is asked for."""

import os

VARIABLE = "SLOTWISE_DRIVE"


def platform() -> str | None:
    """An active platform plugin displaces CUDA."""
    return "slotwise.vllm.drive.host.DrivePlatform" if os.environ.get(VARIABLE) else None
