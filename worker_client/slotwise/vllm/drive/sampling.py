"""The sampling parameters that the worker honours. Any other is refused, one that a later vLLM adds included."""

from typing import Any

import torch

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, SamplingType

_SAMPLED_HERE = {"temperature", "min_p", "top_k", "top_p", "seed"}
# The scheduler and the front end see to these.
_LEFT_TO_VLLM = {
    *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection", "skip_reading_prefix_cache"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("output_kind", "output_text_buffer_length", "stream_interval", "skip_clone", "flat_logprobs", "watermarking"),
}
_DEFAULTS = SamplingParams()
_LACKING = [
    name for name in SamplingParams.__struct_fields__ if name[0] != "_" and name not in _SAMPLED_HERE | _LEFT_TO_VLLM
]


def require_supported(prompt: list[int], vocab_size: int, params: Any) -> None:
    if max(prompt, default=0) >= vocab_size:  # vLLM lets through what only the tokenizer knows.
        raise VLLMValidationError(f"The model has no token {max(prompt)}", parameter="prompt")
    for name in _LACKING:
        value, default = getattr(params, name), getattr(_DEFAULTS, name)
        is_unset = not value if isinstance(value, (list, dict)) else value is None or (value == default) is True
        if not is_unset:
            raise VLLMValidationError(f"Slotwise's paged worker does not support {name}", parameter=name)


def sample(params: Any, position: int, logits: torch.Tensor) -> int:
    """Applies the parameters in vLLM's order."""
    if params.sampling_type == SamplingType.GREEDY:
        return int(logits.argmax())
    probs = (logits / params.temperature).softmax(-1)
    kept = probs[probs >= params.min_p * probs.max()].sort(descending=True).values
    if params.top_k > 0:
        kept = kept[: min(params.top_k, len(kept))]
    if params.top_p < 1:
        kept = kept[: 1 + int((kept.cumsum(0)[:-1] < params.top_p * kept.sum()).sum())]
    # Seeding each position anew leaves no state for a preemption to upset.
    generator = None if params.seed is None else torch.Generator().manual_seed(hash((params.seed, position)))
    # Drawn in the vocabulary's order: the sorted one changes with rounding, and so with the batch.
    return int(torch.multinomial(probs * (probs >= kept[-1]), 1, generator=generator))
