"""What the planner remembers between steps: each request's counts and blocks, and the last row order.

The sidecar holds one of these as a cache, and the client holds the mirror that can replace it.
"""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import ABSENT, Bools, Int32Cube, Int32Grid, Int32s, Int64s, UInt8Grid
from slotwise.planner.kernel import Pinned, kernel
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.requests.delta import NEW, RESUMED, RUNNING, Delta
from slotwise.planner.requests.ownership import Ownership, ownership_for
from slotwise.planner.settings.fields import Settings

NUM_STEPS, NUM_ROWS, NUM_TABLES = range(3)
# A table's width is often a power of two. Without a spare cache line, the same column of every row would compete for
# one set of the CPU's cache.
_SPARE_COLUMNS = 16


class StateArrays(NamedTuple):
    """Arrays are by fixed row, unless stated."""

    counters: Int64s  # Steps so far, rows of the last batch, and whole tables received.
    tracked: Bools
    num_prompt_tokens: Int32s
    num_output_tokens: Int32s  # Less any rejected drafts, and at least those that were seen to be sampled.
    context_lens: Int32s  # When the request last ran.
    num_draft_tokens: Int32s  # In the last step.
    table_serials: Int64s  # Which whole table the row has. Until that changes, its table only grows.
    num_blocks: Int32Grid  # [num_kv_groups, fixed rows]
    block_ids: Int32Cube  # [num_kv_groups, fixed rows, widest table] Entries past `num_blocks` are stale.
    row_order: Int32s  # [max_num_seqs] The fixed rows of the last batch.
    ids: UInt8Grid  # In UTF-8.
    id_lens: Int32s
    id_hashes: Int32s
    owners: Ownership


class RequestState:
    def __init__(self, config: Settings) -> None:
        num_rows, num_groups = config.max_tracked_requests, len(config.kv_groups)
        block_ids = np.zeros((num_groups, num_rows, max(config.table_widths) + _SPARE_COLUMNS), np.int32)
        self.config = config
        self.req_ids: dict[int, str] = {}  # By fixed row. It is replaced, never changed, since deltas keep it.
        self.arrays = StateArrays(
            counters=np.zeros(3, np.int64),
            tracked=np.zeros(num_rows, np.bool_),
            num_prompt_tokens=np.zeros(num_rows, np.int32),
            num_output_tokens=np.zeros(num_rows, np.int32),
            context_lens=np.zeros(num_rows, np.int32),
            num_draft_tokens=np.zeros(num_rows, np.int32),
            table_serials=np.zeros(num_rows, np.int64),
            num_blocks=np.zeros((num_groups, num_rows), np.int32),
            block_ids=block_ids,
            row_order=np.zeros(config.max_num_seqs, np.int32),
            ids=np.zeros((num_rows, 4 * MAX_ID_LENGTH), np.uint8),
            id_lens=np.zeros(num_rows, np.int32),
            id_hashes=np.zeros(num_rows, np.int32),
            owners=ownership_for(config, block_ids.size),
        )
        self._pin()

    def __getstate__(self) -> tuple[Settings, dict[int, str], StateArrays]:
        return self.config, self.req_ids, self.arrays

    def __setstate__(self, state: tuple[Settings, dict[int, str], StateArrays]) -> None:
        """The arrays of a copy, such as a pickled plan has, lie at other addresses."""
        self.config, self.req_ids, self.arrays = state
        self._pin()

    def _pin(self) -> None:
        self.pinned = Pinned(self.arrays)
        self._counters = self.arrays.counters.data  # Quicker to index than the array.

    @property
    def num_steps(self) -> int:
        return self._counters[NUM_STEPS]

    @property
    def row_order(self) -> Int32s:
        return self.arrays.row_order[: self._counters[NUM_ROWS]]

    def mark_on(self, group: int, row: int) -> tuple[int, str | None, int]:
        """The column that was overwritten, the writer's id or None for a copy, and the step of the write."""
        owners = self.arrays.owners
        writer = owners.writer_ids[group, row, : owners.writer_lens[group, row]].tobytes().decode(errors="ignore")
        return owners.marked_columns.item(group, row) - 1, writer or None, owners.marked_steps.item(group, row)


@kernel
def context_len(step: Delta, index: int) -> int:
    """Tokens in the cache, after the async-draft correction."""
    context: int = step.num_computed_tokens[index] - max(step.num_rejected_tokens[index], 0)
    return context


@kernel
def write_floor(step: Delta, state: StateArrays, index: int) -> int:
    """Below this position a request only recomputes its context, after a failed KV load or within its prefix hit."""
    context = context_len(step, index)
    if step.admission[index] != RUNNING:
        return context + state.owners.prefix_replay_tokens
    floor: int = max(context, state.owners.write_floors[step.rows[index]])
    return floor


@kernel
def fill_in_omitted_counts(step: Delta, state: StateArrays) -> None:
    """An omitted count keeps its last value. The output starts again from 0 if the request has another prompt now."""
    for index, row in enumerate(step.rows):
        if step.num_prompt_tokens[index] == ABSENT:
            step.num_prompt_tokens[index] = state.num_prompt_tokens[row]
        if step.num_output_tokens[index] == ABSENT:
            admission, has_changed = (
                step.admission[index],
                step.num_prompt_tokens[index] != state.num_prompt_tokens[row],
            )
            starts_again = admission == NEW or (admission == RESUMED and has_changed)
            step.num_output_tokens[index] = 0 if starts_again else state.num_output_tokens[row]
        step.num_draft_tokens[index] = max(step.num_draft_tokens[index], 0)
