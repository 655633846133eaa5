"""A step and a worker's whole state as the kernels and the wire see them: by fixed row, not by id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.planner.arrays import Int32s
from slotwise.planner.step import Agreed

# How a listed request enters the step.
RUNNING = 0  # Known, and its new blocks are appended.
NEW = 1  # Takes a free fixed row.
RESUMED = 2  # Known, and its new blocks replace the table.


class Columns(NamedTuple):
    """Writable, contiguous int32 arrays: [num_reqs], in the order listed, unless stated."""

    rows: Int32s
    admission: Int32s
    num_prompt_tokens: Int32s
    num_output_tokens: Int32s
    num_computed_tokens: Int32s  # As the scheduler sent it, before the async-draft correction.
    num_scheduled_tokens: Int32s
    num_draft_tokens: Int32s
    num_rejected_tokens: Int32s  # ABSENT where the worker gave none.
    num_new_blocks: Int32s  # [num_reqs, num_kv_groups]
    new_block_ids: Int32s  # [sum of num_new_blocks], request by request, then group by group
    finished_rows: Int32s  # [num_finished]


NUM_REQUEST_COLUMNS = Columns._fields.index("num_new_blocks")

# All columns end to end, then the numbers of requests, KV groups, block ids and finished rows.
PackedColumns = tuple[Int32s, int, int, int, int]


def columns_of(values: Int32s, num_reqs: int, num_groups: int, num_block_ids: int, num_finished: int) -> Columns:
    """Kernels call this too, since passing them one array is quicker than passing eleven."""
    counts = values[: NUM_REQUEST_COLUMNS * num_reqs].reshape((NUM_REQUEST_COLUMNS, num_reqs))
    ids_start = (NUM_REQUEST_COLUMNS + num_groups) * num_reqs
    return Columns(
        *(counts[0], counts[1], counts[2], counts[3], counts[4], counts[5], counts[6], counts[7]),
        values[NUM_REQUEST_COLUMNS * num_reqs : ids_start].reshape((num_reqs, num_groups)),
        values[ids_start : ids_start + num_block_ids],
        values[ids_start + num_block_ids : ids_start + num_block_ids + num_finished],
    )


@dataclass(slots=True)
class Delta:
    """A step whose ids are resolved to fixed rows."""

    req_ids: Sequence[str]
    new_req_ids: dict[int, str]  # By fixed row, in the order listed.
    packed: PackedColumns
    agreed: Agreed | None

    @property
    def columns(self) -> Columns:
        return columns_of(*self.packed)


class Snapshot(NamedTuple):
    """All that a planner remembers, for resync."""

    num_steps: int
    req_ids: list[str]
    rows: Int32s  # [num_tracked]
    num_blocks: Int32s  # [num_tracked, num_kv_groups]
    block_ids: Int32s  # [sum of num_blocks], request by request, then group by group
    num_draft_tokens: Int32s  # [num_tracked], in the last step
    row_order: Int32s  # [rows of the last step], fixed rows
