"""The shape in which a need runs: the first bucket that covers it, or else a rounded one."""

import math

from slotwise.planner.arrays import Int64Grid
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.settings import PaddedSettings

# Rows, query tokens, blocks, and whether a bucket covers the need.
Found = tuple[int, int, int, bool]

_ROW_STEP, _BLOCK_STEP = 2, 32


@kernel
def prompt_shape(settings: PaddedSettings, rows: int, query: int, blocks: int) -> Found:
    buckets = settings.prompt_buckets
    at = first_fit(buckets, rows, query, blocks)
    if at < len(buckets) and not (settings.merged_prefill and buckets[at, 0] > 1):
        return buckets[at, 0], buckets[at, 1], buckets[at, 2], True
    if not len(buckets):
        return rows, query, blocks, False
    blocks = _rounded(blocks, _BLOCK_STEP, settings.max_context_blocks)
    return missed_rows(settings, rows), missed_query(settings, query), blocks, False


@kernel
def missed_rows(settings: PaddedSettings, rows: int) -> int:
    return _rounded(rows, _ROW_STEP, settings.max_num_seqs)


@kernel
def missed_query(settings: PaddedSettings, query: int) -> int:
    if settings.slice_size and query >= settings.slice_threshold:
        return query + -query % settings.slice_size
    return _rounded(query, settings.query_step, settings.max_num_batched_tokens)


@kernel
def decode_shape(settings: PaddedSettings, rows: int, blocks: int, rows_per_request: int) -> Found:
    buckets = settings.decode_buckets
    at = first_fit(buckets, rows, 1, blocks)
    if at < len(buckets):
        return buckets[at, 0], 1, buckets[at, 2], True
    if not len(buckets):
        return rows, 1, blocks, False
    rows = _rounded(rows, _ROW_STEP, settings.max_num_seqs * rows_per_request)
    return rows, 1, _rounded(blocks, _BLOCK_STEP, settings.max_decode_blocks), False


@kernel
def contiguous_shape(settings: PaddedSettings, rows: int, num_blocks: int, list_len: int) -> Found:
    """The rows come from one lookup and the list's length from another, so together they may be in no bucket."""
    padded_rows, _, _, has_rows = decode_shape(settings, rows, min(num_blocks, settings.max_decode_blocks), 1)
    _, _, blocks, has_blocks = decode_shape(settings, padded_rows, list_len, 1)
    return padded_rows, 1, min(blocks, settings.scratch_block + 1), has_rows and has_blocks


@kernel
def fallback_value(need: int, step: int) -> int:
    """Steps widen with the cube root, so that few shapes are ever compiled."""
    return need + -need % (step * math.ceil(need ** (1 / 3))) if need > 1 else need


@kernel
def _rounded(need: int, step: int, cap: int) -> int:
    """A cap below the need does not apply."""
    return min(fallback_value(need, step), cap) if need <= cap else fallback_value(need, step)


@kernel
def first_fit(buckets: Int64Grid, rows: int, query: int, blocks: int) -> int:
    """The lexicographically first, which is not always the tightest. Each search skips a run that is too small."""
    at, from_rows, from_query = 0, rows, query
    while True:
        end = len(buckets)
        while at < end:
            middle = (at + end) // 2
            if (buckets[middle, 0], buckets[middle, 1], buckets[middle, 2]) < (from_rows, from_query, blocks):
                at = middle + 1
            else:
                end = middle
        if at == len(buckets) or (buckets[at, 1] >= query and buckets[at, 2] >= blocks):
            return at
        from_rows, from_query = buckets[at, 0], max(buckets[at, 1], query)
