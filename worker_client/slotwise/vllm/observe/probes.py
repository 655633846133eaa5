"""Wrapping a runner's methods to see what it runs, in such a way that no fault of ours reaches it."""

from collections.abc import Callable
from typing import Any

from slotwise.vllm.adapter.readers import Reader
from slotwise.vllm.adapter.releases import explain
from slotwise.vllm.adapter.shapes import Found, Shapes
from slotwise.vllm.observe.log import logger


class Watch:
    """Calls a reader after each method that it watches, until its first error. The log then says `consequence`."""

    def __init__(self, reader: Reader, consequence: str) -> None:
        self._reader, self._consequence = reader, consequence
        self.is_broken = False
        for owner, name, read in reader.watched:
            if getattr(owner, name, None) is None:
                self.is_broken = True
                logger.warning("%s. %s", consequence, explain(AttributeError(f"it has no {name}")))
                return
            # This replaces the last reader of its kind, if the runner has been swapped out and in again.
            _watchers_of(owner, name)[type(reader)] = self, reader, read

    def give_up(self, what: str, error: Exception) -> None:
        self.is_broken = True
        logger.exception("%s from now on, since it cannot read %s. %s", self._consequence, what, explain(error))


_Watchers = dict[type, tuple[Watch, Reader, Callable[..., None]]]


def _watchers_of(owner: Any, name: str) -> _Watchers:
    method = getattr(owner, name)
    watchers: _Watchers = getattr(method, "slotwise_watchers", {})
    if watchers:
        return watchers

    def watched(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        for watch, reader, read in watchers.values():
            if reader.scheduler_output is not None and not watch.is_broken:
                try:
                    read(result, *args, **kwargs)
                except Exception as error:
                    watch.give_up(name, error)
        return result

    vars(watched).update(__wrapped__=method, slotwise_watchers=watchers)
    setattr(owner, name, watched)
    return watchers


class Probe:
    """Without `shapes`, or once they cannot be read, it reports nothing, so the sidecar's model stands in."""

    def __init__(self, shapes: Shapes | None = None) -> None:
        self._shapes = shapes or Shapes()
        self._watch = Watch(self._shapes, "Slotwise models this engine's shapes")
        self.start = self._shapes.start

    def finish(self) -> Found:
        """The step's passes, the requests of each prefill pass, and whether the arrays came from a plan."""
        found = self._shapes.finish()
        return ([], [], False) if self._watch.is_broken else found
