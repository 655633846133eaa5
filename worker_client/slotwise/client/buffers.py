"""Host tensors whose addresses never change, as graph replay needs."""

import math
from collections import namedtuple
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import NDArray

from slotwise.planner.batch import Batch, FlatBatch, PaddedBatch
from slotwise.planner.block_table import DenseTable, pad_block, table_shape
from slotwise.planner.buckets.largest import largest_arrays
from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError, WireError
from slotwise.planner.sharded_batch import ASCEND_ARRAYS, ShardedBatch, ascend_shapes
from slotwise.planner.stages.flat import FlatArrays
from slotwise.wire.lazy_plan import LazyBatch
from slotwise.wire.plain_flat import Sizes, is_plain_flat, load_batch

__all__ = ["AscendTensors", "BatchTensors", "PaddedTensors", "ShardedTensors", "TorchBuffers"]

_OTHER_CONFIG = "the batch was planned under another config than these buffers have"
_PADS = {"slot_mapping": -1, "token_groups": -1}
_MAX_VIEWS = 4096


class BatchTensors(NamedTuple):
    """A batch's arrays, as views of the start of each buffer. The next `load` overwrites them."""

    positions: torch.Tensor
    token_indices: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    idx_mapping: torch.Tensor
    discard_mask: torch.Tensor
    logits_indices: torch.Tensor
    target_logits_indices: torch.Tensor
    bonus_logits_indices: torch.Tensor
    slot_mapping: tuple[torch.Tensor, ...]
    block_table: tuple[torch.Tensor, ...]


# The same, with the further arrays of a ShardedBatch and of an AscendBatch.
ShardedTensors = namedtuple("ShardedTensors", (*BatchTensors._fields, "local_seq_lens"))  # type: ignore[misc]
AscendTensors = namedtuple("AscendTensors", (*ShardedTensors._fields, *ASCEND_ARRAYS))  # type: ignore[misc]


class PaddedTensors(NamedTuple):
    """The same for a padded batch."""

    positions: torch.Tensor
    token_indices: torch.Tensor
    token_groups: torch.Tensor
    slot_mapping: torch.Tensor
    query_lens: torch.Tensor
    context_lens: torch.Tensor
    block_list: torch.Tensor
    block_groups: torch.Tensor
    block_usage: torch.Tensor
    idx_mapping: torch.Tensor
    discard_mask: torch.Tensor
    logits_indices: torch.Tensor
    target_logits_indices: torch.Tensor
    bonus_logits_indices: torch.Tensor


class TorchBuffers:
    """Tensors for the largest batch that `config` allows. They are pinned where there is a GPU."""

    def __init__(self, config: Config, pin_memory: bool | None = None) -> None:
        self.config = config
        self.pin_memory = torch.cuda.is_available() if pin_memory is None else pin_memory
        self._buffers = (_FlatBuffers if config.layout == "flat" else _PaddedBuffers)(config, self.pin_memory)

    @overload
    def load(self, batch: ShardedBatch) -> Any: ...
    @overload
    def load(self, batch: FlatBatch) -> BatchTensors: ...
    @overload
    def load(self, batch: PaddedBatch) -> PaddedTensors: ...
    def load(self, batch: Batch) -> BatchTensors | PaddedTensors:
        """Copy a batch in, before the next step is planned and after the last copy to the device has ended."""
        return self._buffers.load(batch)


