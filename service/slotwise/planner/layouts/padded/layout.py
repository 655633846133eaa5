"""The padded layout, and its compiled entry point."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from slotwise.planner import limits
from slotwise.planner.counts import DECODE, EXTEND, PREFILL, Counts, Dimensions, Listing, PassStats, StepStats, waste
from slotwise.planner.errors import ConfigError, StepError
from slotwise.planner.format import kernel_view
from slotwise.planner.kernel import view
from slotwise.planner.layouts.interface import Follower, Layout
from slotwise.planner.layouts.padded.batch import PaddedBatch
from slotwise.planner.layouts.padded.buckets.coverage import bucket_warnings
from slotwise.planner.layouts.padded.buckets.warmed import generate_decode_buckets, generate_prompt_buckets
from slotwise.planner.layouts.padded.cut.passes import cut_passes
from slotwise.planner.layouts.padded.defragmenter import Defragmenter
from slotwise.planner.layouts.padded.executed import ExecutedPass, as_executed
from slotwise.planner.layouts.padded.fill import fill_padded
from slotwise.planner.layouts.padded.missed_prompts import MissedPrompts
from slotwise.planner.layouts.padded.settings import PaddedRules, PaddedSettings, cut_scratch_for, padded_settings_of
from slotwise.planner.plan import Batch
from slotwise.planner.settings.bucketing import Bucket, ceil_div
from slotwise.planner.shape import BATCH_PHASES, BatchPhase, Shape
from slotwise.planner.stages.faults import NO_DATA_PARALLEL
from slotwise.planner.stages.pipeline import plan_step
from slotwise.planner.stages.workspace import Workspace

_View = kernel_view(PaddedBatch)
# Rounding a missed need adds less than 32 * ceil(cbrt(need)), and so less than the need plus this.
_ROUNDING = 256


def plan_padded(workspace: int, rules: int, step: int, length: int, mode: int) -> int:
    work = view(Workspace, workspace)
    return plan_step(work, step, length, mode, view(PaddedRules, rules), cut_passes, fill_padded, _View)


class PaddedLayout(Layout):
    name = "padded"
    settings = (
        *("max_prefill_batch_size", "merged_prefill", "contiguous_pa", "always_one_logit", "graph_bypass"),
        *("prompt_block_size", "mamba_chunk_size", "warms_every_bucket"),
        *("prefill_grouping", "launch_cost", "attention_parity_tokens"),
        *("prefill_memory_budget", "num_kv_heads", "num_heads", "dtype_bytes", "fused_attention"),
        *("bucketing", "bucket_file", "prompt_buckets", "decode_buckets"),
    )
    causes = "query_length", "prefill_pad_rows", "decode_pad_rows"
    pads_blocks = True
    has_buckets = True
    pass_kinds = "prefill", "decode", "drafts"  # A decode with drafts has several rows for each request.
    num_scratch_blocks = 1
    entry = plan_padded
    executed_passes = TypeAdapter(Annotated[list[ExecutedPass], Field(max_length=limits.MAX_NUM_SEQS, fail_fast=True)])

    def complete_config(self) -> None:
        config, (group, *others) = self.config, self.config.kv_groups
        if group.block_size % config.capacity.block_size:
            raise ConfigError(f"does not divide block_size {group.block_size}", "prompt_block_size")
        if config.max_num_batched_tokens % (chunk := config.mamba_chunk_size or 1):
            raise ConfigError("does not divide max_num_batched_tokens, as vllm-gaudi needs", "mamba_chunk_size")
        for name, generate in (
            ("prompt_buckets", generate_prompt_buckets),
            ("decode_buckets", generate_decode_buckets),
        ):
            if name not in config.model_fields_set and config.bucketing.strategy != "none":
                config._settle(**{name: generate(config.capacity, config.bucketing)})
        if others or not group.is_full_attention:
            raise ConfigError("the padded layout takes one group of full attention", "kv_groups")
        if config.contiguous_pa and config.num_blocks * group.kernel_blocks_per_block >= limits.MAX_BLOCK_LIST_ENTRIES:
            raise ConfigError(f"must be below {limits.MAX_BLOCK_LIST_ENTRIES} under contiguous_pa", "num_blocks")
        if config.prefill_memory_budget or config.num_kv_heads:
            for name in ("num_kv_heads", "head_size", *([] if config.fused_attention else ["num_heads"])):
                if getattr(config, name) is None:
                    raise ConfigError("is required to work out the memory of a prefill", name)
        for name in ("prompt_buckets", "decode_buckets"):
            buckets = getattr(config, name)
            if not buckets and config.bucketing.strategy != "none":
                problem = "has none that suit block_size, max_model_len and max_num_batched_tokens"
                raise ConfigError(f"{problem}; list some, or set bucketing.strategy to none", name)
            if len(buckets) > limits.MAX_BUCKETS or max(map(max, buckets), default=0) > limits.INT32_MAX:
                raise ConfigError(f"would have over {limits.MAX_BUCKETS} buckets, or one that overflows int32", name)
        if config.merged_prefill and config.prompt_buckets and config.prompt_buckets[0][0] != 1:
            raise ConfigError("needs a bucket of one row under merged_prefill", "prompt_buckets")
        for bucket in config.prompt_buckets if chunk > 1 else ():
            if bucket[1] % chunk:
                raise ConfigError(f"{list(bucket)} has a query that is not whole chunks of {chunk}", "prompt_buckets")
        for bucket in config.decode_buckets:
            if bucket[1] != 1:
                raise ConfigError(f"{list(bucket)} has a query other than 1; each draft takes a row", "decode_buckets")

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        return bucket_warnings(self.config)

    @property
    def batch_type(self) -> type[Batch]:
        return PaddedBatch

    @cached_property
    def largest_batch(self) -> dict[str, int]:
        """Warmed or not. It is given as a decode, whose `blocks` are the whole list."""
        config = self.config
        prompts, decodes = config.prompt_buckets, config.decode_buckets
        decode_rows = config.max_num_seqs * config.decode_query_len
        missed_tokens = max(config.max_num_batched_tokens + (config.bucketing.slice_size or 0), decode_rows)
        tokens = [missed_tokens, *(rows * query for rows, query, _ in prompts + decodes)]
        per_row = max(config.capacity.max_blocks_per_seq, config.capacity.max_context_blocks)
        needed = max(decode_rows * per_row, self._kernel_settings.scratch_block * config.contiguous_pa)
        blocks = [2 * needed + _ROUNDING, *(count for _, _, count in decodes)]
        return self._decode_of(max(tokens), max(blocks + [rows * count for rows, _, count in prompts]))

    @property
    def max_batch_bytes(self) -> int:
        seqs, largest = self.config.max_num_seqs, self.largest_batch
        all_arrays = self.batch_format.size(**self._decode_of(seqs * largest["rows"], seqs * largest["blocks"]))
        return all_arrays + seqs * (self.batch_format.size(**dict.fromkeys(largest, 0)) + 8)  # Headers and gaps.

    def rules(self) -> Any:
        return PaddedRules(self._kernel_settings, cut_scratch_for(self.config))

    def proposal(self, rules: Any) -> Shape:
        raise StepError(NO_DATA_PARALLEL, "step")

    def as_executed(self, expected: StepStats, passes: list[Any]) -> tuple[StepStats, bool]:
        if not passes or not expected.passes:
            return expected, True
        return as_executed(expected, passes, self._kernel_settings)

    @property
    def causes_in(self) -> Mapping[BatchPhase | None, tuple[str, ...]]:
        return {"prefill": self.causes[:2], "decode": self.causes[2:]}

    def stock_runner(self, requests: Iterable[Mapping[str, Any]]) -> Follower:
        missed, stats_of = MissedPrompts(self._kernel_settings), super().stock_runner(requests)
        if self.config.contiguous_pa:
            stats_of = Defragmenter(self._kernel_settings, requests).stats_of
        return lambda step, plan: missed.as_run(stats_of(step, plan))

    @property
    def warmed_shapes(self) -> dict[str, Sequence[Dimensions]]:
        return {"prefill": self.config.prompt_buckets, "decode": self.config.decode_buckets}

    def listing_of(self, each: PassStats) -> Listing:
        return str(each.phase), each.is_miss, each.shape

    def need_of(self, each: PassStats) -> tuple[str, Bucket]:
        rows, query, blocks = need = each.need
        kind = "prefill" if each.phase == "prefill" else "drafts" if rows > each.num_reqs else "decode"
        num_lists = rows if kind == "prefill" else 1
        # An observed engine can ask for less than it runs.
        if each.num_tokens > rows * query or each.num_blocks > num_lists * blocks:
            need = rows, max(query, ceil_div(each.num_tokens, rows)), max(blocks, ceil_div(each.num_blocks, num_lists))
        return kind, need

    def wastes(self, counts: Counts, decode_batch_tokens: int) -> dict[str, float]:
        query_length, prefill_rows, decode_rows = counts.padding_tokens
        blocks, padding_blocks = counts.kv_blocks, counts.padding_kv_blocks
        return super().wastes(counts, decode_batch_tokens) | {
            "prompt_tokens": waste(sum(counts.tokens) - decode_batch_tokens, query_length + prefill_rows),
            "context_blocks": waste(blocks[EXTEND], padding_blocks[EXTEND] + padding_blocks[PREFILL]),
            "decode_rows": waste(decode_batch_tokens, decode_rows),
            "decode_blocks": waste(blocks[DECODE], padding_blocks[DECODE]),
        }

    @cached_property
    def _kernel_settings(self) -> PaddedSettings:
        return padded_settings_of(self.config)

    def _decode_of(self, rows: int, blocks: int) -> dict[str, int]:
        """Its header, within the limits on a step."""
        rows, blocks = min(rows, limits.MAX_SLOTS_PER_STEP), min(blocks, limits.MAX_BLOCK_LIST_ENTRIES)
        seqs = self.config.max_num_seqs
        counts = {"num_reqs": seqs, "num_logits": rows, "num_drafts": seqs * self.config.num_spec_tokens}
        return counts | {"phase": BATCH_PHASES.index("decode"), "rows": rows, "query": 1, "blocks": blocks}
