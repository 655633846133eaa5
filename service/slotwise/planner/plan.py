"""What a worker gets back: the row order, and the batches to launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.planner.arrays import Int32s
    from slotwise.planner.batch import Batch
    from slotwise.planner.counts import Counts


@dataclass(eq=False)
class Plan:
    """The answer to one step."""

    step_indices: Int32s  # [num_reqs] Each row's index in the step's list of requests.
    swaps: Int32s  # [num_swaps, 2] Row exchanges, in turn, that take the condensed batch to `req_ids`.
    region_sizes: Int32s  # Rows in each region; empty for the orders that have no regions.
    batches: list[Batch]  # In launch order.
    counts: Counts
    _listed_ids: Sequence[str] = field(repr=False)

    @cached_property
    def req_ids(self) -> list[str]:
        """The row order."""
        return [self._listed_ids[index] for index in self.step_indices.tolist()]

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return {
            "req_ids": self.req_ids,
            "swaps": self.swaps.tolist(),
            "region_sizes": self.region_sizes.tolist(),
            "batches": [batch.to_dict() for batch in self.batches],
            "counts": self.counts.to_dict(),
        }
