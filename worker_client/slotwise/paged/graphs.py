"""Running flat batches in captured graphs, one for each size that a plan can have."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from slotwise.client import dispatch
from slotwise.paged.attention import attention
from slotwise.paged.model import PagedModel
from slotwise.planner.config import Config

# Runs a function once under capture, and returns its result and what replays it into that same tensor.
Capture = Callable[[Callable[[], torch.Tensor]], tuple[torch.Tensor, Callable[[], None]]]


def cuda_capture(device: torch.device) -> Capture:
    pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # Libraries set themselves up on their first call, which cannot be captured.
                run()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, pool=pool, stream=side):
                return run(), graph.replay

    return capture


class GraphRunner:
    """A graph's shapes are fixed, so each token attends over the whole cache, through a mask made on the device.

    That suits an example's small cache. A real runner would call a paged attention kernel.
    """

    def __init__(self, model: PagedModel, config: Config, kv_cache: torch.Tensor, capture: Capture) -> None:
        self._model, self._kv_cache, self._max_num_seqs = model, kv_cache, config.max_num_seqs
        zeros = partial(torch.zeros, dtype=torch.int64, device=model.device)
        self._input_ids, self._positions, self._slots = (zeros(config.max_batch_len) for _ in range(3))
        self._ends, self._logits_indices = zeros(config.max_num_seqs), zeros(config.max_num_seqs)
        self._table = zeros(config.max_num_seqs, config.table_widths[0] * config.kv_groups[0].kernel_blocks_per_block)
        self._slots -= 1  # The passes of the warm-up write only to the scratch block.

        shapes = (dispatch(config, size, is_uniform) for size in config.capture_sizes for is_uniform in (False, True))
        sizes = sorted({shape.num_tokens_after_padding for shape in shapes if not shape.reason}, reverse=True)
        started, reserved = time.perf_counter(), self._reserved_bytes()
        # Largest first, so that the smaller ones fit in its memory.
        self._graphs = {size: capture(partial(self._run, size)) for size in sizes}
        self.warm_up = time.perf_counter() - started, max(self._reserved_bytes() - reserved, 0) or None

    def forward(self, batch: Any, tensors: Any, input_ids: torch.Tensor) -> torch.Tensor:
        """Each request's logits. They are overwritten by the next call."""
        size, num_reqs = batch.num_tokens_after_padding, batch.num_reqs
        self._ends.fill_(size)
        for target, source in (
            (self._input_ids, input_ids),
            (self._positions, tensors.positions),
            (self._slots, tensors.slot_mapping[0]),
            (self._ends, tensors.query_start_loc[1 : num_reqs + 1]),
            (self._table, tensors.block_table[0][:num_reqs]),
            (self._logits_indices.zero_(), tensors.logits_indices),
        ):
            target[: len(source)].copy_(source, non_blocking=True)
        if batch.reason:
            return self._run(size)[:num_reqs]
        logits, replay = self._graphs[size]
        replay()
        return logits[:num_reqs]

    def _run(self, size: int) -> torch.Tensor:
        _, num_blocks, block_size, *_ = self._kv_cache.shape
        positions, device, scratch = self._positions[:size], self._model.device, num_blocks - 1
        is_padding = self._slots[:size] < 0
        slots = torch.where(is_padding, scratch * block_size, self._slots[:size])
        rows = torch.searchsorted(self._ends, torch.arange(size, device=device), right=True)

        # The column at which each request has each block. One that it does not have lies past all its positions.
        num_rows, width = self._table.shape
        columns = torch.full((num_rows, num_blocks), width, device=device)
        blocks = torch.where(self._table < 0, scratch, self._table)
        columns.scatter_(1, blocks, torch.arange(width, device=device).expand(num_rows, width))
        key_positions = columns[rows.clamp(max=num_rows - 1), :, None] * block_size + torch.arange(
            block_size, device=device
        )
        # Padding sees all, since a row that saw nothing would give NaN.
        visible = (key_positions.flatten(1) <= positions[:, None]) | is_padding[:, None]

        def attend(layer: int, query: torch.Tensor, key_value: torch.Tensor, scale: float | None) -> torch.Tensor:
            cache = self._kv_cache[layer].flatten(0, 1)
            cache.index_copy_(0, slots, key_value)
            return attention(query, cache, visible, scale)

        keep = self._logits_indices[: min(size, self._max_num_seqs)]
        return self._model.forward(self._input_ids[:size], positions, keep, attend)

    def _reserved_bytes(self) -> int:
        device = self._model.device
        return int(torch.cuda.memory_reserved(device)) if device.type == "cuda" else 0
