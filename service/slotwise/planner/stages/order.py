"""Order the rows. An order maps each batch row to an index in the step's list of requests."""

import numpy as np

from slotwise.planner.arrays import INT32, INT64, Int32s, Int64s
from slotwise.planner.config import Config
from slotwise.planner.delta import NEW, RUNNING, Columns
from slotwise.planner.kernel import kernel

_HOLE = -1
_NUM_REGIONS = {"three_region": 3, "four_region": 4, "sorted": 0, "none": 0}


class Orderer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._num_regions = _NUM_REGIONS[config.order]
        self._listed_at = np.full(config.max_tracked_requests, _HOLE, np.int32)
        self._scratch = np.empty((4, config.max_num_seqs), np.int32)
        self._swaps = np.empty((config.max_num_seqs, 2), np.int32)

    def order(self, step: Columns, last_row_order: Int32s) -> tuple[Int32s, Int32s, Int32s]:
        """The order, the swaps that lead to it from the persistent batch, and the size of each region."""
        is_sorted = self._config.order == "sorted"
        order = self._sort(step) if is_sorted else np.empty(len(step.rows), INT32)
        region_sizes = np.empty(self._num_regions, INT32)
        num_swaps = _order(
            last_row_order,
            step.rows,
            step.admission,
            step.num_prompt_tokens,
            step.num_computed_tokens,
            step.num_scheduled_tokens,
            self._config.decode_threshold,
            is_sorted,
            self._listed_at,
            self._scratch,
            region_sizes,
            order,
            self._swaps,
        )
        return order, self._swaps[:num_swaps].copy(), region_sizes

    def _sort(self, step: Columns) -> Int32s:
        keys = np.empty(len(step.rows), INT64)
        _sort_keys(step.num_scheduled_tokens, step.num_draft_tokens, self._config.decode_query_len, keys)
        return keys.argsort(kind="stable").astype(INT32)


@kernel
def _order(
    last_row_order: Int32s,
    rows: Int32s,
    admission: Int32s,
    prompt: Int32s,
    computed: Int32s,
    scheduled: Int32s,
    threshold: int,
    is_sorted: bool,
    listed_at: Int32s,
    scratch: Int32s,
    region_sizes: Int32s,
    order: Int32s,
    swaps: Int32s,
) -> int:
    seats, regions, seat_of, home_of = scratch[0], scratch[1], scratch[2], scratch[3]
    _seat(last_row_order, rows, admission, listed_at, seats)
    seated = seats[: len(rows)]
    if len(region_sizes):
        _into_regions(seated, prompt, computed, scheduled, threshold, regions, region_sizes, order)
    elif not is_sorted:
        for row, index in enumerate(seated):
            order[row] = index
    return _swaps(seated, order, seat_of, home_of, swaps)


@kernel
def _seat(last_row_order: Int32s, rows: Int32s, admission: Int32s, listed_at: Int32s, seats: Int32s) -> None:
    """vLLM's persistent batch: remove, add, condense. `listed_at` holds only holes, before and after."""
    for index, row in enumerate(rows):
        listed_at[row] = index
    for seat, row in enumerate(last_row_order):
        seats[seat] = _HOLE
        if listed_at[row] != _HOLE and admission[listed_at[row]] == RUNNING:
            seats[seat], listed_at[row] = listed_at[row], _HOLE
    for seat in range(len(last_row_order), len(rows)):
        seats[seat] = _HOLE

    hole = 0
    for is_new in (True, False):
        for index, row in enumerate(rows):
            if listed_at[row] != _HOLE and (admission[index] == NEW) == is_new:
                while seats[hole] != _HOLE:
                    hole += 1
                seats[hole], listed_at[row] = index, _HOLE

    highest = len(last_row_order)
    for seat in range(hole, len(rows)):
        while seats[seat] == _HOLE:
            highest -= 1
            seats[seat] = seats[highest]


@kernel
def _region(prompt: int, computed: int, scheduled: int, threshold: int, num_regions: int) -> int:
    if num_regions == 3:  # decode, extend, prefill
        return 0 if scheduled <= threshold else 1 if computed else 2
    if computed == 0:  # decode, short extend, long extend, prefill
        return 3
    return 2 if scheduled > threshold else 1 if computed < prompt else 0


@kernel
def _into_regions(
    seated: Int32s,
    prompt: Int32s,
    computed: Int32s,
    scheduled: Int32s,
    threshold: int,
    regions: Int32s,
    sizes: Int32s,
    order: Int32s,
) -> None:
    """Rows inside their region stay. The others fill their region's vacated seats, in their old order."""
    for seat, index in enumerate(seated):
        regions[seat] = _region(prompt[index], computed[index], scheduled[index], threshold, len(sizes))

    start = 0
    for region in range(len(sizes)):
        end, mover = start, -1
        for seat in range(len(seated)):
            end += regions[seat] == region
        for seat in range(start, end):
            if regions[seat] == region:
                order[seat] = seated[seat]
                continue
            mover += 1
            while regions[mover] != region or start <= mover < end:
                mover += 1
            order[seat] = seated[mover]
        sizes[region], start = end - start, end


@kernel
def _sort_keys(scheduled: Int32s, drafts: Int32s, decode_query_len: int, keys: Int64s) -> None:
    """vLLM's V2 runner: rows with drafts first, then full decodes, then by length."""
    for index in range(len(keys)):
        keys[index] = (drafts[index] == 0) << 33 | (scheduled[index] != decode_query_len) << 32 | scheduled[index]


@kernel
def _swaps(seated: Int32s, order: Int32s, seat_of: Int32s, home_of: Int32s, swaps: Int32s) -> int:
    """Follow each cycle of the permutation, sending one request home per swap. Returns the number of swaps."""
    for seat, index in enumerate(seated):
        if index != order[seat]:
            seat_of[index] = seat
    for row, index in enumerate(order):
        if index != seated[row]:
            home_of[seat_of[index]] = row

    num_swaps = 0
    for row, index in enumerate(order):
        if index == seated[row]:
            continue
        seat = seat_of[index]
        while home_of[seat] != seat:
            home = home_of[seat]
            swaps[num_swaps, 0], swaps[num_swaps, 1] = seat, home
            num_swaps += 1
            home_of[seat], home_of[home] = home_of[home], home
    return num_swaps
