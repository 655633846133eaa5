"""What all readers of a running step share. `observe/probes.py` calls them from the runner's own methods."""

from collections.abc import Callable
from typing import Any


class Reader:
    def __init__(self) -> None:
        # Each method's owner and name, and a function that gets the method's result and then its arguments.
        self.watched: list[tuple[Any, str, Callable[..., None]]] = []
        self.scheduler_output: Any = None  # Set while a step runs, so that dummy passes between steps are passed over.

    def start(self, scheduler_output: Any) -> None:
        self.scheduler_output = scheduler_output

    def stop(self) -> None:
        self.scheduler_output = None

    def _watch(self, owner: Any, name: str, read: Callable[..., None]) -> None:
        self.watched.append((owner, name, read))
