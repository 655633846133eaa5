"""Host tensors whose addresses never change, as graph replay needs."""

import math
import struct
from collections import namedtuple
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import torch
from numpy.typing import NDArray

from slotwise.client.readers import Readers, watched
from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError
from slotwise.planner.format import Array, Format
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.ascend.batch import AscendBatch
from slotwise.planner.layouts.flat.batch import FlatBatch, ShardedBatch
from slotwise.planner.layouts.padded.batch import PaddedBatch
from slotwise.planner.loading import Loader, device_arrays
from slotwise.planner.plan import Batch
from slotwise.planner.requests.block_table import DenseTable, pad_block, state_after, table_shape
from slotwise.planner.requests.state import RequestState

__all__ = ["AscendTensors", "BatchTensors", "PaddedTensors", "ShardedTensors", "TorchBuffers"]

_MAX_VIEWS = 4096


@cache
def _tensors_of(kind: type[Batch]) -> Any:
    """A named tuple of a batch's arrays, as views of the start of each buffer. The next `load` overwrites them."""
    names = [array.name for array in device_arrays(kind)] + ["block_table"] * kind.has_block_table
    return namedtuple(f"{kind.__name__}Tensors", names)


BatchTensors, ShardedTensors = _tensors_of(FlatBatch), _tensors_of(ShardedBatch)
AscendTensors, PaddedTensors = _tensors_of(AscendBatch), _tensors_of(PaddedBatch)


class _Table:
    """Only what a step changes is written. So once torch has counted an edit by the worker, the table starts afresh."""

    def __init__(self, config: Config, group: int, tensor: torch.Tensor) -> None:
        self.tensor, self._config, self._group = tensor, config, group
        self._dense, self._version = DenseTable(config, group, tensor.numpy()), tensor._version

    def update(self, state: RequestState) -> None:
        if self.tensor._version != self._version:
            (entries := self.tensor.numpy()).fill(pad_block(self._config, self._group))
            self._dense, self._version = DenseTable(self._config, self._group, entries), self.tensor._version
        self._dense.update(state)


class TorchBuffers:
    """Tensors for the largest batch that `config` allows. They are pinned where there is a GPU."""

    def __init__(self, config: Config, pin_memory: bool | None = None) -> None:
        self.config, layout = config, layout_of(config)
        self.pin_memory = torch.cuda.is_available() if pin_memory is None else pin_memory
        has_device = self.pin_memory or (hasattr(torch, "accelerator") and torch.accelerator.is_available())
        self._readers = Readers() if has_device else None
        self._kind, self._format = layout.batch_type, layout.batch_format
        # Slicing a tensor costs more than filling it, so views are kept: each array's, and each batch's together.
        self._views: list[tuple[int, Callable[..., Any]]] = []
        self._tensors = lru_cache(_MAX_VIEWS)(self._tensors_with)
        self._loader = Loader(layout, self._allocate)
        self._tables: list[_Table] = []
        if self._kind.has_block_table:
            num_rows = layout.largest_batch["num_reqs_after_padding"]
            groups = range(len(config.kv_groups))
            self._tables = [
                _Table(config, each, self._full(table_shape(config, each, num_rows), pad_block(config, each), "int32"))
                for each in groups
            ]
            tables = [self._watched(each.tensor) for each in self._tables]
            self._table_views = lru_cache(_MAX_VIEWS)(lambda rows: tuple(table[:rows] for table in tables))

    def load(self, batch: Batch) -> Any:
        """Copy a batch in, before the next step is planned. This waits for any copy of the last batch to a device."""
        if batch._format is not self._format:
            self._format = self._checked_format(batch)
        if self._readers:
            self._readers.wait()
        if self._tables:
            state = state_after(batch._state, batch._delta.number)
            for table in self._tables:
                table.update(state)
            state_after(state, batch._delta.number)  # Another thread may have planned a step meanwhile.
        return self._tensors(self._loader.load(batch))

    def record_use(self, device: torch.device | str) -> None:
        """Say that the work queued so far on the device's current stream is the last to read this batch.

        It is for reads that torch does not show, such as a graph's replay or a kernel that takes host addresses.
        """
        if self._readers:
            self._readers.note_last_read(torch.device(device))

    def _checked_format(self, batch: Batch) -> Format:
        if batch._state is None or batch._state.config.model_dump() != self.config.model_dump():
            raise ConfigError("the batch was planned under another config than these buffers have", "config")
        return batch._format

    def _full(self, shape: tuple[int, int], pad: int, dtype: str) -> torch.Tensor:
        # The device is named because workers often make their accelerator torch's default.
        with torch.inference_mode(False):  # Torch counts no edits of an inference tensor.
            return torch.full(shape, pad, dtype=getattr(torch, dtype), device="cpu", pin_memory=self.pin_memory)

    def _watched(self, tensor: torch.Tensor) -> torch.Tensor:
        return watched(tensor, self._readers) if self._readers else tensor

    def _allocate(self, array: Array, shape: tuple[int, int], dtype: str) -> NDArray[Any]:
        tensor = self._watched(self._full(shape, array.pad if isinstance(array.pad, int) else 0, dtype))

        def view(*shape: int) -> Any:
            return tensor[:, : shape[1]].unbind() if array.by_group else tensor[0, : math.prod(shape)].view(shape)

        self._views.append((array.ndim, lru_cache(_MAX_VIEWS)(view)))
        buffers: NDArray[Any] = tensor.numpy()
        return buffers

    def _tensors_with(self, packed_axes: bytes) -> Any:
        axes, kind = iter(struct.unpack(f"{len(packed_axes) // 8}q", packed_axes)), _tensors_of(self._kind)
        views = [view(*islice(axes, ndim)) for ndim, view in self._views]
        if self._tables:  # A table has a row for each entry of `seq_lens`.
            views.append(self._table_views(views[kind._fields.index("seq_lens")].shape[0]))
        return kind._make(views)
