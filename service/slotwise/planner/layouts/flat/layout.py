"""The flat layout, and its compiled entry point."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field, TypeAdapter

from slotwise.planner.arrays import Int32s, Int64s
from slotwise.planner.counts import Dimensions, Listing, PassStats, StepStats
from slotwise.planner.errors import ConfigError
from slotwise.planner.format import kernel_view
from slotwise.planner.kernel import kernel, view
from slotwise.planner.layouts.flat.batch import FlatBatch, ShardedBatch
from slotwise.planner.layouts.flat.config import check_sharding, complete_capture_sizes
from slotwise.planner.layouts.flat.dispatcher import Dispatcher, shape_of
from slotwise.planner.layouts.flat.executed import ExecutedPass, as_executed
from slotwise.planner.layouts.flat.fill import count_blocks, fill_flat
from slotwise.planner.layouts.flat.graph import Graphs, choose_for_step
from slotwise.planner.layouts.flat.graph_lists import graph_lists, listing_of
from slotwise.planner.layouts.interface import Layout
from slotwise.planner.plan import Batch
from slotwise.planner.requests.delta import Delta
from slotwise.planner.settings.bucketing import Bucket
from slotwise.planner.settings.profiles import TWO_LIST_SETTINGS
from slotwise.planner.shape import Shape
from slotwise.planner.stages.faults import SOUND, Finding
from slotwise.planner.stages.pipeline import add_batch, plan_step
from slotwise.planner.stages.workspace import Workspace

_View = kernel_view(ShardedBatch)
_Header: Any = kernel_view(FlatBatch, with_arrays=False)


def plan_flat(workspace: int, rules: int, step: int, length: int, mode: int) -> int:
    return plan_step(view(Workspace, workspace), step, length, mode, view(Graphs, rules), _cut, fill_flat, _View)


@kernel
def _cut(step: Delta, work: Workspace, graphs: Graphs, order: Int32s, uniform_decode: bool, counts: Int64s) -> Finding:
    num_tokens, num_drafts = step.num_scheduled_tokens.sum(), step.num_draft_tokens.sum()
    finding, (mode, reason, size, num_reqs) = choose_for_step(step, graphs, num_tokens, uniform_decode, True, counts)
    if finding[0] != SOUND or not (num_tokens or step.agreed_tokens):
        return finding
    count_blocks(step, work.settings, work.scratch.phases, counts)
    header = _Header(
        graph_mode=mode,
        reason=reason,
        num_reqs=len(order),
        num_reqs_after_padding=num_reqs or len(order),
        num_tokens=num_tokens,
        num_tokens_after_padding=size,
        num_drafts=num_drafts,
        uniform_decode=uniform_decode,
    )
    return add_batch(work.out, header, order)


class FlatLayout(Layout):
    name = "flat"
    settings = (
        *("graph_rule", "performance_mode", "capture_sizes", *TWO_LIST_SETTINGS),
        *("pcp_size", "pcp_rank", "pcp_split", "dcp_size", "dcp_rank", "cp_interleave"),
        *("mla", "spec_method", "chunked_prefill", "sequence_parallel_size", "capture_size_multiple"),
    )
    causes: ClassVar[tuple[str, ...]] = "graph", "data_parallel"
    pass_kinds = "uniform", "general", "graphless"  # No size would give a graphless pass a graph.
    entry = plan_flat
    executed_passes = TypeAdapter(Annotated[list[ExecutedPass], Field(max_length=1, fail_fast=True)])

    def complete_config(self) -> None:
        check_sharding(self.config)
        if self.config.pcp_size > 1:
            problem = (
                "vLLM's own PCP split is not supported; head_tail, the one of the ascend profiles, gives other arrays"
            )
            raise ConfigError(problem, "pcp_size")
        for name in ("sequence_parallel_size", "capture_size_multiple"):
            if getattr(self.config, name) > 1:
                raise ConfigError("is supported only under the ascend profiles", name)
        complete_capture_sizes(self.config)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self.config)

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        return self.dispatcher.warnings()

    @property
    def batch_type(self) -> type[Batch]:
        return ShardedBatch if self.config.dcp_size > 1 else FlatBatch

    @property
    def largest_batch(self) -> dict[str, int]:
        seqs, tokens = self.config.max_num_seqs, self.config.max_batch_len
        requests = {"num_reqs": seqs, "num_reqs_after_padding": seqs, "num_drafts": seqs * self.config.num_spec_tokens}
        return requests | {"num_tokens": tokens, "num_tokens_after_padding": tokens}

    def rules(self) -> Any:
        return self.dispatcher.for_kernels()

    def proposal(self, rules: Any) -> Shape:
        mode, reason, size, num_reqs, num_tokens, uniform_decode = rules.proposal.tolist()
        return shape_of((mode, reason, size, num_reqs), num_tokens, bool(uniform_decode))

    def as_executed(self, expected: StepStats, passes: list[Any]) -> tuple[StepStats, bool]:
        return as_executed(expected, passes[0]) if passes and expected.passes else (expected, True)

    @cached_property
    def warmed_shapes(self) -> dict[str, Sequence[Dimensions]]:
        return graph_lists(self.config, self.dispatcher)

    def listing_of(self, each: PassStats) -> Listing | None:
        return listing_of(self.config, self.warmed_shapes, each)

    def need_of(self, each: PassStats) -> tuple[str, Bucket] | None:
        if not each.num_tokens:  # An idle rank's dummy batch.
            return None
        if each.reason in ("attention_state", "engine_choice"):
            return "graphless", each.need
        return "uniform" if each.uniform_decode else "general", each.need
