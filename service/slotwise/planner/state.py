"""What the planner remembers between steps: each request's blocks, and the last row order.

The sidecar holds one of these as a cache, and the client holds the mirror that can replace it.
"""

import numpy as np

from slotwise.planner.arrays import INT32, Bools, Int32s
from slotwise.planner.config import Config
from slotwise.planner.delta import RUNNING, Delta, Snapshot
from slotwise.planner.errors import WireError
from slotwise.planner.kernel import guarded_kernel


class RequestState:
    """Arrays indexed by fixed row."""

    def __init__(self, config: Config) -> None:
        num_rows, num_groups = config.max_tracked_requests, len(config.kv_groups)
        self.config = config
        self.num_steps = 0
        self.req_ids = np.full(num_rows, "", object)
        self.tracked = np.zeros(num_rows, np.bool_)
        self.num_draft_tokens = np.zeros(num_rows, np.int32)  # In the last step.
        self.num_blocks = np.zeros((num_groups, num_rows), np.int32)
        # Entries past `num_blocks` are stale, and nothing may read them.
        self.block_ids = np.zeros((num_groups, num_rows, max(config.table_widths)), np.int32)
        self.row_order = np.zeros(0, np.int32)

    def update(self, delta: Delta, order: Int32s) -> None:
        """Take in a checked step, and the order (batch row to index in the step) chosen for it."""
        columns = delta.columns
        row_order = np.empty(len(order), INT32)
        _update(
            columns.finished_rows,
            columns.rows,
            columns.admission,
            columns.num_draft_tokens,
            columns.num_new_blocks,
            columns.new_block_ids,
            order,
            self.row_order,
            row_order,
            self.tracked,
            self.num_draft_tokens,
            self.num_blocks,
            self.block_ids,
        )
        for row, req_id in delta.new_req_ids.items():
            self.req_ids[row] = req_id
        self.row_order = row_order
        self.num_steps += 1

    def snapshot(self) -> Snapshot:
        rows = np.flatnonzero(self.tracked).astype(np.int32)
        num_blocks = np.ascontiguousarray(self.num_blocks[:, rows].T)
        tables = [self.block_ids[group, rows[index], :count] for (index, group), count in np.ndenumerate(num_blocks)]
        block_ids = np.concatenate([np.zeros(0, np.int32), *tables])
        req_ids = self.req_ids[rows].tolist()
        return Snapshot(
            self.num_steps, req_ids, rows, num_blocks, block_ids, self.num_draft_tokens[rows], self.row_order
        )

    @classmethod
    def from_snapshot(cls, config: Config, snapshot: Snapshot) -> "RequestState":
        _check_snapshot(config, snapshot)
        state = cls(config)
        state.num_steps = snapshot.num_steps
        state.req_ids[snapshot.rows] = snapshot.req_ids
        state.tracked[snapshot.rows] = True
        state.num_draft_tokens[snapshot.rows] = snapshot.num_draft_tokens
        state.num_blocks[:, snapshot.rows] = snapshot.num_blocks.T
        state.row_order = snapshot.row_order.copy()
        start = 0
        for (index, group), count in np.ndenumerate(snapshot.num_blocks):
            state.block_ids[group, snapshot.rows[index], :count] = snapshot.block_ids[start : start + count]
            start += int(count)
        return state


@guarded_kernel
def _update(
    finished_rows: Int32s,
    rows: Int32s,
    admission: Int32s,
    num_draft_tokens: Int32s,
    num_new_blocks: Int32s,
    new_block_ids: Int32s,
    order: Int32s,
    last_row_order: Int32s,
    row_order: Int32s,
    tracked: Bools,
    last_num_draft_tokens: Int32s,
    num_blocks: Int32s,
    block_ids: Int32s,
) -> None:
    for batch_row, index in enumerate(order):
        row_order[batch_row] = rows[index]
    for row in finished_rows:
        tracked[row] = False
    for row in last_row_order:
        last_num_draft_tokens[row] = 0
    source = 0
    for index, row in enumerate(rows):
        tracked[row] = True
        last_num_draft_tokens[row] = num_draft_tokens[index]
        for group in range(num_new_blocks.shape[1]):
            if admission[index] != RUNNING:
                num_blocks[group, row] = 0
            for _ in range(num_new_blocks[index, group]):
                block_ids[group, row, num_blocks[group, row]] = new_block_ids[source]
                num_blocks[group, row] += 1
                source += 1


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
