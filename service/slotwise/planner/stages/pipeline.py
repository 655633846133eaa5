"""One step, from its bytes to its plan's bytes. Every transport, `embedded`, fallback and observing run this.

    check -> guard -> classify -> order the rows -> cut into batches and pick their shapes -> update -> fill

Everything that can refuse comes before the update, so a refused step changes nothing.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from slotwise.planner.arrays import Int32s, Int64s
from slotwise.planner.codec import GARBLED, SHORT, walk
from slotwise.planner.compiler import compiled_address
from slotwise.planner.counts import TOKENS
from slotwise.planner.format import kernel_view
from slotwise.planner.kernel import Pinned, address_of, array_at, call_at, kernel, store, view
from slotwise.planner.plan import Batch, Plan
from slotwise.planner.requests.delta import CopiesView, Delta, DeltaView
from slotwise.planner.requests.state import NUM_STEPS, fill_in_omitted_counts
from slotwise.planner.requests.update import update_state
from slotwise.planner.stages import faults
from slotwise.planner.stages.check import check
from slotwise.planner.stages.classify import classify
from slotwise.planner.stages.faults import NOTHING, SOUND, Finding
from slotwise.planner.stages.guard import find_cache_faults
from slotwise.planner.stages.order import order_rows
from slotwise.planner.stages.workspace import Output, Workspace

REFUSED = -1
# A trial stops before the update. An engine that has run a step already needs it planned despite any cache fault.
PLAN, TRIAL, DESPITE_FAULTS = range(3)
_WORK, _ARRANGE, _TAKE = range(3)  # In `Workspace.shared`.
_PlanView, _PlanHeader = kernel_view(Plan), kernel_view(Plan, with_arrays=False)

AnyBatch = TypeVar("AnyBatch", bound=Batch)
Rules = TypeVar("Rules")  # A layout's own settings and scratch space.


@kernel
def plan_step(
    work: Workspace,
    address: int,
    length: int,
    mode: int,
    rules: Rules,
    cut: Callable[[Delta, Workspace, Rules, Int32s, bool, Int64s], Finding],
    fill: Callable[[Delta, Workspace, Rules, AnyBatch], None],
    batch_view: type[AnyBatch],
) -> int:
    """Returns the length of the plan in `work.out.data`, or REFUSED.

    The layout's `cut` calls `add_batch` for each batch, and counts the blocks and the padding. Its `fill` writes all of
    a batch's arrays but the four that every layout has.
    """
    out, scratch = work.out, work.scratch
    outcome = call_at(work.shared[_ARRANGE], (work.shared[_WORK], address, length, mode))
    if outcome <= 0:
        return outcome
    step, num_swaps, uniform_decode = _step_in(work), outcome // 2 - 1, outcome % 2 == 1
    order = scratch.order[: step.num_reqs]

    out.num_batches[0] = 0
    out.starts[0] = _write_plan_header(step, work, num_swaps)
    plan = view(_PlanView, address_of(out.plan_codec.words))
    _begin_plan(step, work, order, plan)
    finding = cut(step, work, rules, order, uniform_decode, plan.packed_counts)
    if finding[0] != SOUND or mode == TRIAL:
        return _refuse(out, finding)
    _write_plan_header(step, work, num_swaps)

    if not call_at(work.shared[_TAKE], (work.shared[_WORK], address_of(order))):
        return 0
    words = out.batch_codec.words
    for number in range(out.num_batches[0]):
        walk(out.batch_codec, address_of(out.data), out.starts[number], len(out.data), False)
        slots_address = words[out.slots_word]
        if len(out.wide_slots):
            words[out.slots_word] = address_of(out.wide_slots)
        batch = view(batch_view, address_of(words))
        _fill_requests(step, scratch.phases, batch)
        fill(step, work, rules, batch)
        narrow_slots = array_at(slots_address, batch.slot_mapping.size if len(out.wide_slots) else 0, np.int32)
        for entry in range(len(narrow_slots)):
            narrow_slots[entry] = out.wide_slots[entry]
    plan_length: int = out.starts[out.num_batches[0]]
    return plan_length


def link_shared_stages(work: Pinned[Workspace]) -> None:
    """Layouts call the shared stages by address. Inlined, they would be compiled again for each."""
    work.record.shared[:] = work.address, *map(compiled_address, SHARED_ENTRIES)


def _arrange_step(work_address: int, address: int, length: int, mode: int) -> int:
    """An entry point: the stages before the cut. Returns REFUSED, or 2 * (1 + swaps) plus 1 for a uniform decode."""
    work = view(Workspace, work_address)
    out, state, scratch, end = work.out, work.state, work.scratch, _read_step(work, address, length)
    if end != length:
        return _refuse(out, (faults.SHORT_STEP if end == SHORT else faults.GARBLED_STEP, -1, 0, length, 0))
    step, copies = _step_in(work), _copies_in(work).pairs
    finding = check(step, copies, work.settings, state, scratch)
    if finding[0] != SOUND:
        return _refuse(out, finding)
    if mode != DESPITE_FAULTS and find_cache_faults(step, copies, state, scratch, work.guard):
        return _refuse(out, (faults.CACHE_FAULTS, -1, 0, 0, 0))
    uniform_decode = classify(step, work.settings, scratch.phases)
    return 2 * (1 + order_rows(step, work.settings, state, scratch, scratch.order[: step.num_reqs])) + uniform_decode


def _take_step(work_address: int, order_address: int) -> int:
    """An entry point: update the state with the step that was read last."""
    work = view(Workspace, work_address)
    step = _step_in(work)
    update_state(step, _copies_in(work).pairs, array_at(order_address, step.num_reqs, np.int32), work.state)
    return 1


SHARED_ENTRIES: tuple[Callable[..., int], ...] = _arrange_step, _take_step


@kernel
def _step_in(work: Workspace) -> Delta:
    return view(DeltaView, address_of(work.step_codec.words))


@kernel
def _copies_in(work: Workspace) -> Any:
    return view(CopiesView, address_of(work.copies_codec.words))


@kernel
def _read_step(work: Workspace, address: int, length: int) -> int:
    """Returns where the bytes end. The step and its copies can be viewed only if that is `length`."""
    end, words = walk(work.step_codec, address, 0, length, False), address_of(work.copies_codec.words)
    store((0, 0, 0, 0), words)
    if 0 <= end < length:
        end = walk(work.copies_codec, address, end, length, False)
        end = GARBLED if end < 0 else end
    return end


@kernel
def add_batch(out: Output, header: Any, members: Int32s) -> Finding:
    """Lay out the next batch. `members` are its requests, as indices into the step's list."""
    number, words = out.num_batches[0], out.batch_codec.words
    store(header, address_of(words))
    end = walk(out.batch_codec, address_of(out.data), out.starts[number], len(out.data), True)
    if end < 0:
        return faults.PLAN_TOO_LARGE, -1, 0, 0, len(out.data)
    if end > out.room[0]:
        return faults.NO_ROOM, -1, 0, end, out.room[0]
    step_indices = array_at(words[out.step_indices_word], len(members), np.int32)
    for request, index in enumerate(members):
        step_indices[request] = index
    out.starts[number + 1], out.num_batches[0] = end, number + 1
    return NOTHING


