"""A step and a worker's whole state as the kernels and the wire see them: by fixed row, not by id."""

from collections.abc import Sequence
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


class Delta(NamedTuple):
    """A step whose ids are resolved to fixed rows."""

    req_ids: Sequence[str]
    new_req_ids: dict[int, str]  # By fixed row, in the order listed.
    columns: Columns
    agreed: Agreed | None


class Snapshot(NamedTuple):
    """All that a planner remembers, for resync."""

    num_steps: int
    req_ids: list[str]
    rows: Int32s  # [num_tracked]
    num_blocks: Int32s  # [num_tracked, num_kv_groups]
    block_ids: Int32s  # [sum of num_blocks], request by request, then group by group
    num_draft_tokens: Int32s  # [num_tracked], in the last step
    row_order: Int32s  # [rows of the last step], fixed rows
