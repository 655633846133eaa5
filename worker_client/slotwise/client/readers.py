"""Knowing when a device has finished reading host buffers, without waiting for anything else that it does."""

from collections.abc import Iterator
from typing import Any

import torch


class Readers:
    """An event behind the last copy on each stream."""

    def __init__(self) -> None:
        self._events: dict[Any, Any] = {}
        self._pending: set[Any] = set()
        self._graph_devices: set[torch.device] = set()  # On these a captured graph has a copy, which no replay shows.
        self._is_told = False

    def note_copy(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        if getattr(module, "is_current_stream_capturing", bool)():
            self._graph_devices.add(device)
            return
        stream = module.current_stream(device)
        if stream not in self._events:
            self._events[stream] = module.Event()
        self._events[stream].record(stream)
        self._pending.add(stream)

    def note_last_read(self, device: torch.device) -> None:
        self.note_copy(device)
        self._is_told = True

    def wait(self) -> None:
        """Usually the copies ended long ago, since they come before the step's own work."""
        for device in () if self._is_told else self._graph_devices:
            self.note_copy(device)
        self._is_told = False
        for stream in self._pending:
            self._events[stream].synchronize()
        self._pending.clear()


class WatchedTensor(torch.Tensor):  # type: ignore[misc]
    """A host tensor that tells its readers of each operation that takes it to a device. So does any view of it."""

    readers: Readers

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
            inputs = [*_tensors_in((arguments, [*(keywords or {}).values()]))]
            sources = [each for each in inputs if isinstance(each, cls)]
            for device in {each.device for each in (*inputs, *_tensors_in(result)) if not each.is_cpu}:
                for readers in {each.readers for each in sources}:
                    readers.note_copy(device)
            return _watching_views(result, sources)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain tensor."""
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> torch.Tensor:
        return self.clone()


def watched(tensor: torch.Tensor, readers: Readers) -> WatchedTensor:
    view: WatchedTensor = tensor.as_subclass(WatchedTensor)
    view.readers = readers
    return view


def _watching_views(result: Any, sources: list[WatchedTensor]) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_watching_views(each, sources) for each in result)
    if type(result) is torch.Tensor and result.is_cpu and result.layout is torch.strided:
        for source in sources:
            if result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
                return watched(result, source.readers)
    return result


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for each in value:
            yield from _tensors_in(each)
