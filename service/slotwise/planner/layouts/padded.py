"""The padded layout: a rectangle for each group of prefills, then one for all decodes."""

from typing import NoReturn

import numpy as np

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.batch import AttentionBytes, Batch, PaddedBatch
from slotwise.planner.buckets.coverage import bucket_warnings
from slotwise.planner.buckets.settings import Bucket
from slotwise.planner.config import Config
from slotwise.planner.counts import PaddedCounts
from slotwise.planner.delta import Delta, columns_of
from slotwise.planner.kernel import Fields, entry_point
from slotwise.planner.layouts.admitted import Admitted
from slotwise.planner.outline import Outline, PaddedPass
from slotwise.planner.padded_settings import CutScratch, PaddedSettings, Pass, cut_scratch_for, padded_settings_of
from slotwise.planner.settings import Scratch
from slotwise.planner.stages.bypass import why_bypass, why_missed
from slotwise.planner.stages.count import ByPhase, count_passes, count_tokens
from slotwise.planner.stages.cut.costs import attention_bytes
from slotwise.planner.stages.cut.passes import cut_passes
from slotwise.planner.stages.faults import SOUND, Finding, step_error
from slotwise.planner.stages.graph import no_data_parallel
from slotwise.planner.stages.padded import PaddedArrays, allocate_padded, fill_padded
from slotwise.planner.state import RequestState, StateArrays, update_state

_MOST_BYTES = np.iinfo(np.int64).max


class PaddedLayout:
    def __init__(self, config: Config, scratch_fields: Fields) -> None:
        self._config = config
        self._settings, self._cut = padded_settings_of(config), cut_scratch_for(config)
        self._setting_fields, self._cut_fields = tuple(self._settings), tuple(self._cut)
        self._scratch_fields = scratch_fields
        self._largest_prompt, self._largest_decode = (
            [max(axis) for axis in zip(*buckets, strict=True)]
            for buckets in (config.prompt_buckets, config.decode_buckets)
        )
        self.warnings = bucket_warnings(config)

    def propose(self, delta: Delta, admitted: Admitted) -> NoReturn:
        raise no_data_parallel("step")

    def commit(self, delta: Delta, admitted: Admitted, state: RequestState) -> tuple[list[Batch], PaddedCounts]:
        sized, passes, counts = self._cut_step(delta, admitted, state)
        return [self._batch(delta, admitted, state, *each) for each in zip(sized, passes, strict=True)], counts

    def outline(self, delta: Delta, admitted: Admitted, state: RequestState) -> Outline:
        sized, passes, counts = self._cut_step(delta, admitted, state)
        return admitted.outline(
            delta, counts, passes, [self._cut.members[each.start : each.end].copy() for each in sized]
        )

    def _cut_step(
        self, delta: Delta, admitted: Admitted, state: RequestState
    ) -> tuple[list[Pass], list[PaddedPass], PaddedCounts]:
        if delta.agreed:
            raise no_data_parallel("agreed")
        finding, num_passes, tokens = _cut_and_commit(
            delta.packed,
            self._setting_fields,
            state.fields,
            self._scratch_fields,
            admitted.phases,
            admitted.order,
            self._cut_fields,
        )
        if finding[0] != SOUND:
            raise step_error(delta, *finding)
        state.finish_step(delta)
        sized = list(map(Pass._make, self._cut.passes[:num_passes].tolist()))
        passes = list(map(self._pass, sized))
        return sized, passes, count_passes(tokens, passes)

    def _pass(self, sized: Pass) -> PaddedPass:
        shape, is_decode = (sized.rows, sized.query, sized.blocks), bool(sized.is_decode)
        reason, budget = why_bypass(self._config, shape, is_decode), self._settings.memory_budget
        return PaddedPass(
            "NONE" if reason else "FULL",
            reason,
            sized.end - sized.start,
            sized.num_tokens,
            "decode" if is_decode else "prefill",
            (sized.needed_rows, sized.needed_query, sized.needed_blocks),
            shape,
            sized.num_blocks,
            not sized.is_warmed,
            budget > 0 and not is_decode and budget < sum(self._memory(shape)),
        )

    def _memory(self, shape: Bucket) -> AttentionBytes:
        return AttentionBytes(*(min(part, _MOST_BYTES) for part in attention_bytes(self._settings, *shape)))

    def _batch(
        self, delta: Delta, admitted: Admitted, state: RequestState, sized: Pass, outlined: PaddedPass
    ) -> PaddedBatch:
        arrays = allocate_padded(sized, self._cut.members)
        _fill(delta.packed, self._setting_fields, state.arrays.block_ids, admitted.phases, tuple(sized), arrays)
        largest = self._largest_decode if sized.is_decode else self._largest_prompt
        return PaddedBatch(
            delta.req_ids,
            outlined.graph_mode,
            outlined.reason,
            sized.num_tokens,
            *arrays,
            phase=outlined.phase,
            need=outlined.need,
            shape=outlined.shape,
            contiguous=bool(sized.contiguous),
            bucket_miss=why_missed(largest, outlined.need) if outlined.is_miss else None,
            attention_bytes=self._memory(outlined.shape) if self._config.num_kv_heads and not sized.is_decode else None,
            over_budget=outlined.over_budget,
            _block_size=self._settings.block_size,
        )


@entry_point
def _cut_and_commit(
    step_fields: Fields,
    setting_fields: Fields,
    state_fields: Fields,
    scratch_fields: Fields,
    phases: UInt8s,
    order: Int32s,
    cut_fields: Fields,
) -> tuple[Finding, int, ByPhase]:
    """Cutting is the last stage that can refuse."""
    step, settings, state = columns_of(*step_fields), PaddedSettings(*setting_fields), StateArrays(*state_fields)
    finding, num_passes = cut_passes(step, settings, state, Scratch(*scratch_fields), order, CutScratch(*cut_fields))
    if finding[0] == SOUND:
        update_state(step, order, state)
    return finding, num_passes, count_tokens(step.num_scheduled_tokens, phases)


@entry_point
def _fill(
    step_fields: Fields, setting_fields: Fields, block_ids: Int32s, phases: UInt8s, sized: Fields, arrays: Fields
) -> None:
    step, settings = columns_of(*step_fields), PaddedSettings(*setting_fields)
    fill_padded(step, settings, block_ids[0], phases, Pass(*sized), PaddedArrays(*arrays))
