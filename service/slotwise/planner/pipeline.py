"""One step, from a delta to a plan.

The stages run in two compiled calls, because each call from Python costs as much as a stage. `_admit` is the
same for every layout and changes nothing. Python then picks the shape, and `_commit_flat` cannot fail.
"""

from typing import Any

import numpy as np

from slotwise.planner.arrays import INT32, Int32s, UInt8s
from slotwise.planner.block_table import BlockTables
from slotwise.planner.config import Config
from slotwise.planner.delta import Columns, Delta, Snapshot
from slotwise.planner.kernel import entry_point
from slotwise.planner.plan import Counts, FlatBatch, Plan
from slotwise.planner.settings import Scratch, Settings, scratch_for, settings_of
from slotwise.planner.stages.check import check
from slotwise.planner.stages.classify import classify
from slotwise.planner.stages.count import ByPhase, count_padding, count_real
from slotwise.planner.stages.faults import SOUND, Finding, step_error
from slotwise.planner.stages.flat import FlatArrays, allocate_flat, fill_flat
from slotwise.planner.stages.graph import Dispatcher, Shape
from slotwise.planner.stages.order import order_rows, sorted_order
from slotwise.planner.state import RequestState, StateArrays, update_state

_Fields = tuple[Any, ...]  # A named tuple's, on their way into an entry point.
_NOTHING = Counts((0, 0, 0), (0, 0, 0), (0, 0))


class Pipeline:
    """Plans one worker's steps in turn. Not thread-safe."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.state = RequestState(config)
        self._dispatcher = Dispatcher(config)
        self.warnings = self._dispatcher.warnings()
        self._settings = settings_of(config)
        self._setting_fields, self._scratch_fields = tuple(self._settings), tuple(scratch_for(config))
        # What `_admit` finds out about the current step.
        self._phases = np.empty(config.max_num_seqs, np.uint8)
        self._swaps = np.empty((config.max_num_seqs, 2), np.int32)
        self._region_sizes = np.empty(self._settings.num_regions, np.int32)

    def plan(self, delta: Delta) -> Plan:
        state, step = self.state, tuple(delta.columns)
        order, num_swaps, num_tokens, num_drafts, own = self._review(delta, step)
        shape = self._dispatcher.follow(delta.agreed, own, num_tokens) if delta.agreed else own
        swaps, region_sizes = self._swaps[:num_swaps].copy(), self._region_sizes.copy()
        if not num_tokens and not delta.agreed:
            state.update(delta, order)
            return Plan(order, swaps, region_sizes, [], _NOTHING, delta.req_ids)

        padded_reqs, num_groups = shape.num_reqs_after_padding or len(order), len(self.config.kv_groups)
        arrays = allocate_flat(len(order), num_drafts, padded_reqs, shape.num_tokens_after_padding, num_groups)
        tokens, kv_blocks = _commit_flat(step, self._setting_fields, state.fields, self._phases, order, arrays)
        state.finish_step(delta)

        tables = BlockTables(state, state.num_steps)
        batch = FlatBatch(delta.req_ids, tables, shape.graph_mode, shape.reason, num_tokens, order, *arrays)
        if self.config.slot_dtype == "int32":
            batch.slot_mapping = batch.slot_mapping.astype(INT32)
        counts = Counts(tokens, kv_blocks, count_padding(num_tokens, shape, own))
        return Plan(order, swaps, region_sizes, [batch], counts, delta.req_ids)

    def propose(self, delta: Delta) -> Shape:
        """How the step would run without other ranks. Changes nothing."""
        return self._review(delta, tuple(delta.columns))[-1]

    def restore(self, snapshot: Snapshot) -> None:
        self.state = RequestState.from_snapshot(self.config, snapshot)

    def _review(self, delta: Delta, step: _Fields) -> tuple[Int32s, int, int, int, Shape]:
        """Refuse the step, or return its order, its numbers of swaps, tokens and drafts, and its own shape."""
        if self._settings.is_sorted:
            order = sorted_order(delta.columns, self.config.decode_query_len)
        else:
            order = np.empty(len(delta.req_ids), INT32)
        finding, num_swaps, num_tokens, num_drafts, uniform = _admit(
            step,
            self._setting_fields,
            self.state.fields,
            self._scratch_fields,
            self._phases,
            order,
            self._region_sizes,
            self._swaps,
        )
        if finding[0] != SOUND:
            raise step_error(delta, *finding)
        return order, num_swaps, num_tokens, num_drafts, self._dispatcher.dispatch(num_tokens, uniform)


@entry_point
def _admit(
    step_fields: _Fields,
    setting_fields: _Fields,
    state_fields: _Fields,
    scratch_fields: _Fields,
    phases: UInt8s,
    order: Int32s,
    region_sizes: Int32s,
    swaps: Int32s,
) -> tuple[Finding, int, int, int, bool]:
    step, settings = Columns(*step_fields), Settings(*setting_fields)
    state, scratch = StateArrays(*state_fields), Scratch(*scratch_fields)
    finding = check(step, settings, state, scratch)
    if finding[0] != SOUND:
        return finding, 0, 0, 0, False
    num_tokens, num_drafts, uniform = classify(step, settings, phases)
    num_swaps = order_rows(step, settings, state.row_order[: state.num_rows[0]], scratch, order, region_sizes, swaps)
    return finding, num_swaps, num_tokens, num_drafts, uniform


@entry_point
def _commit_flat(
    step_fields: _Fields, setting_fields: _Fields, state_fields: _Fields, phases: UInt8s, order: Int32s, arrays: _Fields
) -> tuple[ByPhase, ByPhase]:
    step, settings = Columns(*step_fields), Settings(*setting_fields)
    state, batch = StateArrays(*state_fields), FlatArrays(*arrays)
    update_state(step, order, state)
    fill_flat(step, settings, state.block_ids, phases, order, batch)
    return count_real(settings, batch)
