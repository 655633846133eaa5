"""What the planner remembers between steps: each request's blocks, and the last row order.

The sidecar holds one of these as a cache, and the client holds the mirror that can replace it.
"""

from typing import Any, NamedTuple

import numpy as np

from slotwise.planner.arrays import Bools, Int32s
from slotwise.planner.config import Config
from slotwise.planner.delta import RUNNING, Columns, Delta, Snapshot, columns_of
from slotwise.planner.errors import WireError
from slotwise.planner.kernel import entry_point, guarded_kernel, kernel

kernel(columns_of)  # Not where it is defined, which must load without Numba.


class StateArrays(NamedTuple):
    """`F` is `max_tracked_requests`, the number of fixed rows."""

    tracked: Bools  # [F]
    num_draft_tokens: Int32s  # [F] In the last step.
    num_blocks: Int32s  # [num_kv_groups, F]
    block_ids: Int32s  # [num_kv_groups, F, widest table] Entries past `num_blocks` are stale and never read.
    row_order: Int32s  # [max_num_seqs] The fixed rows of the last batch, up to `num_rows`.
    num_rows: Int32s  # [1]


class RequestState:
    def __init__(self, config: Config) -> None:
        num_fixed_rows, num_groups = config.max_tracked_requests, len(config.kv_groups)
        self.config = config
        self.num_steps = 0
        self.req_ids = np.full(num_fixed_rows, "", object)
        self.arrays = StateArrays(
            tracked=np.zeros(num_fixed_rows, np.bool_),
            num_draft_tokens=np.zeros(num_fixed_rows, np.int32),
            num_blocks=np.zeros((num_groups, num_fixed_rows), np.int32),
            block_ids=np.zeros((num_groups, num_fixed_rows, max(config.table_widths)), np.int32),
            row_order=np.zeros(config.max_num_seqs, np.int32),
            num_rows=np.zeros(1, np.int32),
        )
        self.fields = tuple(self.arrays)

    def update(self, delta: Delta, order: Int32s) -> None:
        """Take in a step that has passed a check, and the order that was chosen for it."""
        if not _update_state(delta.packed, order, self.fields):
            raise WireError("orders rows that the step does not have", "plan")
        self.finish_step(delta)

    def finish_step(self, delta: Delta) -> None:
        """The part of an update that no kernel can do."""
        for row, req_id in delta.new_req_ids.items():
            self.req_ids[row] = req_id
        self.num_steps += 1

    def snapshot(self) -> Snapshot:
        arrays = self.arrays
        rows = np.flatnonzero(arrays.tracked).astype(np.int32)
        num_blocks = np.ascontiguousarray(arrays.num_blocks[:, rows].T)
        tables = [arrays.block_ids[group, rows[index], :count] for (index, group), count in np.ndenumerate(num_blocks)]
        return Snapshot(
            num_steps=self.num_steps,
            req_ids=self.req_ids[rows].tolist(),
            rows=rows,
            num_blocks=num_blocks,
            block_ids=np.concatenate([np.zeros(0, np.int32), *tables]),
            num_draft_tokens=arrays.num_draft_tokens[rows],
            row_order=arrays.row_order[: arrays.num_rows[0]].copy(),
        )

    @classmethod
    def from_snapshot(cls, config: Config, snapshot: Snapshot) -> "RequestState":
        _check_snapshot(config, snapshot)
        state = cls(config)
        arrays, rows = state.arrays, snapshot.rows
        state.num_steps = snapshot.num_steps
        state.req_ids[rows] = snapshot.req_ids
        arrays.tracked[rows] = True
        arrays.num_draft_tokens[rows] = snapshot.num_draft_tokens
        arrays.num_blocks[:, rows] = snapshot.num_blocks.T
        arrays.num_rows[0] = len(snapshot.row_order)
        arrays.row_order[: len(snapshot.row_order)] = snapshot.row_order
        start = 0
        for (index, group), count in np.ndenumerate(snapshot.num_blocks):
            arrays.block_ids[group, rows[index], :count] = snapshot.block_ids[start : start + count]
            start += int(count)
        return state


@guarded_kernel
def update_state(step: Columns, order: Int32s, state: StateArrays) -> None:
    for row in step.finished_rows:
        state.tracked[row] = False
    for row in range(len(state.num_draft_tokens)):
        state.num_draft_tokens[row] = 0
    state.num_rows[0] = len(order)
    for index, row in enumerate(step.rows):
        state.row_order[index] = step.rows[order[index]]
        state.num_draft_tokens[row] = step.num_draft_tokens[index]
        if step.admission[index] != RUNNING:
            state.tracked[row] = True
            for group in range(len(state.num_blocks)):
                state.num_blocks[group, row] = 0

    source = 0
    count: Any
    for entry, count in enumerate(step.num_new_blocks.flat):
        if count:
            index, group = divmod(entry, len(state.num_blocks))
            row = step.rows[index]
            for added in range(count):
                state.block_ids[group, row, state.num_blocks[group, row] + added] = step.new_block_ids[source + added]
            state.num_blocks[group, row] += count
            source += count


@entry_point
def _update_state(step_fields: tuple[Any, ...], order: Int32s, state_fields: tuple[Any, ...]) -> bool:
    """Changes nothing if the order is out of range."""
    is_in_range = True
    for index in order:
        is_in_range &= 0 <= index < len(order)
    if is_in_range:
        update_state(columns_of(*step_fields), order, StateArrays(*state_fields))
    return is_in_range


def _check_snapshot(config: Config, snapshot: Snapshot) -> None:
    """Kernels trust the state, so a snapshot must prove all that accepted steps would have."""

    def within(values: Int32s, end: int | Int32s) -> bool:
        return bool(((values >= 0) & (values < end)).all())

    def distinct(values: Int32s) -> bool:
        return len(np.unique(values)) == len(values)

    rows, order = snapshot.rows, snapshot.row_order
    sound = {
        "num_steps": 0 <= snapshot.num_steps < 2**62,
        "rows": within(rows, config.max_tracked_requests) and distinct(rows),
        "req_ids": len(set(snapshot.req_ids)) == len(snapshot.req_ids) == len(rows),
        "num_blocks": within(snapshot.num_blocks, np.array(config.table_widths, np.int32) + 1)
        and snapshot.num_blocks.sum(dtype=np.int64) == len(snapshot.block_ids),
        "block_ids": within(snapshot.block_ids, config.num_blocks),
        "num_draft_tokens": within(
            snapshot.num_draft_tokens, np.where(np.isin(rows, order), config.decode_query_len, 1)
        ),
        "row_order": len(order) <= config.max_num_seqs and distinct(order) and np.isin(order, rows).all(),
    }
    for field, is_sound in sound.items():
        if not is_sound:
            raise WireError("in the snapshot is out of range or inconsistent", field)
