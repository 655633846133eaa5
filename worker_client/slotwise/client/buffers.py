"""Host tensors whose addresses never change, as graph replay needs."""

from collections import namedtuple
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import NDArray

from slotwise.planner.batch import Batch, FlatBatch, PaddedBatch
from slotwise.planner.block_table import pad_block, table_shape
from slotwise.planner.buckets.largest import largest_arrays
from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError
from slotwise.planner.sharded_batch import ASCEND_ARRAYS, ShardedBatch, ascend_shapes

__all__ = ["AscendTensors", "BatchTensors", "PaddedTensors", "ShardedTensors", "TorchBuffers"]

_OTHER_CONFIG = "the batch was planned under another config than these buffers have"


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
        tokens, reqs, groups = config.max_batch_len, config.max_num_seqs + config.uses_acl, range(len(config.kv_groups))
        self._vectors = {
            "positions": _Buffer((tokens,), "int64", 0, pin),
            "token_indices": _Buffer((tokens,), "int64", 0, pin),
            "query_start_loc": _Buffer((reqs + 1,), "int32", 0, pin),
            "seq_lens": _Buffer((reqs,), "int32", 0, pin),
            "idx_mapping": _Buffer((reqs,), "int32", 0, pin),
            "discard_mask": _Buffer((reqs,), "bool", 0, pin),
            "logits_indices": _Buffer((reqs * config.decode_query_len,), "int64", 0, pin),
            "target_logits_indices": _Buffer((max(reqs * config.num_spec_tokens, 1),), "int64", 0, pin),
            "bonus_logits_indices": _Buffer((reqs,), "int64", 0, pin),
        }
        if self._kind is not BatchTensors:
            self._vectors["local_seq_lens"] = _Buffer((reqs,), "int32", 0, pin)
        if config.uses_acl:
            for name, (length, *rest) in zip(
                ASCEND_ARRAYS, ascend_shapes(config, reqs, tokens, tokens, tokens, tokens // 2), strict=True
            ):
                dtype, pad = "bool" if name == "unpad_mask" else "int32", -1 if name == "token_groups" else 0
                self._vectors[name] = _Buffer((max(length, 1), *rest), dtype, pad, pin)
        self._slots = [_Buffer((config.pcp_size * tokens,), config.slot_dtype, -1, pin) for _ in groups]
        self._tables = [
            _Buffer(table_shape(config, each, reqs), "int32", pad_block(config, each), pin) for each in groups
        ]
        self._num_filled = [np.zeros(reqs, np.int32) for _ in groups]

    def load(self, batch: Batch) -> BatchTensors:
        if not isinstance(batch, FlatBatch):
            raise ConfigError(_OTHER_CONFIG, "config")
        tables = batch._block_tables()
        if tables.config is not self._config and tables.config != self._config:
            raise ConfigError(_OTHER_CONFIG, "config")
        for group, table in enumerate(self._tables):
            tables.gather_into(batch, group, table.array, self._num_filled[group])
        tensors: BatchTensors = self._kind(
            **{name: buffer.load(getattr(batch, name)) for name, buffer in self._vectors.items()},
            slot_mapping=tuple(
                buffer.load(slots) for buffer, slots in zip(self._slots, batch.slot_mapping, strict=True)
            ),
            block_table=tuple(table.tensor[: batch.num_reqs_after_padding] for table in self._tables),
        )
        # The running sum must not fall, however far past the batch a kernel reads.
        self._vectors["query_start_loc"].array[len(batch.query_start_loc) :] = batch.query_start_loc[-1]
        return tensors


class _PaddedBuffers:
    """The pad values differ by phase, so what lies behind a batch's views is not reset to one."""

    def __init__(self, config: Config, pin: bool) -> None:
        tokens, blocks = largest_arrays(config)
        dtypes = {"token_indices": "int64", "slot_mapping": config.slot_dtype, "discard_mask": "bool"}
        self._buffers = {
            name: _Buffer((blocks if name.startswith("block_") else tokens,), dtypes.get(name, "int32"), 0, pin)
            for name in PaddedTensors._fields
        }

    def load(self, batch: Batch) -> PaddedTensors:
        if not isinstance(batch, PaddedBatch):
            raise ConfigError(_OTHER_CONFIG, "config")
        pairs = [(getattr(batch, name), buffer) for name, buffer in self._buffers.items()]
        if any(values.size > buffer.array.size or values.dtype != buffer.array.dtype for values, buffer in pairs):
            raise ConfigError(_OTHER_CONFIG, "config")
        for values, buffer in pairs:
            buffer.array[: values.size] = values.ravel()
        return PaddedTensors(*(buffer.tensor[: values.size].view(values.shape) for values, buffer in pairs))


class _Buffer:
    def __init__(self, shape: tuple[int, ...], dtype: str, pad: int, pin_memory: bool) -> None:
        # The device is named because workers often make their accelerator torch's default.
        self.tensor = torch.full(shape, pad, dtype=getattr(torch, dtype), device="cpu", pin_memory=pin_memory)
        self.array: NDArray[Any] = self.tensor.numpy()
        self._pad = pad
        self._length = 0

    def load(self, values: NDArray[Any]) -> torch.Tensor:
        length = len(values)
        self.array[:length] = values
        self.array[length : self._length] = self._pad  # What a larger batch left must not be read again.
        self._length = length
        return self.tensor[:length]
