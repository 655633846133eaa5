"""One worker's planner. It holds the memory that `stages/pipeline.py` works in, and makes objects of its bytes."""

from typing import NamedTuple

from slotwise.planner.cache_faults import CacheFaultError
from slotwise.planner.compiler import compiled, compiled_address
from slotwise.planner.config import Config
from slotwise.planner.errors import WireError
from slotwise.planner.kernel import Pinned, address_of, call_at, kernel, view
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.interface import Layout
from slotwise.planner.plan import Plan
from slotwise.planner.requests.block_table import update_table
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.fixed_rows import FixedRows
from slotwise.planner.requests.snapshot import forget_requests, restore_snapshot
from slotwise.planner.requests.state import RequestState
from slotwise.planner.shape import Shape
from slotwise.planner.stages.faults import CACHE_FAULTS, SOUND, refusal
from slotwise.planner.stages.guard import read_faults
from slotwise.planner.stages.pipeline import DESPITE_FAULTS, PLAN, TRIAL, complete_step, follow_plan, link_shared_stages
from slotwise.planner.stages.workspace import workspace_for
from slotwise.planner.step import Step


class Entry(NamedTuple):
    """The addresses with which compiled code plans a step."""

    function: int  # The layout's entry point.
    workspace: int
    rules: int
    plan: int  # Where the plan's bytes are left.


class Pipeline:
    """Plans one worker's steps in turn. Making one compiles its kernels, or loads them. Not thread-safe."""

    def __init__(self, config: Config) -> None:
        self.config, self.layout, self.state = config, layout_of(config), RequestState(config)
        layout = self.layout
        self.fixed_rows = FixedRows(self.state, layout.step_format)
        work = workspace_for(
            self.state, layout.step_format, layout.plan_format, layout.batch_format, layout.max_plan_bytes
        )
        self._work, self._rules = Pinned(work), Pinned(layout.rules())
        link_shared_stages(self._work)
        function = compiled_address(type(layout).entry)
        self.entry = Pinned(Entry(function, self._work.address, self._rules.address, work.out.data.ctypes.data))
        # Memoryviews are quicker to index than arrays.
        self._out, self._starts, self._num_batches = work.out.data.data, work.out.starts.data, work.out.num_batches.data
        self._room = work.out.room.data
        self._run, self._complete, self._follow = (
            compiled(_run, releases_gil=True),
            compiled(complete_step),
            compiled(follow_plan),
        )
        compiled(update_table)
        self._followed: bytearray | None = None  # The last plan, if a sidecar made it.

    def resolve(self, step: Step, is_trial: bool = False) -> Delta:
        """Give the step's requests their fixed rows. Changes nothing. A trial leaves out what ranks agreed on."""
        delta = self.fixed_rows.resolve(step, None if is_trial else step.agreed)
        self._complete(self._work.address, delta._data)
        return delta

    def plan(self, delta: Delta, despite_faults: bool = False) -> Plan:
        """Plan the step that was resolved last."""
        self._followed = None
        outcome = self._run(self.entry.address, delta._data, DESPITE_FAULTS if despite_faults else PLAN)
        if outcome <= 0:
            raise self._refusal(delta, outcome)
        self.fixed_rows.commit(delta)
        return self._plan_of(delta, bytearray(self._out[:outcome]))

    def follow(self, delta: Delta, data: bytearray) -> Plan:
        """Take in the step that was resolved last, by the plan that a sidecar made for it."""
        self._followed = data
        if not self._follow(self._work.address, delta._data, data):
            raise WireError(f"is short or garbled, or does not answer step {delta.number}", "plan")
        self.fixed_rows.commit(delta)
        return self._plan_of(delta, data)

    def recover(self, delta: Delta) -> Plan | None:
        """After an interrupt in `plan` or `follow`: the step's plan, or None if the step was not taken in.

        A kernel cannot be interrupted, so the state has all of the step or none. The rest can be made from it.
        """
        if self.state.num_steps == delta.number:
            return None
        plan = self._plan_of(delta, self._followed or bytearray(self._out[: self._starts[self._num_batches[0]]]))
        self.fixed_rows = FixedRows(self.state, self.layout.step_format)
        return plan

    def check(self, delta: Delta) -> None:
        """Raise what `plan` would. Changes nothing."""
        outcome = self._run(self.entry.address, delta._data, TRIAL)
        if outcome == 0 or self._work.record.out.finding[0] != SOUND:
            raise self._refusal(delta, outcome)

    def propose(self, delta: Delta) -> Shape:
        """How a trial step would run without other ranks. Changes nothing."""
        self.check(delta)
        return self.layout.proposal(self._rules.record)

    @property
    def warnings(self) -> tuple[str, ...]:
        unguarded = [index for index, group in enumerate(self.config.kv_groups) if not group.guarded]
        problem = "KV group {} is not guarded, so faults across steps in its blocks go unseen"
        return *self.layout.warnings, *map(problem.format, unguarded)

    def set_room(self, num_bytes: int) -> None:
        """A step whose plan is larger raises NoRoomError. At first there is room for any."""
        self._room[0] = num_bytes

    def restore(self, snapshot: bytes | bytearray) -> None:
        restore_snapshot(self.state, snapshot)
        self.fixed_rows = FixedRows(self.state, self.layout.step_format)

    def forget_requests(self) -> None:
        forget_requests(self.state)
        self.fixed_rows = FixedRows(self.state, self.layout.step_format)

    def run(self, step: bytearray) -> int:
        """For a sidecar: plan a delta's bytes. The next three methods take the outcome, until the next step is run."""
        return self._run(self.entry.address, step, PLAN)

    def require_planned(self, step: bytearray, outcome: int) -> None:
        if outcome <= 0:
            raise self._refusal(Delta(self.layout.step_format, step, self.state.req_ids), outcome)

    def plan_bytes(self, outcome: int) -> bytes:
        return self._out[:outcome].tobytes()

    def result(self, step: bytearray, outcome: int) -> Plan:
        """Call this once for each step that was planned, since it takes in the step's new ids."""
        return self._plan_of(Delta(self.layout.step_format, step, self.state.req_ids), bytearray(self._out[:outcome]))

    def _refusal(self, delta: Delta, outcome: int) -> Exception:
        if outcome == 0:
            return RuntimeError("a kernel has raised an exception")
        work = self._work.record
        if work.out.finding[0] == CACHE_FAULTS:
            return CacheFaultError(read_faults(delta, self.state, work.guard))
        return refusal(delta, *work.out.finding.tolist())

    def _plan_of(self, delta: Delta, data: bytearray) -> Plan:
        state = self.state
        if delta.new_req_ids:
            state.req_ids = state.req_ids | delta.new_req_ids
        return self.layout.plan_of(delta, data, self._starts[: self._num_batches[0]], state)


def read_plan(layout: Layout, delta: Delta, data: bytearray) -> Plan:
    """A plan from its bytes alone, with no planner and no compiled code."""
    starts, end = [], layout.plan_format.locate(data)[1]
    while end < len(data):
        starts.append(end)
        end = layout.batch_format.locate(data, end)[1]
    return layout.plan_of(delta, data, starts, None)


@kernel
def run_entry(entry: Entry, address: int, length: int, mode: int) -> int:
    return call_at(entry.function, (entry.workspace, entry.rules, address, length, mode))


def _run(entry_address: int, data: bytearray, mode: int) -> int:
    return run_entry(view(Entry, entry_address), address_of(data), len(data), mode)
