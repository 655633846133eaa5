"""What a layout is told about a step."""

from dataclasses import dataclass

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.delta import PackedColumns


@dataclass(slots=True)
class Admitted:
    """A step that has been checked and ordered. The state has not taken it in."""

    step: PackedColumns
    phases: UInt8s  # In the order listed, until the next step overwrites them.
    order: Int32s
    num_swaps: int
    num_tokens: int
    num_drafts: int
    uniform_decode: bool
