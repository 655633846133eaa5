"""Order the rows. An order maps each batch row to an index in the step's list of requests."""

from slotwise.planner.arrays import Int32Grid, Int32s
from slotwise.planner.kernel import kernel
from slotwise.planner.requests.delta import NEW, RESUMED, RUNNING, Delta
from slotwise.planner.requests.state import NUM_ROWS, StateArrays
from slotwise.planner.stages.classify import runs_as_decode
from slotwise.planner.stages.workspace import Scratch, StepSettings

_HOLE = -1


@kernel
def order_rows(step: Delta, settings: StepSettings, state: StateArrays, scratch: Scratch, order: Int32s) -> int:
    """Fill `order`, and in `scratch` the regions' sizes and the swaps that lead to it. Returns the number of swaps."""
    region_sizes, swaps = scratch.region_sizes, scratch.swaps
    # vllm-gaudi, whose order has two regions, leaves a request in its row when its table is replaced.
    keeps_seat = RESUMED if settings.num_regions == 2 else RUNNING
    _seat(state.row_order[: state.counters[NUM_ROWS]], step, keeps_seat, scratch.listed_at, scratch.seats)
    seated = scratch.seats[: len(order)]
    if settings.num_regions == 2:
        return _decodes_first(step, seated, region_sizes, order, swaps)
    if settings.num_regions:
        _into_regions(step, settings.decode_threshold, seated, scratch.regions, region_sizes, order)
    elif settings.is_sorted:
        _sort(step, 1 + settings.num_spec_tokens, scratch.regions, order)
    else:
        for row, index in enumerate(seated):
            order[row] = index
    return _swaps(seated, order, scratch.seat_of, scratch.home_of, swaps)


@kernel
def _seat(last_row_order: Int32s, step: Delta, keeps_seat: int, listed_at: Int32s, seats: Int32s) -> None:
    """Fill `seats` with vLLM's persistent batch, before any swap."""
    rows, admission = step.rows, step.admission
    for row in range(len(listed_at)):
        listed_at[row] = _HOLE
    for index, row in enumerate(rows):
        listed_at[row] = index

    # Remove. A request that keeps its seat is struck from `listed_at`, which leaves those that need one.
    num_unseated = len(rows)
    for seat, row in enumerate(last_row_order):
        index = listed_at[row]
        stays = index != _HOLE and admission[index] in (RUNNING, keeps_seat)
        seats[seat], listed_at[row] = (index, _HOLE) if stays else (_HOLE, index)
        num_unseated -= stays
    for seat in range(len(last_row_order), len(rows)):
        seats[seat] = _HOLE

    # Add, new ids first.
    hole = 0
    for is_new in (True, False):
        for index in range(len(rows) if num_unseated else 0):
            if (admission[index] == NEW) == is_new and listed_at[rows[index]] != _HOLE:
                while seats[hole] != _HOLE:
                    hole += 1
                seats[hole] = index
                num_unseated -= 1

    # Condense.
    highest = len(last_row_order)
    for seat in range(hole, len(rows)):
        while seats[seat] == _HOLE:
            highest -= 1
            seats[seat] = seats[highest]


@kernel
def _sort(step: Delta, decode_query_len: int, spare: Int32s, order: Int32s) -> None:
    """vLLM's V2 runner. A merge sort, which is stable, and quick on the long sorted run that the decodes make."""
    for index in range(len(order)):
        order[index] = index
    width = 1
    while width < len(order):
        for start in range(0, len(order) - width, 2 * width):
            right, end = start + width, min(start + 2 * width, len(order))
            if _key(step, decode_query_len, order[right - 1]) <= _key(step, decode_query_len, order[right]):
                continue
            for left in range(width):
                spare[left] = order[start + left]
            left, row = 0, start
            while left < width:
                if right < end and _key(step, decode_query_len, order[right]) < _key(
                    step, decode_query_len, spare[left]
                ):
                    order[row], right = order[right], right + 1
                else:
                    order[row], left = spare[left], left + 1
                row += 1
        width *= 2


@kernel
def _key(step: Delta, decode_query_len: int, index: int) -> int:
    """Rows with drafts first, then full decodes, then by length."""
    scheduled: int = step.num_scheduled_tokens[index]
    has_no_drafts: bool = step.num_draft_tokens[index] == 0
    return has_no_drafts << 33 | (scheduled != decode_query_len) << 32 | scheduled


@kernel
def _decodes_first(step: Delta, seated: Int32s, sizes: Int32s, order: Int32s, swaps: Int32Grid) -> int:
    """Swap the first prefill with the last decode, until they have passed each other."""
    for row, index in enumerate(seated):
        order[row] = index
    num_swaps, first, last = 0, 0, len(order) - 1
    while first <= last:
        if runs_as_decode(step, order[first]):
            first += 1
        elif not runs_as_decode(step, order[last]):
            last -= 1
        else:
            order[first], order[last] = order[last], order[first]
            swaps[num_swaps, 0], swaps[num_swaps, 1] = first, last
            num_swaps += 1
    sizes[0], sizes[1] = first, len(order) - first
    return num_swaps


@kernel
def is_in_first_region(step: Delta, settings: StepSettings, index: int) -> bool:
    """Whether the order counts a request as a decode. One without regions is taken to mean what four_region does."""
    if settings.num_regions == 2:
        return runs_as_decode(step, index)
    prompt, computed, scheduled = step.num_prompt_tokens, step.num_computed_tokens, step.num_scheduled_tokens
    return (
        _region(prompt[index], computed[index], scheduled[index], settings.decode_threshold, settings.num_regions) == 0
    )


@kernel
def _region(prompt: int, computed: int, scheduled: int, threshold: int, num_regions: int) -> int:
    if num_regions == 3:  # decode, extend, prefill
        return 0 if scheduled <= threshold else 1 if computed else 2
    if computed == 0:  # decode, short extend, long extend, prefill
        return 3
    return 2 if scheduled > threshold else 1 if computed < prompt else 0


@kernel
def _into_regions(step: Delta, threshold: int, seated: Int32s, regions: Int32s, sizes: Int32s, order: Int32s) -> None:
    """Rows inside their region stay. The others fill their region's vacated seats, in their old order."""
    prompt, computed, scheduled = step.num_prompt_tokens, step.num_computed_tokens, step.num_scheduled_tokens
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
def _swaps(seated: Int32s, order: Int32s, seat_of: Int32s, home_of: Int32s, swaps: Int32Grid) -> int:
    """Follow each cycle of the permutation, sending one request home per swap."""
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
