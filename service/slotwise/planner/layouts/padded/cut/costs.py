"""What a prefill pass of a given shape takes, in memory and in work."""

from typing import Any

from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.settings import PaddedSettings

_MOST_BYTES = 2**63 - 1


@kernel
def attention_bytes(settings: PaddedSettings, rows: Any, query: Any, blocks: Any) -> tuple[Any, Any, Any, Any]:
    """The fields of AttentionBytes. Pass floats where integers could overflow."""
    context = blocks * settings.context_block_size
    pairs = rows * query * (context + query) * settings.dtype_bytes
    per_token = 2 * rows * settings.kv_width * settings.dtype_bytes
    # A fused kernel masks a plain causal pass by itself.
    has_bias = blocks > 0 or settings.merged_prefill or settings.num_unfused_heads > 0
    joined = per_token * (context + query) * (blocks > 0)
    return pairs * has_bias, per_token * context, joined, pairs * settings.num_unfused_heads


@kernel
def whole_attention_bytes(settings: PaddedSettings, rows: int, query: int, blocks: int) -> tuple[int, int, int, int]:
    """The same as integers. A part that would overflow is the largest that fits."""
    exact = attention_bytes(settings, rows, query, blocks)
    rough = attention_bytes(settings, float(rows), float(query), float(blocks))
    return (
        exact[0] if rough[0] < _MOST_BYTES else _MOST_BYTES,
        exact[1] if rough[1] < _MOST_BYTES else _MOST_BYTES,
        exact[2] if rough[2] < _MOST_BYTES else _MOST_BYTES,
        exact[3] if rough[3] < _MOST_BYTES else _MOST_BYTES,
    )


@kernel
def is_over_budget(settings: PaddedSettings, rows: int, query: int, blocks: int) -> bool:
    bias, gathered, joined, scores = attention_bytes(settings, float(rows), float(query), float(blocks))
    is_over: bool = 0 < settings.memory_budget < bias + gathered + joined + scores
    return is_over


@kernel
def pass_cost(settings: PaddedSettings, rows: int, query: int, blocks: int) -> float:
    """In tokens: each padded one, its attention over the keys, and the launch."""
    keys = float(blocks) * settings.context_block_size + query
    return float(rows) * query * (1 + keys / settings.attention_parity_tokens) + settings.launch_cost
