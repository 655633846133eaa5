"""From the padded arrays of a pass on Gaudi to a sample's form: real tokens first, and the scheduler's block ids."""

from typing import Any

import numpy as np

from slotwise.vllm.adapter.arrays import FlatPass, GaudiPass, GroupArrays
from slotwise.wire.observed import Listing


def flatten(found: GaudiPass, block_size: int) -> tuple[FlatPass, Listing]:
    lengths, size, num_reqs = np.array(found.num_tokens), found.kernel_block_size, len(found.req_ids)
    originals, is_decode = np.array(found.original_blocks, np.int64), found.block_groups is not None

    def as_scheduled(blocks: Any) -> Any:
        blocks = np.array(blocks, np.int64)
        is_mapped = (blocks >= 0) & (blocks < len(originals))
        blocks[is_mapped] = originals[blocks[is_mapped]]
        return blocks

    slots = np.asarray(found.slots)
    if is_decode:  # Each draft has a row of its own.
        slots = slots.reshape(-1, lengths.max())
    is_real = np.zeros(slots.shape, np.bool_)
    if len(slots) < num_reqs:  # Merged prefills lie end to end in one row.
        is_real[0, : lengths.sum()] = True
    else:
        is_real[:num_reqs] = np.arange(slots.shape[1]) < lengths[:, None]
    # Where the kernel's blocks are smaller than the cache's, it is not known which of them is set aside for padding.
    slots = np.concatenate([slots[is_real], slots[~is_real]]) if size == block_size else slots[is_real]
    slots = as_scheduled(slots // size) * size + slots % size
    positions = slots[:0] if found.positions is None else np.asarray(found.positions).reshape(is_real.shape)[is_real]

    if not is_decode:
        table = np.zeros((num_reqs, 0)) if found.block_list is None else np.asarray(found.block_list)
    elif lengths.max() == 1:
        table = _by_request(np.asarray(found.block_list), np.asarray(found.block_groups), num_reqs)
    else:  # With drafts the list is by token, and is not compared.
        table = np.zeros((0, 0))
    group = GroupArrays(size, slots, as_scheduled(table))
    starts = np.concatenate([[0], lengths.cumsum()])
    return FlatPass(found.req_ids, starts, positions, lambda _: group), "unordered" if is_decode else "context"


def _by_request(blocks: Any, readers: Any, num_reqs: int) -> Any:
    """A row of blocks for each request, filled up with -1."""
    listed = np.flatnonzero((readers >= 0) & (readers < num_reqs))
    listed = listed[np.argsort(readers[listed], kind="stable")]
    counts = np.bincount(readers[listed], minlength=num_reqs)
    table = np.full((num_reqs, counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = blocks[listed]
    return table
