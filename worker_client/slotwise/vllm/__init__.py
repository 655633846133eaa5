"""Slotwise inside vLLM. Every vLLM beside Slotwise imports this to find the plugins, so it imports nothing itself."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.vllm.steps import to_step

__all__ = ["to_step"]


def __getattr__(name: str) -> Any:
    if name != "to_step":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from slotwise.vllm.steps import to_step

    globals()[name] = to_step
    return to_step
