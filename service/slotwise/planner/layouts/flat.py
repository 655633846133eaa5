"""The flat layout: one batch, with its tokens end to end."""

from slotwise.planner.arrays import INT32, Int32s, UInt8s
from slotwise.planner.batch import Batch, FlatBatch
from slotwise.planner.block_table import BlockTables
from slotwise.planner.config import Config
from slotwise.planner.counts import FlatCounts
from slotwise.planner.delta import Columns, Delta
from slotwise.planner.kernel import Fields, entry_point
from slotwise.planner.layouts.admitted import Admitted
from slotwise.planner.settings import Settings
from slotwise.planner.stages.count import ByPhase, count_padding, count_real
from slotwise.planner.stages.flat import FlatArrays, allocate_flat, fill_flat
from slotwise.planner.stages.graph import Dispatcher, Shape
from slotwise.planner.state import RequestState, StateArrays, update_state

_NOTHING = FlatCounts((0, 0, 0), (0, 0, 0), (0, 0))


class FlatLayout:
    def __init__(self, config: Config, setting_fields: Fields) -> None:
        self._config = config
        self._setting_fields = setting_fields
        self._dispatcher = Dispatcher(config)
        self.warnings = self._dispatcher.warnings()

    def propose(self, admitted: Admitted) -> Shape:
        return self._dispatcher.dispatch(admitted.num_tokens, admitted.uniform_decode)

    def commit(self, delta: Delta, admitted: Admitted, state: RequestState) -> tuple[list[Batch], FlatCounts]:
        """Picking the shape is the last stage that can refuse."""
        order, num_tokens = admitted.order, admitted.num_tokens
        if not num_tokens and not delta.agreed:
            state.update(delta, order)
            return [], _NOTHING
        own = self.propose(admitted)
        shape = self._dispatcher.follow(delta.agreed, own, num_tokens) if delta.agreed else own

        padded_reqs, num_groups = shape.num_reqs_after_padding or len(order), len(self._config.kv_groups)
        arrays = allocate_flat(len(order), admitted.num_drafts, padded_reqs, shape.num_tokens_after_padding, num_groups)
        tokens, kv_blocks = _commit(admitted.step, self._setting_fields, state.fields, admitted.phases, order, arrays)
        state.finish_step(delta)

        tables = BlockTables(state, state.num_steps)
        batch = FlatBatch(delta.req_ids, shape.graph_mode, shape.reason, num_tokens, order, *arrays, _tables=tables)
        if self._config.slot_dtype == "int32":
            batch.slot_mapping = batch.slot_mapping.astype(INT32)
        return [batch], FlatCounts(tokens, kv_blocks, count_padding(num_tokens, shape, own))


@entry_point
def _commit(
    step_fields: Fields, setting_fields: Fields, state_fields: Fields, phases: UInt8s, order: Int32s, arrays: Fields
) -> tuple[ByPhase, ByPhase]:
    step, settings = Columns(*step_fields), Settings(*setting_fields)
    state, batch = StateArrays(*state_fields), FlatArrays(*arrays)
    update_state(step, order, state)
    fill_flat(step, settings, state.block_ids, phases, order, batch)
    return count_real(settings, batch)
