"""One step, from a delta to a plan.

`_admit` runs the stages that are the same for every layout, and changes nothing. They share one compiled call,
because each call from Python costs as much as a stage. The layout does the rest.
"""

import numpy as np

from slotwise.planner.arrays import INT32, Int32s, UInt8s
from slotwise.planner.config import Config
from slotwise.planner.delta import Columns, Delta, Snapshot, columns_of
from slotwise.planner.kernel import Fields, entry_point, kernel
from slotwise.planner.layouts.admitted import Admitted
from slotwise.planner.layouts.ascend import AscendLayout
from slotwise.planner.layouts.flat import FlatLayout
from slotwise.planner.layouts.padded import PaddedLayout
from slotwise.planner.outline import Outline
from slotwise.planner.plan import Plan
from slotwise.planner.settings import Scratch, Settings, scratch_for, settings_of
from slotwise.planner.stages.check import check
from slotwise.planner.stages.classify import classify
from slotwise.planner.stages.faults import SOUND, Finding, step_error
from slotwise.planner.stages.graph import Shape
from slotwise.planner.stages.order import order_rows
from slotwise.planner.state import RequestState, StateArrays


class Pipeline:
    """Plans one worker's steps in turn. Not thread-safe."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.state = RequestState(config)
        self._settings = settings_of(config)
        self.setting_fields, self.scratch_fields = tuple(self._settings), tuple(scratch_for(config))
        self._layout: PaddedLayout | AscendLayout | FlatLayout
        if config.layout == "padded":
            self._layout = PaddedLayout(config, self.scratch_fields)
        else:
            self._layout = (AscendLayout if config.uses_acl else FlatLayout)(config, self.setting_fields)
        self.warnings = self._layout.warnings
        # What `_admit` finds out about the current step.
        self._phases = np.empty(config.max_num_seqs, np.uint8)
        self._swaps = np.empty((config.max_num_seqs, 2), np.int32)
        self._region_sizes = np.empty(self._settings.num_regions, np.int32)

    def plan(self, delta: Delta) -> Plan:
        admitted = self._review(delta)
        batches, counts = self._layout.commit(delta, admitted, self.state)
        if self.config.slot_dtype == "int32":
            for batch in batches:
                batch.slot_mapping = batch.slot_mapping.astype(INT32)
        swaps = self._swaps[: admitted.num_swaps].copy()
        return Plan(admitted.order, swaps, self._region_sizes.copy(), batches, counts, delta.req_ids)

    def outline(self, delta: Delta) -> Outline:
        """Take the step in as `plan` does, and count its shapes, but fill no arrays."""
        return self._layout.outline(delta, self._review(delta), self.state)

    def propose(self, delta: Delta) -> Shape:
        """How the step would run without other ranks. Changes nothing."""
        return self._layout.propose(delta, self._review(delta))

    def restore(self, snapshot: Snapshot) -> None:
        self.state = RequestState.from_snapshot(self.config, snapshot)

    def _review(self, delta: Delta) -> Admitted:
        step, order = delta.packed, np.empty(len(delta.req_ids), INT32)
        finding, num_swaps, num_tokens, num_drafts, uniform = _admit(
            step,
            self.setting_fields,
            self.state.fields,
            self.scratch_fields,
            self._phases,
            order,
            self._region_sizes,
            self._swaps,
        )
        if finding[0] != SOUND:
            raise step_error(delta, *finding)
        return Admitted(self._phases, order, num_swaps, num_tokens, num_drafts, uniform)


@entry_point
def _admit(
    step_fields: Fields,
    setting_fields: Fields,
    state_fields: Fields,
    scratch_fields: Fields,
    phases: UInt8s,
    order: Int32s,
    region_sizes: Int32s,
    swaps: Int32s,
) -> tuple[Finding, int, int, int, bool]:
    step, settings = columns_of(*step_fields), Settings(*setting_fields)
    state, scratch = StateArrays(*state_fields), Scratch(*scratch_fields)
    return admit(step, settings, state, scratch, phases, order, region_sizes, swaps)


@kernel
def admit(
    step: Columns,
    settings: Settings,
    state: StateArrays,
    scratch: Scratch,
    phases: UInt8s,
    order: Int32s,
    region_sizes: Int32s,
    swaps: Int32s,
) -> tuple[Finding, int, int, int, bool]:
    """Returns what is wrong, or the numbers of swaps, tokens and drafts, and whether the step is a uniform decode."""
    finding = check(step, settings, state, scratch)
    if finding[0] != SOUND:
        return finding, 0, 0, 0, False
    num_tokens, num_drafts, uniform = classify(step, settings, phases)
    num_swaps = order_rows(step, settings, state.row_order[: state.num_rows[0]], scratch, order, region_sizes, swaps)
    return finding, num_swaps, num_tokens, num_drafts, uniform
