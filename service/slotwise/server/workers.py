"""What the debug views know of a worker, whether it drives or is observed."""

from typing import Any, Literal, Protocol

from slotwise.planner.config import Config
from slotwise.planner.outline import Outline


class Worker(Protocol):
    worker_id: int
    mode: Literal["drive", "observe"]
    peer: str
    config: Config
    warnings: tuple[str, ...]
    last_refusal: str | None
    latest: Outline | None  # Its last step that ran a pass.

    @property
    def num_steps(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """Its entry in /debug/workers."""
        ...
