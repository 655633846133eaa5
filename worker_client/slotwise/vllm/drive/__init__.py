"""The platform plugin. Every vLLM beside Slotwise imports this, so it loads nothing more until it is asked for."""

import os

VARIABLE = "SLOTWISE_DRIVE"


def platform() -> str | None:
    """The example worker's platform, only for a host that has no other: an active plugin would displace it."""
    if not os.environ.get(VARIABLE, "").strip():
        return None
    from slotwise.vllm.adapter.drive import has_accelerator

    return None if has_accelerator(but=platform) else "slotwise.vllm.drive.host.DrivePlatform"
