"""Planning straight into packed bytes."""

from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import UINT8, Int32s, Int64s, UInt8s
from slotwise.planner.block_table import BlockTables
from slotwise.planner.config import Config
from slotwise.planner.delta import Delta, PackedColumns, columns_of
from slotwise.planner.kernel import Fields, entry_point, kernel
from slotwise.planner.pipeline import Pipeline, admit
from slotwise.planner.plan import Plan
from slotwise.planner.settings import Scratch, Settings, settings_of
from slotwise.planner.stages.count import count_blocks, count_tokens
from slotwise.planner.stages.faults import SOUND
from slotwise.planner.stages.flat import fill_flat
from slotwise.planner.stages.graph import Dispatcher
from slotwise.planner.state import StateArrays, update_state
from slotwise.planner.step import GRAPH_MODES
from slotwise.wire.batches import REASON_CODES
from slotwise.wire.lazy_plan import lazy_plan
from slotwise.wire.packed import pack_plan, unpack_plan
from slotwise.wire.plain_flat import (
    batch_arrays,
    batch_bytes,
    is_plain_flat,
    take_in,
    write_counts,
    write_frame,
)
from slotwise.wire.sizes import max_plan_bytes


class Workspace(NamedTuple):
    thresholds: Int64s
    shapes: Int64s  # [thresholds, 2 (uniform decode), 4] Mode, reason, padded tokens and requests; 0 for no padding.
    phases: UInt8s
    order: Int32s
    region_sizes: Int32s
    swaps: Int32s
    out: UInt8s


class PackedPlanner:
    """A pipeline whose stages run in one compiled call, for the plain flat steps that pass them.

    Any other step, and so any refusal, takes the pipeline's own way.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.pipeline = Pipeline(config)
        self.is_plain = is_plain_flat(config)
        self._workspace = _workspace(config) if self.is_plain else None
        self._workspace_fields = tuple(self._workspace or ())

    @property
    def fields(self) -> Fields:
        """What `plan_into` needs besides the step."""
        pipeline = self.pipeline
        return pipeline.setting_fields, pipeline.state.fields, pipeline.scratch_fields, self._workspace_fields

    def plan(self, delta: Delta) -> Plan:
        state = self.pipeline.state
        number, data = state.num_steps, self._plan_in_place(delta)
        if data is None:
            return self.pipeline.plan(delta)
        return self.read(delta, number, data, BlockTables(state, number + 1))

    def plan_packed(self, delta: Delta) -> UInt8s:
        number, data = self.pipeline.state.num_steps, self._plan_in_place(delta)
        return np.frombuffer(bytearray(pack_plan(number, self.pipeline.plan(delta))), UINT8) if data is None else data

    def adopt(self, delta: Delta, num_bytes: int) -> UInt8s:
        """Finish a step that `plan_into` has planned. Returns its plan's bytes."""
        assert self._workspace
        self.pipeline.state.finish_step(delta)
        return self._workspace.out[:num_bytes].copy()

    def read(self, delta: Delta, number: int, data: UInt8s, tables: BlockTables | None = None) -> Plan:
        if self.is_plain and (frame := take_in(data, number, delta.packed, self.pipeline.state.fields, False))[0]:
            return lazy_plan(data, frame, self.config, delta, tables)
        return unpack_plan(data, self.config, number, delta, tables)

    def follow(self, delta: Delta, data: UInt8s) -> Plan:
        """Take in the plan that another planner made for the next step."""
        state = self.pipeline.state
        number, tables = state.num_steps, BlockTables(state, state.num_steps + 1)
        if self.is_plain and (frame := take_in(data, number, delta.packed, state.fields, True))[0]:
            state.finish_step(delta)
            return lazy_plan(data, frame, self.config, delta, tables)
        plan = unpack_plan(data, self.config, number, delta, tables)  # This also says what is wrong with bad bytes.
        state.update(delta, plan.step_indices)
        return plan

    def _plan_in_place(self, delta: Delta) -> UInt8s | None:
        if not self.is_plain or delta.agreed:
            return None
        num_bytes = _plan_into(delta.packed, self.pipeline.state.num_steps, self.fields)
        return self.adopt(delta, num_bytes) if num_bytes else None


def _workspace(config: Config) -> Workspace:
    dispatcher, seqs = Dispatcher(config), config.max_num_seqs
    thresholds = dispatcher.thresholds()
    shapes = [
        (
            GRAPH_MODES.index(shape.graph_mode),
            REASON_CODES.index(shape.reason),
            0 if shape.reason else shape.num_tokens_after_padding,
            shape.num_reqs_after_padding or 0,
        )
        for num_tokens in thresholds
        for shape in (dispatcher.dispatch(num_tokens, False), dispatcher.dispatch(num_tokens, True))
    ]
    return Workspace(
        np.array(thresholds, np.int64),
        np.array(shapes, np.int64).reshape(-1, 2, 4),
        np.empty(seqs, np.uint8),
        np.empty(seqs, np.int32),
        np.empty(settings_of(config).num_regions, np.int32),
        np.empty((seqs, 2), np.int32),
        np.empty(max_plan_bytes(config), np.uint8),
    )


@entry_point
def _plan_into(packed: PackedColumns, number: int, fields: Fields) -> int:
    return plan_into(packed, number, fields)


@kernel
def plan_into(packed: PackedColumns, number: int, fields: Fields) -> int:
    """The bytes that the plan takes in the workspace. 0, and nothing has changed, if the step is empty or bad."""
    step, settings, state = columns_of(*packed), Settings(*fields[0]), StateArrays(*fields[1])
    work = Workspace(*fields[3])
    order = work.order[: len(step.rows)]
    finding, num_swaps, num_tokens, num_drafts, uniform = admit(
        step, settings, state, Scratch(*fields[2]), work.phases, order, work.region_sizes, work.swaps
    )
    if finding[0] != SOUND or not num_tokens:
        return 0

    at, end = 0, len(work.thresholds) - 1
    while at < end:
        at, end = ((at + end) // 2 + 1, end) if work.thresholds[(at + end) // 2] < num_tokens else (at, (at + end) // 2)
    shape = work.shapes[at, int(uniform)]
    padded_tokens, num_groups = max(shape[2], num_tokens), len(settings.block_sizes)
    sizes = len(order), max(shape[3], len(order)), padded_tokens, num_drafts, num_groups
    graph = shape[0], shape[1], num_tokens
    start = write_frame(work.out, number, order, work.swaps[:num_swaps], work.region_sizes, sizes, graph)

    update_state(step, order, state)
    batch, step_indices = batch_arrays(work.out, start, sizes)
    fill_flat(step, settings, state.block_ids, work.phases, order, batch)
    for row, index in enumerate(order):
        step_indices[row] = index
    real = count_tokens(step.num_scheduled_tokens, work.phases) + count_blocks(step, settings, work.phases)
    write_counts(work.out, (*real, padded_tokens - num_tokens, 0 * num_tokens))
    return start + batch_bytes(sizes)
