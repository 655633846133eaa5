"""A Hugging Face causal model, whose attention the caller supplies."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from slotwise.client import ConfigError
from slotwise.paged.attention import attention

# Called once for each layer, with its index, the queries, the keys and values, and the scale.
Attend = Callable[[int, torch.Tensor, torch.Tensor, float | None], torch.Tensor]

_PROBE_LEN = 8


def _hand_over(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """What transformers calls as attention. It passes on the model's keyword arguments, and so our `attend`."""
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise ValueError(f"its attention takes {name}")
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    return options["attend"](module.layer_idx, q, torch.stack([k, v], 1), options.get("scaling"))[None], None


AttentionInterface.register("slotwise", _hand_over)


class PagedModel:
    """Takes over a float32 model in which tokens meet only in plain causal attention, and refuses any other."""

    def __init__(self, module: Any) -> None:
        self.module = module.eval().requires_grad_(False)
        self.device = module.device
        self.vocab_size: int = module.get_input_embeddings().num_embeddings
        try:
            self.max_model_len = _max_model_len(module.config)
            self.num_layers, self.num_kv_heads, self.head_size = self._probe()
        except Exception as error:  # A model that does not fit can fail in any way.
            raise ConfigError(f"the paged worker cannot run {type(module).__name__}: {error}", "model") from error

    @classmethod
    def load(cls, name: str, device: str = "cpu", **options: Any) -> "PagedModel":
        """From the Hugging Face hub or a folder. `options` go to `from_pretrained`."""
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ConfigError(f"{device} cannot be used: {str(error).splitlines()[0]}", "device") from None
        try:
            module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
        except (OSError, ValueError, ImportError) as error:
            problem = f"{name} cannot be loaded as a causal model: {str(error).splitlines()[0]}"
            raise ConfigError(problem, "model") from error
        return cls(module.to(device))

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, logits_indices: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        """Only attention cares whose a token is, so the model gets any batch as one row."""
        ids, positions, keep = (
            each.flatten().to(self.device).long() for each in (input_ids, positions, logits_indices)
        )
        output = self.module(
            ids[None], position_ids=positions[None], logits_to_keep=keep, use_cache=False, attend=attend
        )
        return output.logits[0]

    def _probe(self) -> tuple[int, int, int]:
        """Run a few tokens as a prefill and a decode, beside the model's own attention. Returns the cache's sizes."""
        if self.module.dtype != torch.float32:
            raise ValueError(f"it is in {self.module.dtype}, not float32")
        if not self.module.is_backend_compatible():
            raise ValueError("it does not use the attention interface of transformers")
        positions = torch.arange(min(_PROBE_LEN, self.max_model_len), device=self.device)
        input_ids = (positions + 1) * self.vocab_size // (_PROBE_LEN + 1)
        expected = self.module(input_ids[None], use_cache=False).logits[0, -1:]
        self.module.set_attn_implementation("slotwise")
        cache: dict[int, torch.Tensor] = {}

        def attend(layer: int, query: torch.Tensor, key_value: torch.Tensor, scale: float | None) -> torch.Tensor:
            read = cache[layer] = torch.cat([cache.get(layer, key_value[:0]), key_value])
            return attention(query, read, positions[: len(read)] <= positions[: len(read)][-len(query) :, None], scale)

        for chunk in slice(-1), slice(-1, None):
            logits = self.forward(input_ids[chunk], positions[chunk], positions[:1], attend)
        if logits.shape != expected.shape or not (logits - expected).abs().max() <= 1e-3 * expected.std():
            raise ValueError("its logits change when its attention is paged")
        shapes = {each.shape[2:] for each in cache.values()}
        if len(shapes) != 1:
            raise ValueError("its layers differ in their heads")
        num_kv_heads, head_size = shapes.pop()
        return max(cache) + 1, num_kv_heads, head_size


def _max_model_len(config: Any) -> int:
    """Up to here a token sees all before it, and its rotation does not depend on the others in its batch."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
        "chunked_attention",
    }
    if kinds:
        raise ValueError(f"it has layers of type {', '.join(sorted(kinds))}")
    limits = [
        getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window", "attention_chunk_size")
    ]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limits.append(rope["original_max_position_embeddings"])
    if not any(limits):
        raise ValueError("its config has no max_position_embeddings")
    return int(min(filter(None, limits)))