class _FlatBuffers:
    def __init__(self, config: Config, pin: bool) -> None:
        self._config = config
        self._kind: Any = AscendTensors if config.uses_acl else ShardedTensors if config.dcp_size > 1 else BatchTensors
        # An ACL graph may add a padding request to a full batch.
        tokens, reqs, num_groups = config.max_batch_len, config.max_num_seqs + config.uses_acl, len(config.kv_groups)
        shapes: dict[str, tuple[tuple[int, ...], str]] = {
            "idx_mapping": ((reqs,), "int32"),
            "phases": ((0,), "uint8"),  # For the host only.
            "discard_mask": ((reqs,), "bool"),
            "query_start_loc": ((reqs + 1,), "int32"),
            "seq_lens": ((reqs,), "int32"),
            "positions": ((tokens,), "int64"),
            "token_indices": ((tokens,), "int64"),
            "slot_mapping": ((num_groups, config.pcp_size * tokens), config.slot_dtype),
            "logits_indices": ((reqs * config.decode_query_len,), "int64"),
            "target_logits_indices": ((max(reqs * config.num_spec_tokens, 1),), "int64"),
            "bonus_logits_indices": ((reqs,), "int64"),
        }
        if self._kind is not BatchTensors:
            shapes["local_seq_lens"] = (reqs,), "int32"
        largest = ascend_shapes(config, reqs, tokens, tokens, tokens, tokens // 2) if config.uses_acl else ()
        for name, (length, *rest) in zip(ASCEND_ARRAYS, largest, strict=False):
            shapes[name] = (max(length, 1), *rest), "bool" if name == "unpad_mask" else "int32"

        self._lengths = np.zeros(len(shapes), np.int64)  # How far each is filled.
        self._buffers = {name: _Buffer(*shape, _PADS.get(name, 0), pin) for name, shape in shapes.items()}
        self._arrays = tuple(self._buffers[name].array for name in FlatArrays._fields)
        self._views: dict[Sizes, BatchTensors] = {}
        self._tables = [
            _Buffer(table_shape(config, group, reqs), "int32", pad_block(config, group), pin)
            for group in range(num_groups)
        ]
        self._dense = [DenseTable(config, group, table.array) for group, table in enumerate(self._tables)]
        if is_plain_flat(config):  # Compiles it. No batch has no KV group, so nothing is copied.
            load_batch(np.zeros(64, np.uint8), 0, (0, 0, 0, 0, 0), self._arrays, self._lengths)

    def load(self, batch: Batch) -> BatchTensors:
        if not isinstance(batch, FlatBatch):
            raise ConfigError(_OTHER_CONFIG, "config")
        tables = batch._block_tables()
        if tables.config is not self._config:
            if tables.config.to_dict() != self._config.to_dict():
                raise ConfigError(_OTHER_CONFIG, "config")
            self._config = tables.config
        state, packed = tables.current(), batch._packed if isinstance(batch, LazyBatch) else None
        if packed is None:
            tensors = self._copy(batch)
        elif load_batch(*packed, self._arrays, self._lengths):
            tensors = self._views.get(packed[2]) or self._remember_views(packed[2])
        else:
            raise WireError("is larger than the config allows", "plan")
        idx_mapping = self._arrays[0][: batch.num_reqs]
        for dense in self._dense:
            dense.fill(state, batch, idx_mapping)
        return tensors

    def _copy(self, batch: FlatBatch) -> BatchTensors:
        for at, (name, buffer) in enumerate(self._buffers.items()):
            if name != "phases":
                values, array = getattr(batch, name), buffer.array
                if name == "slot_mapping":
                    values, array = values.T, array.T
                array[: len(values)] = values
                array[len(values) : self._lengths[at]] = _PADS.get(
                    name, 0
                )  # What a larger batch left must not be read.
                self._lengths[at] = len(values)
        # The running sum must not fall, however far past the batch a kernel reads.
        self._buffers["query_start_loc"].array[len(batch.query_start_loc) :] = batch.query_start_loc[-1]
        return self._current_views()

    def _remember_views(self, sizes: Sizes) -> BatchTensors:
        if len(self._views) >= _MAX_VIEWS:
            self._views.clear()
        tensors = self._views[sizes] = self._current_views()
        return tensors

    def _current_views(self) -> BatchTensors:
        lengths = dict(zip(self._buffers, self._lengths.tolist(), strict=True))
        del lengths["phases"]
        views: dict[str, Any] = {"slot_mapping": self._buffers["slot_mapping"].columns(lengths.pop("slot_mapping"))}
        views["block_table"] = tuple([table.start(lengths["seq_lens"]) for table in self._tables])
        tensors: BatchTensors = self._kind(
            **views, **{name: self._buffers[name].start(length) for name, length in lengths.items()}
        )
        return tensors


class _PaddedBuffers:
    """The pad values differ by phase, so what lies behind a batch's views is not reset to one."""

    def __init__(self, config: Config, pin: bool) -> None:
        tokens, blocks = largest_arrays(config)
        dtypes = {"token_indices": "int64", "slot_mapping": config.slot_dtype, "discard_mask": "bool"}
        self._buffers = [
            _Buffer((blocks if name.startswith("block_") else tokens,), dtypes.get(name, "int32"), 0, pin)
            for name in PaddedTensors._fields
        ]
        self._slot_dtype = np.dtype(config.slot_dtype)
        self._arrays_of = attrgetter(*PaddedTensors._fields)

    def load(self, batch: Batch) -> PaddedTensors:
        if not isinstance(batch, PaddedBatch) or batch.slot_mapping.dtype != self._slot_dtype:
            raise ConfigError(_OTHER_CONFIG, "config")
        tensors = []
        for values, buffer in zip(self._arrays_of(batch), self._buffers, strict=True):
            array, tensor = buffer.shaped(values.shape)
            array[...] = values
            tensors.append(tensor)
        return PaddedTensors._make(tensors)


class _Buffer:
    """A tensor, and views of its start. Those are kept, since slicing a tensor costs more than filling it."""

    def __init__(self, shape: tuple[int, ...], dtype: str, pad: int, pin_memory: bool) -> None:
        # The device is named because workers often make their accelerator torch's default.
        tensor = torch.full(shape, pad, dtype=getattr(torch, dtype), device="cpu", pin_memory=pin_memory)
        array: NDArray[Any] = tensor.numpy()
        self.array = array

        def shaped(shape: tuple[int, ...]) -> tuple[NDArray[Any], torch.Tensor]:
            if (size := math.prod(shape)) > len(array):
                raise ConfigError(_OTHER_CONFIG, "config")
            return array[:size].reshape(shape), tensor[:size].view(shape)

        self.start = lru_cache(_MAX_VIEWS)(lambda length: tensor[:length])
        self.columns = lru_cache(_MAX_VIEWS)(lambda length: tensor[:, :length].unbind())
        self.shaped = lru_cache(_MAX_VIEWS)(shaped)
