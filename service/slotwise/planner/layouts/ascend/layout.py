"""The Ascend layout, and its compiled entry point."""

from typing import Any, NamedTuple

from slotwise.planner import limits
from slotwise.planner.arrays import Int32s, Int64s
from slotwise.planner.counts import PADDING_TOKENS, Counts
from slotwise.planner.errors import ConfigError
from slotwise.planner.format import kernel_view
from slotwise.planner.kernel import kernel, view
from slotwise.planner.layouts.ascend.attention_state import AttentionRule, attention_states
from slotwise.planner.layouts.ascend.batch import SLOT_LAYOUTS, AscendBatch
from slotwise.planner.layouts.ascend.pcp import Split, fill_split, measure_split
from slotwise.planner.layouts.flat.config import check_sharding, complete_capture_sizes
from slotwise.planner.layouts.flat.fill import count_blocks, fill_rows
from slotwise.planner.layouts.flat.graph import Graphs, choose_for_step
from slotwise.planner.layouts.flat.layout import FlatLayout
from slotwise.planner.plan import Batch
from slotwise.planner.requests.delta import Delta
from slotwise.planner.settings.fields import Settings
from slotwise.planner.shape import FULL, Shape
from slotwise.planner.stages.faults import SOUND, Finding
from slotwise.planner.stages.pipeline import add_batch, plan_step
from slotwise.planner.stages.workspace import Workspace

_MAX_MLA_DECODE_THRESHOLD = 16
_View = kernel_view(AscendBatch)
_Header: Any = kernel_view(AscendBatch, with_arrays=False)


class _Rules(NamedTuple):
    graphs: Graphs
    attention: AttentionRule
    split: Split
    slot_layout: int


def plan_ascend(workspace: int, rules: int, step: int, length: int, mode: int) -> int:
    return plan_step(view(Workspace, workspace), step, length, mode, view(_Rules, rules), _cut, _fill, _View)


@kernel
def _cut(step: Delta, work: Workspace, rules: _Rules, order: Int32s, uniform_decode: bool, counts: Int64s) -> Finding:
    ranks = rules.split.pcp_size
    finding, num_decodes, num_decode_tokens, num_rows = measure_split(step, work.settings, ranks, order)
    if finding[0] != SOUND:
        return finding
    state, backend_state, allows_graph = attention_states(step, rules.attention)
    # A decode graph has only the decode path, and on a sharded cache a prompt's tail takes the other.
    uniform_decode &= work.settings.cp_size == 1 or num_decodes == len(order)
    finding, choice = choose_for_step(step, rules.graphs, num_rows, uniform_decode, allows_graph, counts)
    if finding[0] != SOUND or not (num_rows or step.agreed_tokens):
        return finding

    count_blocks(step, work.settings, work.scratch.phases, counts)
    padding, duplication = counts[PADDING_TOKENS:], (ranks - 1) * num_decode_tokens
    padding[0], padding[1] = ranks * padding[0], ranks * padding[1]
    padding[2], padding[3] = ranks * num_rows - step.num_scheduled_tokens.sum() - duplication, duplication

    mode, reason, size, decode_graph_reqs = choice
    has_pad_request = mode == FULL and (size > num_rows or rules.attention.is_310p)
    header = _Header(
        graph_mode=mode,
        reason=reason,
        num_reqs=len(order),
        num_reqs_after_padding=decode_graph_reqs or len(order) + has_pad_request,
        num_tokens=num_rows,
        num_tokens_after_padding=size,
        num_drafts=step.num_draft_tokens.sum(),
        uniform_decode=uniform_decode,
        attention_state=state,
        backend_attention_state=backend_state,
        slot_layout=rules.slot_layout,
        num_decodes=num_decodes,
        num_decode_tokens=num_decode_tokens,
        num_kv_lens=size if decode_graph_reqs else num_decode_tokens + len(order) - num_decodes,
        num_head_rows=(num_rows - num_decode_tokens) // 2 if ranks > 1 else 0,
    )
    return add_batch(work.out, header, order)


