"""Wrapping a runner's methods to see the shapes that it runs, in such a way that no fault of ours reaches it."""

from collections.abc import Callable
from typing import Any

from slotwise.vllm.adapter.releases import explain
from slotwise.vllm.adapter.shapes import Shapes
from slotwise.vllm.observe.log import logger


class Probe:
    """Without `shapes`, or once they cannot be read, it reports nothing, so the sidecar's model stands in."""

    def __init__(self, shapes: Shapes | None = None) -> None:
        self._shapes = shapes or Shapes()
        self._is_broken = False
        self.start = self._shapes.start
        for owner, name, read in self._shapes.watched:
            self._watch(owner, name, read)

    def finish(self) -> list[Any]:
        """The step's passes, as in the `executed.py` of their layout."""
        executed = self._shapes.finish()
        return [] if self._is_broken else executed

    def _watch(self, owner: Any, name: str, read: Callable[..., None]) -> None:
        if (method := getattr(owner, name, None)) is None:
            self._is_broken = True
            missing = AttributeError(f"it has no {name}")
            logger.warning("Slotwise models this engine's shapes. %s", explain(missing))
            return
        method = getattr(method, "unwatched", method)  # A runner that is swapped back in has been watched before.

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if self._shapes.scheduler_output is not None and not self._is_broken:
                try:
                    read(result, *args, **kwargs)
                except Exception as error:
                    self._is_broken = True
                    logger.exception(
                        "Slotwise models this engine's shapes from now on, since it cannot read %s. %s",
                        name,
                        explain(error),
                    )
            return result

        vars(watched)["unwatched"] = method
        setattr(owner, name, watched)
