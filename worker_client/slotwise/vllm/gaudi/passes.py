"""What a pass needs besides its plan: token ids, who samples, and the shorter block lists of windowed layers."""

from typing import Any

import numpy as np

from slotwise.planner.layouts.padded.batch import PaddedBatch
from slotwise.planner.plan import Plan
from slotwise.vllm.adapter.gaudi_inputs import BlockLists, GaudiInputs, Windows
from slotwise.vllm.adapter.gaudi_rows import GaudiRows


class Passes:
    """The runner's rows must be the plan's decodes, and then its prefills in launch order."""

    def __init__(self, rows: GaudiRows, inputs: GaudiInputs, windows: Windows, scratch_block: int) -> None:
        self._rows, self._inputs = rows, inputs
        self._windows, self._scratch_block = windows, scratch_block

    def build(self, plan: Plan, output: Any, samples_all: bool) -> tuple[tuple[Any, Any], list[int]]:
        """The runner's inputs, and the rows whose samples must be thrown away.

        Async scheduling and structured output take a step's samples for one per row, so they need `samples_all`.
        """
        batches, decode, discarded, first_row = plan.batches, None, [], 0
        if batches[-1].phase == "decode":
            *batches, last = batches
            decode, discarded, first_row = self._decode(last, output), _true(last.discard_mask), last.num_reqs
        prefills = []
        for batch in batches:
            sampled = [*range(batch.num_reqs)] if samples_all else _true(~batch.discard_mask)
            discarded += [first_row + index for index in sampled if batch.discard_mask[index]]
            token_ids = self._token_ids(batch, first_row, pad=-1)
            prefills.append(self._inputs.prefill(batch, token_ids, sampled, self._context_window(batch)))
            first_row += batch.num_reqs
        return self._inputs.of_step(prefills, decode), discarded

    def _token_ids(self, batch: PaddedBatch, first_row: int, pad: int) -> Any:
        token_ids = self._rows.token_ids[first_row:][batch.token_groups, batch.positions]
        token_ids[batch.token_groups < 0] = pad
        return token_ids

    def _decode(self, batch: PaddedBatch, output: Any) -> Any:
        (window_blocks, _, chunk_blocks, is_contiguous), window, chunk = self._windows, None, None
        if window_blocks or chunk_blocks:
            last = batch.context_lens.astype(np.int64) // self._rows.block_size
            if window_blocks:
                window = self._lists_from(batch, np.maximum(last + 1 - window_blocks, 0), is_contiguous)
            if chunk_blocks:
                chunk = self._lists_from(batch, last - last % chunk_blocks, batch.contiguous)
        return self._inputs.decode(batch, self._token_ids(batch, 0, pad=0), window, chunk, output)

    def _lists_from(self, batch: PaddedBatch, first_columns: Any, is_contiguous: bool) -> BlockLists:
        """As the batch's own lists, but without each row's blocks before its first column."""
        size = self._rows.block_size
        counts = (batch.context_lens // size + 1 - first_columns) * batch.query_lens
        readers = np.repeat(np.arange(batch.rows), counts)
        columns = np.arange(len(readers)) + (first_columns + counts - counts.cumsum())[readers]
        blocks = self._rows.block_table[batch.token_groups[readers, 0], columns]
        if on_device := self._rows.places:
            blocks = np.take(on_device, blocks)
        places = blocks if is_contiguous else np.arange(len(blocks))
        length = self._inputs.list_length(batch.rows, int(places.max()) + 1)
        lists = np.empty((3, min(length, self._scratch_block + 1) if is_contiguous else length), np.int64)
        lists.T[:] = self._scratch_block, -1, 1
        lists[:, places] = blocks, readers, np.minimum(batch.context_lens[readers] + 1 - columns * size, size)
        return lists[0], lists[1], lists[2]

    def _context_window(self, batch: PaddedBatch) -> Any:
        """The last blocks of each row's context, padded with -1."""
        if not ((width := self._windows.prefill_blocks) and batch.blocks):
            return None
        window = np.full((batch.rows, width), -1, np.int32)
        for row, blocks in zip(window, batch.block_list.reshape(batch.rows, -1), strict=True):
            recent = blocks[blocks >= 0][-width:]
            row[: len(recent)] = recent
        return window.ravel()


def _true(mask: Any) -> list[int]:
    indices: list[int] = mask.nonzero()[0].tolist()
    return indices
