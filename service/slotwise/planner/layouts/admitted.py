"""What a layout is told about a step."""

from collections.abc import Sequence
from dataclasses import dataclass

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.counts import Counts
from slotwise.planner.delta import Delta
from slotwise.planner.outline import FlatPass, Outline, PaddedPass, listed_rows


@dataclass(slots=True)
class Admitted:
    """A step that has been checked and ordered. The state has not taken it in."""

    phases: UInt8s  # In the order listed, until the next step overwrites them.
    order: Int32s
    num_swaps: int
    num_tokens: int
    num_drafts: int
    uniform_decode: bool

    def outline(
        self, delta: Delta, counts: Counts, passes: Sequence[FlatPass | PaddedPass], members: Sequence[Int32s]
    ) -> Outline:
        phases = self.phases[: len(self.order)].copy()
        return Outline(counts, passes, self.num_swaps, listed_rows(delta, phases, members))
