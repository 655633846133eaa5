"""Order the rows. An order maps each batch row to an index in the step's list of requests."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import Int32s, Int64s
from slotwise.planner.config import Config
from slotwise.planner.delta import NEW, RUNNING, Columns
from slotwise.planner.kernel import kernel

_HOLE = -1
_NUM_REGIONS = {"three_region": 3, "four_region": 4, "sorted": 0, "none": 0}


class Ordering(NamedTuple):
    step_indices: Int32s
    swaps: Int32s
    region_sizes: Int32s


def order_rows(config: Config, step: Columns, last_row_order: Int32s) -> Ordering:
    num_reqs = len(step.rows)
    seated = np.empty(num_reqs, np.int32)
    _seat(last_row_order, step.rows, step.admission, config.max_tracked_requests, seated)

    region_sizes = np.zeros(_NUM_REGIONS[config.order], np.int32)
    if config.order == "none":
        order = seated
    elif config.order == "sorted":
        keys = np.empty(num_reqs, np.int64)
        _sort_keys(step.num_scheduled_tokens, step.num_draft_tokens, config.decode_query_len, keys)
        order = keys.argsort(kind="stable").astype(np.int32)
    else:
        order = np.empty(num_reqs, np.int32)
        _into_regions(
            seated,
            step.num_prompt_tokens,
            step.num_computed_tokens,
            step.num_scheduled_tokens,
            config.decode_threshold,
            region_sizes,
            order,
        )

    swaps = np.empty((num_reqs, 2), np.int32)
    return Ordering(order, swaps[: _swaps(seated, order, swaps)], region_sizes)


@kernel
def _seat(last_row_order: Int32s, rows: Int32s, admission: Int32s, num_fixed_rows: int, seated: Int32s) -> None:
    """vLLM's persistent batch: remove, add, condense."""
    listed_at = np.full(num_fixed_rows, _HOLE, np.int32)
    for index, row in enumerate(rows):
        listed_at[row] = index

    seats = np.full(max(len(last_row_order), len(rows)), _HOLE, np.int32)
    has_seat = np.zeros(len(rows), np.bool_)
    for seat, row in enumerate(last_row_order):
        index = listed_at[row]
        if index != _HOLE and admission[index] == RUNNING:
            seats[seat] = index
            has_seat[index] = True

    hole = 0
    for is_new in (True, False):
        for index in range(len(rows)):
            if not has_seat[index] and (admission[index] == NEW) == is_new:
                while seats[hole] != _HOLE:
                    hole += 1
                seats[hole] = index

    highest = len(seats)
    for seat in range(len(rows)):
        seated[seat] = seats[seat]
        while seated[seat] == _HOLE:
            highest -= 1
            seated[seat] = seats[highest]


@kernel
def _region(prompt: int, computed: int, scheduled: int, threshold: int, num_regions: int) -> int:
    if num_regions == 3:  # decode, extend, prefill
        return 0 if scheduled <= threshold else 1 if computed else 2
    if computed == 0:  # decode, short extend, long extend, prefill
        return 3
    return 2 if scheduled > threshold else 1 if computed < prompt else 0


@kernel
def _into_regions(
    seated: Int32s, prompt: Int32s, computed: Int32s, scheduled: Int32s, threshold: int, sizes: Int32s, order: Int32s
) -> None:
    """Rows inside their region stay. The others fill their region's vacated seats, in their old order."""
    regions = np.empty(len(seated), np.uint8)
    for seat, index in enumerate(seated):
        regions[seat] = _region(prompt[index], computed[index], scheduled[index], threshold, len(sizes))
        sizes[regions[seat]] += 1

    start = 0
    for region, size in enumerate(sizes):
        end, mover = start + size, -1
        for seat in range(start, end):
            if regions[seat] == region:
                order[seat] = seated[seat]
                continue
            mover += 1
            while regions[mover] != region or start <= mover < end:
                mover += 1
            order[seat] = seated[mover]
        start = end


@kernel
def _sort_keys(scheduled: Int32s, drafts: Int32s, decode_query_len: int, keys: Int64s) -> None:
    """vLLM's V2 runner: rows with drafts first, then full decodes, then by length."""
    for index in range(len(keys)):
        keys[index] = (drafts[index] == 0) << 33 | (scheduled[index] != decode_query_len) << 32 | scheduled[index]


@kernel
def _swaps(seated: Int32s, order: Int32s, swaps: Int32s) -> int:
    """Follow each cycle of the permutation, sending one request home per swap. Returns the number of swaps."""
    seat_of, home_of = np.empty(len(seated), np.int32), np.empty(len(seated), np.int32)
    for seat, index in enumerate(seated):
        seat_of[index] = seat
    for row, index in enumerate(order):
        home_of[seat_of[index]] = row

    num_swaps = 0
    for index in order:
        seat = seat_of[index]
        while home_of[seat] != seat:
            home = home_of[seat]
            swaps[num_swaps, 0], swaps[num_swaps, 1] = seat, home
            num_swaps += 1
            home_of[seat], home_of[home] = home_of[home], home
    return num_swaps
