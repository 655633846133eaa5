"""The adapters for vLLM. Importing this does not import vLLM."""

from slotwise.vllm.steps import to_step

__all__ = ["to_step"]
