"""The flat layout: one batch, with its tokens end to end."""

import numpy as np

from slotwise.planner.arrays import INT32, Int32s, UInt8s
from slotwise.planner.batch import Batch, FlatBatch
from slotwise.planner.block_table import BlockTables
from slotwise.planner.config import Config
from slotwise.planner.counts import FlatCounts
from slotwise.planner.delta import Delta, columns_of
from slotwise.planner.kernel import Fields, entry_point
from slotwise.planner.layouts.admitted import Admitted
from slotwise.planner.outline import FlatPass, Outline
from slotwise.planner.settings import Settings
from slotwise.planner.sharded_batch import ShardedBatch
from slotwise.planner.stages.count import ByPhase, count_blocks, count_padding, count_tokens
from slotwise.planner.stages.flat import FlatArrays, allocate_flat, fill_flat
from slotwise.planner.stages.graph import Dispatcher, Shape
from slotwise.planner.stages.slots import local_len
from slotwise.planner.state import RequestState, StateArrays, update_state

_NOTHING = FlatCounts((0, 0, 0), (0, 0, 0), (0, 0))


class FlatLayout:
    def __init__(self, config: Config, setting_fields: Fields) -> None:
        self._config = config
        self._setting_fields = setting_fields
        self._dispatcher = Dispatcher(config)
        self.warnings = self._dispatcher.warnings()

    def propose(self, delta: Delta, admitted: Admitted) -> Shape:
        return self._dispatcher.dispatch(admitted.num_tokens, admitted.uniform_decode)

    def commit(self, delta: Delta, admitted: Admitted, state: RequestState) -> tuple[list[Batch], FlatCounts]:
        """Picking the shape is the last stage that can refuse."""
        order, num_tokens = admitted.order, admitted.num_tokens
        if not num_tokens and not delta.agreed:
            state.update(delta, order)
            return [], _NOTHING
        shape, padding = self._shape(delta, admitted)

        config, size = self._config, shape.num_tokens_after_padding
        padded_reqs = shape.num_reqs_after_padding or len(order)
        arrays = allocate_flat(len(order), admitted.num_drafts, padded_reqs, size, (len(config.kv_groups), size))
        tokens, kv_blocks = _commit(delta.packed, self._setting_fields, state.fields, admitted.phases, order, arrays)
        state.finish_step(delta)

        tables = BlockTables(state, state.num_steps)
        if config.dcp_size > 1:
            local_seq_lens = np.empty(padded_reqs, INT32)
            _local_seq_lens(
                FlatArrays(*arrays).seq_lens, config.cp_rank, config.cp_size, config.cp_interleave, local_seq_lens
            )
            arrays += (local_seq_lens,)
        kind = ShardedBatch if config.dcp_size > 1 else FlatBatch
        batch = kind(delta.req_ids, shape.graph_mode, shape.reason, num_tokens, order, *arrays, _tables=tables)
        return [batch], FlatCounts(tokens, kv_blocks, padding)

    def outline(self, delta: Delta, admitted: Admitted, state: RequestState) -> Outline:
        shape, padding = self._shape(delta, admitted)
        return flat_outline(delta, admitted, state, self._setting_fields, shape, admitted.num_tokens, padding)

    def _shape(self, delta: Delta, admitted: Admitted) -> tuple[Shape, tuple[int, int]]:
        """With its padding by cause."""
        own = self.propose(delta, admitted)
        shape = self._dispatcher.follow(delta.agreed, own, admitted.num_tokens) if delta.agreed else own
        return shape, count_padding(admitted.num_tokens, shape, own)


def flat_outline(
    delta: Delta,
    admitted: Admitted,
    state: RequestState,
    setting_fields: Fields,
    shape: Shape,
    num_tokens: int,
    padding: tuple[int, ...],
) -> Outline:
    """Takes the step in, as `commit` does, but fills no arrays."""
    order = admitted.order
    state.update(delta, order)
    if not num_tokens and not delta.agreed:
        return admitted.outline(delta, _NOTHING._replace(padding_tokens=(0,) * len(padding)), [], [])
    counts = FlatCounts(*_count(delta.packed, setting_fields, admitted.phases), padding)
    only = FlatPass(
        shape.graph_mode, shape.reason, len(order), num_tokens, shape.num_tokens_after_padding, shape.uniform_decode
    )
    return admitted.outline(delta, counts, [only], [order])


@entry_point
def _count(step_fields: Fields, setting_fields: Fields, phases: UInt8s) -> tuple[ByPhase, ByPhase]:
    step = columns_of(*step_fields)
    return count_tokens(step.num_scheduled_tokens, phases), count_blocks(step, Settings(*setting_fields), phases)


@entry_point
def _commit(
    step_fields: Fields, setting_fields: Fields, state_fields: Fields, phases: UInt8s, order: Int32s, arrays: Fields
) -> tuple[ByPhase, ByPhase]:
    step, settings = columns_of(*step_fields), Settings(*setting_fields)
    state, batch = StateArrays(*state_fields), FlatArrays(*arrays)
    update_state(step, order, state)
    fill_flat(step, settings, state.block_ids, phases, order, batch)
    return count_tokens(step.num_scheduled_tokens, phases), count_blocks(step, settings, phases)


@entry_point
def _local_seq_lens(seq_lens: Int32s, rank: int, shards: int, interleave: int, out: Int32s) -> None:
    for row, length in enumerate(seq_lens):
        out[row] = local_len(length, rank, shards, interleave)
