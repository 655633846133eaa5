"""What the planner remembers between steps: each request's counts and blocks, and the last row order.

The sidecar holds one of these as a cache, and the client holds the mirror that can replace it.
"""

from typing import Any, NamedTuple

import numpy as np

from slotwise.planner.arrays import ABSENT, Bools, Int32Cube, Int32Grid, Int32s, Int64s
from slotwise.planner.kernel import Pinned, guarded_kernel, kernel
from slotwise.planner.requests.delta import NEW, RESUMED, RUNNING, Delta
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
    num_output_tokens: Int32s  # Less any rejected drafts, which the scheduler counted as output.
    context_lens: Int32s  # When the request last ran.
    num_draft_tokens: Int32s  # In the last step.
    table_serials: Int64s  # Which whole table the row has. Until that changes, its table only grows.
    num_blocks: Int32Grid  # [num_kv_groups, fixed rows]
    block_ids: Int32Cube  # [num_kv_groups, fixed rows, widest table] Entries past `num_blocks` are stale.
    row_order: Int32s  # [max_num_seqs] The fixed rows of the last batch.


class RequestState:
    def __init__(self, config: Settings) -> None:
        num_rows, num_groups = config.max_tracked_requests, len(config.kv_groups)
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
            block_ids=np.zeros((num_groups, num_rows, max(config.table_widths) + _SPARE_COLUMNS), np.int32),
            row_order=np.zeros(config.max_num_seqs, np.int32),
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


@kernel
def context_len(step: Delta, index: int) -> int:
    """Tokens in the cache, after the async-draft correction."""
    context: int = step.num_computed_tokens[index] - max(step.num_rejected_tokens[index], 0)
    return context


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


@guarded_kernel
def update_state(step: Delta, order: Int32s, state: StateArrays) -> None:
    """Take in a step that has passed the checks, and the order that was chosen for it."""
    for row in step.finished_rows:
        state.tracked[row] = False
    for seat in range(state.counters[NUM_ROWS]):
        state.num_draft_tokens[state.row_order[seat]] = 0
    for index, row in enumerate(step.rows):
        state.row_order[index] = step.rows[order[index]]
        state.num_prompt_tokens[row], state.context_lens[row] = step.num_prompt_tokens[index], context_len(step, index)
        state.num_output_tokens[row] = max(step.num_output_tokens[index] - max(step.num_rejected_tokens[index], 0), 0)
        state.num_draft_tokens[row] = step.num_draft_tokens[index]
        if step.admission[index] != RUNNING:
            state.counters[NUM_TABLES] += 1
            state.tracked[row], state.table_serials[row] = True, state.counters[NUM_TABLES]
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
    state.counters[NUM_ROWS] = len(order)
    state.counters[NUM_STEPS] += 1
