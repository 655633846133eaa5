"""The flat layout as Ascend runs it: split over PCP ranks, with an attention state, and padded for ACL graphs."""

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.batch import Batch
from slotwise.planner.block_table import BlockTables
from slotwise.planner.config import Config
from slotwise.planner.counts import FlatCounts
from slotwise.planner.delta import Delta, columns_of
from slotwise.planner.kernel import Fields, entry_point
from slotwise.planner.layouts.admitted import Admitted
from slotwise.planner.layouts.flat import flat_outline
from slotwise.planner.outline import Outline
from slotwise.planner.settings import Settings
from slotwise.planner.sharded_batch import AscendBatch, AttentionState, SlotLayout
from slotwise.planner.stages.attention_state import Likeness, attention_states, likeness, state_allows_graph
from slotwise.planner.stages.count import ByPhase, count_blocks, count_padding, count_tokens
from slotwise.planner.stages.faults import SOUND, Finding, step_error
from slotwise.planner.stages.flat import FlatArrays, allocate_flat, fill_logits, fill_rows
from slotwise.planner.stages.graph import Dispatcher, Shape
from slotwise.planner.stages.pcp import Split, SplitArrays, allocate_split, fill_split, measure_split
from slotwise.planner.state import RequestState, StateArrays, update_state

_NOTHING = FlatCounts((0, 0, 0), (0, 0, 0), (0, 0, 0, 0))


class AscendLayout:
    def __init__(self, config: Config, setting_fields: Fields) -> None:
        self._config = config
        self._setting_fields = setting_fields
        self._dispatcher = Dispatcher(config)
        self._slot_layout: SlotLayout = "tokens" if config.pcp_size == 1 else "compacted" if config.mla else "padded"
        self.warnings = self._dispatcher.warnings()

    def propose(self, delta: Delta, admitted: Admitted) -> Shape:
        return self._survey(delta, admitted)[-1]

    def commit(self, delta: Delta, admitted: Admitted, state: RequestState) -> tuple[list[Batch], FlatCounts]:
        config, order = self._config, admitted.order
        if not admitted.num_tokens and not delta.agreed:
            state.update(delta, order)
            return [], _NOTHING
        split, (attention_state, backend_state), own = self._survey(delta, admitted)
        shape = self._dispatcher.follow(delta.agreed, own, split.num_rows) if delta.agreed else own

        size, num_reqs, ranks = shape.num_tokens_after_padding, len(order), config.pcp_size
        if shape.num_reqs_after_padding:  # A decode graph.
            split = split._replace(in_decode_graph=True)
            padded_reqs, tokens_per_pad, num_lens = shape.num_reqs_after_padding, config.decode_query_len, size
        else:
            tokens_per_pad, num_lens = size - split.num_rows, split.num_decode_tokens + num_reqs - split.num_decodes
            has_pad_request = shape.graph_mode == "FULL" and (tokens_per_pad > 0 or config.graph_rule == "acl_310p")
            padded_reqs = num_reqs + has_pad_request
        flat = allocate_flat(num_reqs, admitted.num_drafts, padded_reqs, size, (len(config.kv_groups), ranks * size))
        extra = allocate_split(config, split, num_reqs, padded_reqs, size, num_lens)
        inputs = delta.packed, self._setting_fields, state.fields, admitted.phases, order
        tokens, kv_blocks = _commit(*inputs, tuple(split), tokens_per_pad, flat, extra)
        state.finish_step(delta)

        batch = AscendBatch(
            delta.req_ids,
            shape.graph_mode,
            shape.reason,
            split.num_rows,
            order,
            *flat,
            *extra,
            _tables=BlockTables(state, state.num_steps),
            num_decodes=split.num_decodes,
            num_decode_tokens=split.num_decode_tokens,
            attention_state=attention_state,
            backend_attention_state=backend_state,
            slot_layout=self._slot_layout,
        )
        return [batch], FlatCounts(tokens, kv_blocks, self._padding(admitted, split, shape, own))

    def outline(self, delta: Delta, admitted: Admitted, state: RequestState) -> Outline:
        split, _, own = self._survey(delta, admitted)
        shape = self._dispatcher.follow(delta.agreed, own, split.num_rows) if delta.agreed else own
        padding = self._padding(admitted, split, shape, own)
        return flat_outline(delta, admitted, state, self._setting_fields, shape, split.num_rows, padding)

    def _padding(self, admitted: Admitted, split: Split, shape: Shape, own: Shape) -> tuple[int, ...]:
        ranks = self._config.pcp_size
        graph, data_parallel = count_padding(split.num_rows, shape, own)
        duplication = (ranks - 1) * split.num_decode_tokens
        alignment = ranks * split.num_rows - admitted.num_tokens - duplication
        return ranks * graph, ranks * data_parallel, alignment, duplication

    def _survey(self, delta: Delta, admitted: Admitted) -> tuple[Split, tuple[AttentionState, AttentionState], Shape]:
        config = self._config
        (finding, decodes, decode_tokens, rows), alike = _measure(
            delta.packed, self._setting_fields, config.pcp_size, admitted.order
        )
        if finding[0] != SOUND:
            raise step_error(delta, *finding)
        split = Split(
            config.pcp_size,
            config.pcp_rank,
            config.dcp_size,
            self._slot_layout == "compacted",
            decodes,
            decode_tokens,
            rows,
        )
        every = Likeness(*alike)
        states = attention_states(config, every)
        # A decode graph has only the decode path, and on a sharded cache a prompt's tail takes the other.
        uniform = admitted.uniform_decode and (config.cp_size == 1 or split.num_decodes == len(admitted.order))
        return (
            split,
            states,
            self._dispatcher.dispatch(split.num_rows, uniform, state_allows_graph(config, every, states[1])),
        )


@entry_point
def _measure(
    step_fields: Fields, setting_fields: Fields, pcp_size: int, order: Int32s
) -> tuple[tuple[Finding, int, int, int], tuple[bool, bool, bool, bool]]:
    step, settings = columns_of(*step_fields), Settings(*setting_fields)
    return measure_split(step, settings, pcp_size, order), likeness(step, 1 + settings.num_spec_tokens)


@entry_point
def _commit(
    step_fields: Fields,
    setting_fields: Fields,
    state_fields: Fields,
    phases: UInt8s,
    order: Int32s,
    split_fields: Fields,
    tokens_per_pad: int,
    flat_fields: Fields,
    extra_fields: Fields,
) -> tuple[ByPhase, ByPhase]:
    step, settings = columns_of(*step_fields), Settings(*setting_fields)
    state, flat = StateArrays(*state_fields), FlatArrays(*flat_fields)
    update_state(step, order, state)
    fill_rows(step, phases, order, flat)
    fill_logits(step.num_draft_tokens, order, flat)
    fill_split(step, settings, Split(*split_fields), state.block_ids, order, flat, SplitArrays(*extra_fields))
    # In a full graph the running sum must end at the padded count, so padding requests have tokens.
    for row in range(len(order), len(flat.seq_lens)):
        flat.query_start_loc[row + 1] = flat.query_start_loc[row] + tokens_per_pad
    return count_tokens(step.num_scheduled_tokens, phases), count_blocks(step, settings, phases)
