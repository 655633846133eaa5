"""Paged attention. Each kind of batch is read as spans, and one function attends over them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from slotwise.client import PaddedBatch


class Span(NamedTuple):
    """Tokens that read the same blocks."""

    tokens: slice  # Of the batch's tokens, end to end.
    blocks: torch.Tensor  # [blocks]
    visible: torch.Tensor  # [tokens, blocks * block_size], and then [tokens] more if `reads_itself`.
    reads_itself: bool = False  # The blocks hold only the context.


def flat_spans(tensors: Any, num_reqs: int, block_size: int) -> Iterator[Span]:
    """A request sees its blocks up to each token's position."""
    bounds, seq_lens = tensors.query_start_loc[: num_reqs + 1].tolist(), tensors.seq_lens.tolist()
    for row, (start, end) in enumerate(pairwise(bounds)):
        blocks = tensors.block_table[0][row, : -(-seq_lens[row] // block_size)]
        visible = torch.arange(len(blocks) * block_size) <= tensors.positions[start:end, None]
        yield Span(slice(start, end), blocks, visible)


def prefill_spans(tensors: Any, batch: PaddedBatch, scratch_block: int) -> Iterator[Span]:
    """A row sees its context blocks, and itself."""
    num_rows, query_len, num_blocks = batch.shape
    blocks = tensors.block_list.where(tensors.block_list >= 0, scratch_block).view(num_rows, num_blocks)
    for row, visible in enumerate(torch.from_numpy(batch.attention_mask())):
        yield Span(slice(row * query_len, (row + 1) * query_len), blocks[row], visible, reads_itself=True)


def decode_spans(tensors: Any, block_size: int) -> Iterator[Span]:
    """All rows share one list of blocks, and each sees the used slots of its own."""
    rows = torch.arange(len(tensors.token_groups))[:, None, None]
    is_used = torch.arange(block_size) < tensors.block_usage[:, None]
    visible = ((tensors.block_groups[:, None] == rows) & is_used).flatten(1)
    # A padding row that saw nothing could give NaN, which would spread by way of the scratch block.
    yield Span(slice(None), tensors.block_list, visible | (tensors.token_groups < 0))


def paged_attention(
    query: torch.Tensor,  # [tokens, heads, head_size]
    key_value: torch.Tensor,  # [tokens, 2, kv_heads, head_size]
    scale: float | None,
    cache: torch.Tensor,  # [blocks, block_size, 2, kv_heads, head_size]
    slots: torch.Tensor,  # [tokens]
    spans: list[Span],
) -> torch.Tensor:
    """One layer's. All is written before anything is read, since a prefix hit may be on this batch's own blocks."""
    is_written = slots >= 0  # As an index, -1 would name the cache's last slot.
    cache.flatten(0, 1)[slots[is_written]] = key_value[is_written]

    output = torch.zeros_like(query)
    for span in spans:
        read = cache[span.blocks].flatten(0, 1)
        if span.reads_itself:
            read = torch.cat([read, key_value[span.tokens]])
        output[span.tokens] = attention(query[span.tokens], read, span.visible, scale)
    return output


def attention(query: torch.Tensor, key_value: torch.Tensor, visible: torch.Tensor, scale: float | None) -> torch.Tensor:
    q, k, v = (each.transpose(0, 1)[None] for each in (query, *key_value.unbind(1)))
    return scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)[0].transpose(0, 1)