@kernel
def _fill(step: Delta, work: Workspace, rules: _Rules, out: AscendBatch) -> None:
    in_decode_graph = out.graph_mode == FULL and rules.graphs.has_decode_graphs  # type: ignore[comparison-overlap]
    fill_rows(step, work.settings, out)
    fill_split(step, work.settings, rules.split, in_decode_graph, work.state.block_ids, out)
    # In a full graph the running sum must end at the padded count, so the padding requests share the padding tokens.
    tokens_per_pad = (out.num_tokens_after_padding - out.num_tokens) // max(len(out.seq_lens) - out.num_reqs, 1)
    for row in range(out.num_reqs, len(out.seq_lens)):
        out.query_start_loc[row + 1] = out.query_start_loc[row] + tokens_per_pad


class AscendLayout(FlatLayout):
    fixed_causes = "prefill_alignment", "decode_duplication"
    causes = *FlatLayout.causes, *fixed_causes
    entry = plan_ascend

    @classmethod
    def takes(cls, config: Settings) -> bool:
        return super().takes(config) and config.uses_acl

    def complete_config(self) -> None:
        config = self.config
        check_sharding(config)
        if config.pcp_size > 1 and config.order == "sorted":
            raise ConfigError("sorted does not put decodes first, which the PCP split needs", "order")
        if config.mla and config.graph_rule == "acl_310p":
            raise ConfigError("the 310P has no MLA kernel", "mla")
        if config.slot_dtype != "int32" and config.graph_rule == "acl_310p":
            raise ConfigError("the 310P takes only int32 slots", "slot_dtype")
        if config.mla and config.decode_threshold > _MAX_MLA_DECODE_THRESHOLD:
            problem = (
                f"{config.decode_threshold} is above {_MAX_MLA_DECODE_THRESHOLD}, the most that MLA's decode takes"
            )
            raise ConfigError(problem, "decode_threshold")
        if (config.max_batch_len + config.max_num_seqs) * config.cp_size > limits.MAX_LOCAL_KV_LENS:
            problem = f"times {config.cp_size} ranks is above the limit of {limits.MAX_LOCAL_KV_LENS}"
            raise ConfigError(problem, "max_num_batched_tokens")
        complete_capture_sizes(config, default_cap=config.max_num_seqs * config.decode_query_len)

    @property
    def batch_type(self) -> type[Batch]:
        return AscendBatch

    @property
    def largest_batch(self) -> dict[str, int]:
        tokens, padded_reqs = self.config.max_batch_len, self.config.max_num_seqs + 1  # A full batch may be padded too.
        own = {"num_reqs_after_padding": padded_reqs, "num_kv_lens": tokens, "num_head_rows": tokens // 2}
        return super().largest_batch | own

    def rules(self) -> Any:
        config = self.config
        is_mtp, is_310p = config.num_spec_tokens > 0 and config.spec_method == "mtp", config.graph_rule == "acl_310p"
        slot_layout = "tokens" if config.pcp_size == 1 else "compacted" if config.mla else "padded"
        return _Rules(
            super().rules(),
            AttentionRule(config.decode_query_len, is_mtp, is_310p, config.chunked_prefill),
            Split(config.pcp_size, config.pcp_rank, config.dcp_size, slot_layout == "compacted"),
            SLOT_LAYOUTS.index(slot_layout),
        )

    def proposal(self, rules: Any) -> Shape:
        return super().proposal(rules.graphs)

    def wastes(self, counts: Counts, decode_batch_tokens: int) -> dict[str, float]:
        padding = dict(zip(counts.causes, counts.padding_tokens, strict=True))
        total = max(sum(counts.tokens) + sum(counts.padding_tokens), 1)
        shares = {cause: padding[cause] / total for cause in ("prefill_alignment", "decode_duplication", "graph")}
        return super().wastes(counts, decode_batch_tokens) | shares
