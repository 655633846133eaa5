"""Copying a batch into host arrays whose addresses never change. The batch's format says which arrays there are."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.arrays import Int64Grid, Int64s
from slotwise.planner.codec import Codec, Translation, walk
from slotwise.planner.compiler import compiled
from slotwise.planner.errors import WireError
from slotwise.planner.format import LAST, Array, named_items
from slotwise.planner.kernel import Pinned, address_of, array_at, copy_bytes, kernel, view
from slotwise.planner.layouts.interface import Layout
from slotwise.planner.plan import Batch

# A row of `_Targets.buffers`. A buffer takes one part of an array: the whole, or one KV group's.
_ARRAY_WORD, _COUNT_WORD, _PART, _NUM_PARTS, _ADDRESS, _CAPACITY, _ITEMSIZE, _PADDING, _PAD, _NUM_FILLED = range(10)
_KEEP, _PAD_VALUE, _PAD_LAST = range(3)


class _Targets(NamedTuple):
    codec: Codec
    buffers: Int64Grid
    axis_words: Int64s
    axes: Int64s  # The lengths of every axis of every array that was loaded last.


def device_arrays(kind: type[Batch]) -> list[Array]:
    return [item for item in named_items(kind) if isinstance(item, Array) and item.on_device]


class Loader:
    def __init__(self, layout: Layout, allocate: Callable[[Array, tuple[int, int], str], NDArray[Any]]) -> None:
        """`allocate` makes an array's buffers, one in each row, filled with its pad value."""
        format, translation = layout.batch_format, Translation(layout.batch_format)
        largest, buffers = format.shapes(**layout.largest_batch), []
        axis_words: list[int] = []
        for array in device_arrays(layout.batch_type):
            word, dtype, num_parts = translation.word_of[array.name], format.dtypes[array], 1
            if array.by_group:
                num_parts = largest[array][0]
            padding = (
                (_KEEP, 0) if array.pad is None else (_PAD_LAST, 0) if array.pad == LAST else (_PAD_VALUE, array.pad)
            )
            parts = allocate(array, (num_parts, max(math.prod(largest[array]) // num_parts, 1)), dtype.name)
            source = word, translation.count_of[array.name]
            for number, part in enumerate(parts):
                buffers.append((*source, number, num_parts, part.ctypes.data, len(part), dtype.itemsize, *padding, 0))
            axis_words += range(word + 1, word + 1 + array.ndim)
        axes = np.zeros(len(axis_words), np.int64)
        self._targets = Pinned(_Targets(translation.codec, np.array(buffers), np.array(axis_words), axes))
        self._axes, self._load = axes.data, compiled(load_batch)

    def load(self, batch: Batch) -> bytes:
        """Returns the lengths of the arrays' axes, as int64s."""
        if not self._load(self._targets.address, batch._data, batch._start):
            raise WireError("is larger than the config allows", "plan")
        return self._axes.tobytes()


def load_batch(targets_address: int, data: bytearray, start: int) -> bool:
    codec, buffers, axis_words, axes = view(_Targets, targets_address)
    fits, words = walk(codec, address_of(data), start, len(data), False) >= 0, codec.words
    for buffer in buffers:
        fits &= words[buffer[_COUNT_WORD]] <= buffer[_NUM_PARTS] * buffer[_CAPACITY]
    if not fits:
        return False
    for axis, word in enumerate(axis_words):
        axes[axis] = words[word]
    for buffer in buffers:
        count, address, itemsize = words[buffer[_COUNT_WORD]] // buffer[_NUM_PARTS], buffer[_ADDRESS], buffer[_ITEMSIZE]
        copy_bytes(address, words[buffer[_ARRAY_WORD]] + buffer[_PART] * count * itemsize, count * itemsize)
        if itemsize == 8:
            _pad(array_at(address, buffer[_CAPACITY], np.int64), count, buffer)
        elif itemsize == 4:
            _pad(array_at(address, buffer[_CAPACITY], np.int32), count, buffer)
        else:
            _pad(array_at(address, buffer[_CAPACITY], np.uint8), count, buffer)
    return True


@kernel
def _pad(entries: NDArray[Any], count: int, buffer: Int64s) -> None:
    """Reset what a larger batch has left behind this one."""
    pad, end = buffer[_PAD], buffer[_NUM_FILLED] if buffer[_PADDING] == _PAD_VALUE else 0
    if buffer[_PADDING] == _PAD_LAST:
        pad, end = entries[count - 1], len(entries)
    for entry in range(np.uint32(count), np.uint32(end)):
        entries[entry] = pad
    buffer[_NUM_FILLED] = count