@kernel
def _write_plan_header(step: Delta, work: Workspace, num_swaps: int) -> int:
    out, num_regions = work.out, work.settings.num_regions
    header = _PlanHeader(step.number, step.num_reqs, num_swaps, num_regions, out.num_batches[0])  # type: ignore
    store(header, address_of(out.plan_codec.words))
    return walk(out.plan_codec, address_of(out.data), 0, len(out.data), True)


@kernel
def _begin_plan(step: Delta, work: Workspace, order: Int32s, plan: Plan) -> None:
    scratch, counts = work.scratch, plan.packed_counts
    for entry in range(len(counts)):
        counts[entry] = 0
    for row, index in enumerate(order):
        plan.step_indices[row] = index
        counts[TOKENS + scratch.phases[index]] += step.num_scheduled_tokens[index]
    for swap in range(len(plan.swaps)):
        plan.swaps[swap, 0], plan.swaps[swap, 1] = scratch.swaps[swap, 0], scratch.swaps[swap, 1]
    for region in range(len(plan.region_sizes)):
        plan.region_sizes[region] = scratch.region_sizes[region]


@kernel
def _fill_requests(step: Delta, phases: Any, batch: Batch) -> None:
    for request, index in enumerate(batch.step_indices):
        # Under async drafts both sides are too high by the same amount.
        optimistic_len = step.num_computed_tokens[index] + step.num_scheduled_tokens[index]
        batch.discard_mask[request] = optimistic_len < step.num_prompt_tokens[index] + step.num_output_tokens[index]
        batch.idx_mapping[request], batch.phases[request] = step.rows[index], phases[index]


@kernel
def _refuse(out: Output, finding: Finding) -> int:
    store(finding, address_of(out.finding))
    return REFUSED


def complete_step(work_address: int, data: bytearray) -> None:
    """An entry point, for a worker's own delta."""
    work = view(Workspace, work_address)
    if walk(work.step_codec, address_of(data), 0, len(data), False) >= 0:
        fill_in_omitted_counts(_step_in(work), work.state)


def follow_plan(work_address: int, step_data: bytearray, data: bytearray) -> bool:
    """An entry point: take in a step by the plan that a sidecar made for it. False if `data` is not such a plan."""
    work = view(Workspace, work_address)
    out, address = work.out, address_of(data)
    end = walk(out.plan_codec, address, 0, len(data), False)
    if end < 0 or _read_step(work, address_of(step_data), len(step_data)) < 0:
        return False
    step, plan = _step_in(work), view(_PlanView, address_of(out.plan_codec.words))
    is_sound = plan.number == work.state.counters[NUM_STEPS] and plan.num_reqs == step.num_reqs
    for index in plan.step_indices:
        is_sound &= 0 <= index < step.num_reqs
    if not is_sound or plan.num_batches >= len(out.starts):
        return False
    for number in range(plan.num_batches):
        out.starts[number] = end
        end = walk(out.batch_codec, address, end, len(data), False)
        if end < 0:
            return False
    if end != len(data):
        return False
    out.num_batches[0] = plan.num_batches
    if not call_at(work.shared[_TAKE], (work_address, address_of(plan.step_indices))):
        raise RuntimeError("a kernel has raised an exception")
    return True
