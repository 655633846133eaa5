"""Each axis's bounds under each strategy, and so its values. They are vllm-gaudi's."""

from typing import NamedTuple

from slotwise.planner.errors import ConfigError
from slotwise.planner.layouts.padded.buckets.series import exponential, linear, padding_aware
from slotwise.planner.limits import MAX_AXIS_STEPS
from slotwise.planner.settings.bucketing import Axis, Bucketing, Capacity, ceil_div

LONG_CONTEXT = 8192
# A shared block counts once per reader, so a decode batch can list more blocks than the cache has.
_MAX_READERS_PER_BLOCK = 3
_MERGED_STEP_FACTOR = 4


class _Bounds(NamedTuple):
    min: int
    step: int
    max: int
    pad_max: int
    pad_percent: int = 25

    def under(self, overrides: Axis) -> "_Bounds":
        return self._replace(**overrides.model_dump(exclude_none=True))


def prompt_axes(capacity: Capacity, bucketing: Bucketing) -> tuple[list[int], list[int], list[int]]:
    """Rows, query tokens and context blocks."""
    if bucketing.strategy == "exp":
        return _exponential_prompt_axes(capacity, bucketing)
    size, budget, seqs = capacity.block_size, capacity.max_num_batched_tokens, capacity.max_prefill_seqs
    rows = _Bounds(1, 1, seqs, ceil_div(seqs, 4)).under(bucketing.prompt_bs)
    query = _Bounds(size, size, budget, ceil_div(budget, 4)).under(bucketing.prompt_query)
    room = capacity.max_model_len - query.min
    if room < 0 and bucketing.prompt_ctx.max is None and bucketing.strategy == "lin":
        raise ConfigError(f"is below the shortest query bucket, {query.min}", "max_model_len")
    step, most = (1, room // size) if bucketing.strategy == "lin" else (2, ceil_div(room, size))
    if capacity.merged_prefill:
        query = query._replace(step=query.step * _MERGED_STEP_FACTOR, max=budget)
        step, most = _MERGED_STEP_FACTOR, most * seqs
    context = _Bounds(0, step, most, ceil_div(budget, size)).under(bucketing.prompt_ctx)
    return (
        [1] if capacity.merged_prefill else _values(rows, bucketing, "prompt_bs"),
        _values(query, bucketing, "prompt_query"),
        _values(context, bucketing, "prompt_ctx"),
    )


def decode_axes(capacity: Capacity, bucketing: Bucketing) -> tuple[list[int], list[int]]:
    """Rows and blocks."""
    make = _exponential_decode_axes if bucketing.strategy == "exp" else _stepped_decode_axes
    rows, blocks = make(capacity, bucketing)
    if capacity.contiguous_pa and blocks[-1] < capacity.num_blocks:
        blocks.append(capacity.num_blocks)
    return rows, blocks


def _exponential_prompt_axes(capacity: Capacity, bucketing: Bucketing) -> tuple[list[int], list[int], list[int]]:
    size, budget, length = capacity.block_size, capacity.max_num_batched_tokens, capacity.max_model_len
    seqs, exact_top = capacity.max_prefill_seqs, capacity.contiguous_pa
    shortest = 1 if bucketing.prompt_query.min == 1 else size
    context = max(1, (length - (budget if length >= LONG_CONTEXT else shortest)) // size)
    factor, num_contexts = (_MERGED_STEP_FACTOR, seqs) if capacity.merged_prefill else (1, 1)
    return (
        [1] if capacity.merged_prefill else exponential(1, 2, seqs, _log2(seqs) + 1, exact_top),
        exponential(shortest, size * factor, budget, _log2(budget), exact_top),
        exponential(0, factor, context * num_contexts, max(_log2(context) + 1, 2), exact_top),
    )


def _exponential_decode_axes(capacity: Capacity, bucketing: Bucketing) -> tuple[list[int], list[int]]:
    seqs, exact_top = capacity.max_num_seqs, capacity.contiguous_pa
    clamp = capacity.num_blocks * (1 if capacity.contiguous_pa else _MAX_READERS_PER_BLOCK)
    most = seqs * capacity.max_blocks_per_seq
    if capacity.contiguous_pa or not (bucketing.skip_decode_block_clamp or capacity.mamba_chunk_size):
        most = min(most, clamp)
    count = _log2(most) + 1 + (_log2(ceil_div(most, clamp)) + 1 if most > clamp else 0)
    return exponential(1, 2, seqs, _log2(seqs) + 1, exact_top), exponential(1, seqs, most, count, exact_top)


def _stepped_decode_axes(capacity: Capacity, bucketing: Bucketing) -> tuple[list[int], list[int]]:
    size, seqs, cache = capacity.decode_block_size, capacity.max_num_seqs, capacity.num_blocks
    is_linear, tokens = bucketing.strategy == "lin", seqs * capacity.max_model_len
    rows = _Bounds(1, 32 if is_linear else 2, seqs, ceil_div(seqs, 4)).under(bucketing.decode_bs)
    most = cache if capacity.contiguous_pa else max(tokens // size if is_linear else ceil_div(tokens, size), size)
    blocks = _Bounds(1 if is_linear else size, size, most, ceil_div(most, 4)).under(bucketing.decode_block)
    if capacity.contiguous_pa:
        blocks = blocks._replace(max=min(blocks.max, cache))
    ceiling = blocks.max if is_linear else cache
    if blocks.min > ceiling:
        blocks = blocks._replace(min=max(1, ceiling - blocks.step))
    return _values(rows, bucketing, "decode_bs"), _values(blocks, bucketing, "decode_block")


def _values(bounds: _Bounds, bucketing: Bucketing, axis: str) -> list[int]:
    if bounds.min > bounds.max:
        raise ConfigError(f"min {bounds.min} is above max {bounds.max}", f"bucketing.{axis}")
    if bounds.max // bounds.step > MAX_AXIS_STEPS:
        problem = f"steps of {bounds.step} up to {bounds.max} are more than the limit of {MAX_AXIS_STEPS}"
        raise ConfigError(problem, f"bucketing.{axis}")
    if bucketing.strategy == "pad":
        return padding_aware(*bounds)
    values = linear(bounds.min, bounds.step, bounds.max)
    if bucketing.lin_includes_max:
        return sorted({*values, bounds.max})
    if not values:
        raise ConfigError(f"no step of {bounds.step} lies between {bounds.min} and {bounds.max}", f"bucketing.{axis}")
    return values


def _log2(value: int) -> int:
    """Rounded up."""
    return (value - 1).bit_length()
