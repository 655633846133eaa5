"""The sizes for which vLLM captures graphs."""

from collections.abc import Iterable

DEFAULT_CEILING = 512


def default_capture_sizes(
    max_num_seqs: int, max_num_batched_tokens: int, decode_query_len: int, ceiling: int | None, interactive: bool
) -> tuple[int, ...]:
    cap = min(ceiling or min(2 * max_num_seqs * decode_query_len, DEFAULT_CEILING), max_num_batched_tokens)
    sizes = {*_grid(cap), max_num_batched_tokens}
    if interactive:
        sizes.update(range(1, 33))
    if ceiling is None:
        # The fullest decode batch is the commonest under load, so it gets a size even off the grid.
        sizes.add(max_num_seqs * decode_query_len)
        if decode_query_len > 1:
            sizes.update(num_reqs * decode_query_len for num_reqs in _grid(max_num_seqs))
    return at_most(sizes, cap)


def whole_decodes(sizes: tuple[int, ...], decode_query_len: int) -> tuple[int, ...]:
    """Round each size up to whole decode requests, and drop those that then pass the largest."""
    rounded = (-(-size // decode_query_len) * decode_query_len for size in sizes)
    return at_most(rounded, max(sizes, default=0))


def decode_request_sizes(sizes: tuple[int, ...], decode_query_len: int, max_num_seqs: int) -> tuple[int, ...]:
    """The request counts that vLLM 0.34 and later derive from a list of token counts."""
    counts = (size // decode_query_len for size in whole_decodes(sizes, decode_query_len))
    return capped(counts, max_num_seqs)


def capped(sizes: Iterable[int], cap: int) -> tuple[int, ...]:
    """Sizes above the cap are captured at the cap, so that the loads below it keep their graph."""
    return tuple(sorted({min(size, cap) for size in sizes} - {0}))


def at_most(sizes: Iterable[int], cap: int) -> tuple[int, ...]:
    return tuple(sorted({size for size in sizes if size <= cap}))


def _grid(cap: int) -> tuple[int, ...]:
    return at_most([1, 2, 4, *range(8, 256, 8), *range(256, cap + 1, 16)], cap)
