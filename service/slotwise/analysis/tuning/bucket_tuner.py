"""Tuning for a device that runs its passes in buckets."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from slotwise.analysis.tuning.buckets import fit_decode_buckets, fit_prompt_buckets
from slotwise.analysis.tuning.interface import MIN_PASSES, Case, Lists, Options, Shapes, Tuner
from slotwise.analysis.tuning.placement import Grid
from slotwise.analysis.tuning.prices import padded_passes
from slotwise.analysis.tuning.reach import Reach, bias_entries, listed_decodes, uncompiled_settings, warmed_prompts
from slotwise.planner.config import Config
from slotwise.planner.counts import DECODE, PREFILL, Counts
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.padded.buckets.coverage import find_gaps
from slotwise.planner.layouts.padded.buckets.lookup import contiguous_shape, decode_shape, prompt_shape
from slotwise.planner.layouts.padded.buckets.warm_up import is_decode_warmed, is_prompt_warmed
from slotwise.planner.layouts.padded.buckets.warmed import usable_decode_buckets, usable_prompt_buckets
from slotwise.planner.layouts.padded.bypass import why_bypass
from slotwise.planner.layouts.padded.cut.costs import is_over_budget, pass_cost
from slotwise.planner.layouts.padded.cut.passes import count_pass
from slotwise.planner.layouts.padded.missed_prompts import MissedPrompts
from slotwise.planner.layouts.padded.settings import PaddedSettings, padded_settings_of
from slotwise.planner.settings.bucketing import Bucket, ceil_div
from slotwise.stats.shapes import Cell, Prefills, ShapeHistogram

# Each list of buckets, and the kinds of pass that run in it.
_KINDS = {"prompt_buckets": ("prefill",), "decode_buckets": ("decode", "drafts")}
_FITTED_FOR = (
    *("num_blocks", "max_model_len", "max_prefill_batch_size", "merged_prefill", "contiguous_pa"),
    *("prefill_grouping", "prefill_memory_budget", "graph_bypass", "max_cudagraph_capture_size"),
    *("mamba_chunk_size", "warms_every_bucket"),
)
# Assumed, for an 8B model: reading this many tokens of the cache takes as long as running one token.
_READS_PER_TOKEN = 512


class BucketTuner(Tuner):
    warm_up_s = 14.0
    cost_note = f"all work, where a decode's reading of {_READS_PER_TOKEN} cached tokens counts as one token run"
    options = ("allow_larger_buckets",)

    def fitted_for(self) -> dict[str, Any]:
        config = self.config
        settings = {name: getattr(config, name) for name in _FITTED_FOR}
        slices = config.bucketing.model_dump(include={"slice_size", "slice_threshold"})
        capacity = config.capacity
        return settings | {"block_size": capacity.block_size, "decode_block_size": capacity.decode_block_size} | slices

    def counts(self) -> dict[str, int]:
        return {name: len(getattr(self.config, name)) for name in _KINDS}

    def default_budgets(self) -> dict[str, int]:
        """A config without buckets gets as many as the device would have by default."""
        if all(self.counts().values()):
            return self.counts()
        return BucketTuner(Config.from_dict(self.config.to_dict() | dict.fromkeys(("bucketing", *_KINDS)))).counts()

    def lists(self, load: ShapeHistogram, budgets: dict[str, int], options: Options) -> Lists:
        passes = {name: load.num_passes(kinds) for name, kinds in _KINDS.items()}
        unsafe = dict(self._unsafe_lists())
        present = self.as_loaded(
            {"prompt_buckets": [each for each in self.config.prompt_buckets if each[1] > 1], "decode_buckets": []}
        )
        listed = {"prompt_buckets": list(present["prompt_buckets"]), "decode_buckets": listed_decodes(self.config)}
        kept = {name: each for name, each in listed.items() if each and (passes[name] < MIN_PASSES or name in unsafe)}
        fits = {"prompt_buckets": fit_prompt_buckets, "decode_buckets": fit_decode_buckets}
        limits = options.prices, options.allow_larger_buckets
        return Lists(passes, kept, lambda name, budget: fits[name](load, budget, *limits), unsafe)

    def as_loaded(self, shapes: Shapes) -> dict[str, Any]:
        capacity = self.config.capacity
        return {
            "prompt_buckets": usable_prompt_buckets(shapes["prompt_buckets"], capacity, self.config.bucketing),
            "decode_buckets": usable_decode_buckets(shapes["decode_buckets"], capacity),
        }

    def score(self, load: ShapeHistogram, no_graph_cost: int) -> dict[str, Any]:
        settings, layout = padded_settings_of(self.config), layout_of(self.config)
        packed: Any = [0] * layout.num_counts
        totals: Counter[str] = Counter()
        work = real_work = padded_work = 0.0
        for kind in layout.pass_kinds:
            is_decode = kind != "prefill"
            for cell, shape, is_warmed in self._as_run(load, kind):
                (rows, query, blocks), is_bypassed = shape, bool(why_bypass(settings, shape, is_decode))
                # A cell's passes count as one with all their rows. Only a decode has one list of blocks for all rows.
                stacked = cell.passes * rows, query, cell.passes * blocks if is_decode else blocks
                count_pass(packed, is_decode, cell.real_rows, stacked, cell.real_tokens, cell.real_blocks)
                packed[DECODE if is_decode else PREFILL] += cell.real_tokens
                ran = cell.passes * _work_of(settings, is_decode, shape)
                work += ran + cell.passes * no_graph_cost * (is_bypassed or not is_warmed)
                real_work, padded_work = real_work + _real_work(settings, is_decode, cell), padded_work + ran
                totals["passes"] += cell.passes
                totals["misses"] += cell.passes * (not is_warmed)
                totals["without_graph"] += cell.passes * is_bypassed
                totals["over_budget"] += cell.passes * (not is_decode and is_over_budget(settings, *shape))
        counts, config = Counts.unpack(tuple(packed), layout.causes), self.config
        biases = (bias_entries(config, bucket) * config.dtype_bytes for bucket in warmed_prompts(config))
        return {name: totals[name] for name in ("passes", "without_graph", "misses", "over_budget")} | {
            "waste": layout.wastes(counts, counts.tokens[DECODE]),
            "padding_tokens": counts.to_dict()["padding_tokens"],
            "cost": 1 - real_work / work if work else 0.0,
            "avoidable": 1 - real_work / padded_work if work else 0.0,
            "largest_bias_bytes": max(biases, default=0),
            "largest_decode_blocks": max((blocks for _, _, blocks in config.decode_buckets), default=0),
        }

    def passes_of(self, load: ShapeHistogram) -> tuple[Grid, Grid]:
        settings, counts, passes = padded_settings_of(self.config), [], []
        for kind in layout_of(self.config).pass_kinds:
            ran, is_decode = [*self._as_run(load, kind)], kind != "prefill"
            shapes = [shape for _, shape, _ in ran]
            is_bypassed = [bool(why_bypass(settings, shape, is_decode)) for shape in shapes]
            counts += [cell.passes for cell, _, _ in ran]
            passes.append(
                padded_passes(is_decode, is_bypassed, np.reshape(shapes, (-1, 3)).T, settings.context_block_size)
            )
        return np.array(counts), np.concatenate(passes)

    def objections(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
        was, now = (sum(each["padding_tokens"].values()) for each in (before, after))
        if after["misses"] > before["misses"]:
            yield "more passes would run in a shape that is not warmed"
        if now >= was > 0 and self.config.prompt_buckets:
            yield f"padding tokens would not fall ({was:,} to {now:,})"

    def simulated(self) -> Iterator[str]:
        if self.config.contiguous_pa:
            yield "Blocks lie where vllm-gaudi's defragmenter would move them."
        elif not (self.config.bucketing.skip_decode_block_clamp or self.config.mamba_chunk_size):
            yield (
                "Default decode buckets end at three times the cache. "
                "For vllm-gaudi 0.26.0 and older, set bucketing.skip_decode_block_clamp."
            )
        if padded_settings_of(self.config).max_graph_tokens and self.config.graph_mode != "NONE":
            yield "Large prefills run without a graph, as in vllm-gaudi's lazy mode. --gaudi-env reads your mode."

    def worst_cases(self) -> Iterator[Case]:
        yield from _prompt_cases(self.config)
        yield from _decode_cases(self.config)

    def notes(self, report: Mapping[str, Any]) -> Iterator[str]:
        if gaps := report["uncovered"]:
            only_shared = all(gap["needs_shared_blocks"] for gap in gaps)
            loads = "decode batches that list more than three times the cache" if only_shared else "some loads"
            yield f"As before, no warmed bucket covers {loads}; `slotwise buckets --bucket-file` lists them."
        if report["before"]["misses"] and not report["steps"]["unseen"]:
            yield "The stock runner also runs later prompts in a shape that it once missed. A histogram hides that."
        if self.config.num_spec_tokens and not self.config.warms_every_bucket:
            yield "With drafts these are a driven runner's figures. The stock runner can pad the rows further."

    def uncovered(self) -> list[dict[str, Any]]:
        return [gap._asdict() for gap in find_gaps(self.config)]

    def _as_run(self, load: ShapeHistogram, kind: str) -> Iterator[tuple[Cell, Bucket, bool]]:
        """Each cell, its shape, and whether that is warmed. A stock engine's prefills depend on its earlier misses."""
        look_up, settings = lookup_of(self.config), uncompiled_settings(self.config)
        is_warmed = cache(partial(is_prompt_warmed, settings))
        in_order = kind == "prefill" and not self.config.merged_prefill and load.prefills
        for earlier, cells, is_stock in in_order or [Prefills([], load.cells(kind), False)]:
            if is_stock:
                missed = MissedPrompts(settings)
                shapes = [missed.shape_of(cell[:3]) for cell in (*earlier, *cells)][len(earlier) :]
                yield from ((cell, shape, is_warmed(*shape)) for cell, shape in zip(cells, shapes, strict=True))
            else:
                yield from ((cell, *look_up(kind, cell[:3], ceil_div(cell.real_blocks, cell.passes))) for cell in cells)

    def _unsafe_lists(self) -> Iterator[tuple[str, str]]:
        config = self.config
        if config.merged_prefill and not config.warms_every_bucket:
            yield "prompt_buckets", "a merged pass of vllm-gaudi takes only its query from a bucket"
        if config.contiguous_pa and config.kv_groups[0].kernel_blocks_per_block > 1:
            yield "decode_buckets", "vllm-gaudi warms contiguous lists in other blocks than it runs them in"


def lookup_of(config: Config) -> Callable[..., tuple[Bucket, bool]]:
    """From a kind of pass, its need and the blocks that it reads, to its shape and whether that is warmed."""
    settings = uncompiled_settings(config)

    @cache
    def is_warmed(kind: str, shape: Bucket) -> bool:
        if kind == "prefill":
            return is_prompt_warmed(settings, *shape)
        return is_decode_warmed(settings, shape[0], shape[2], kind == "decode" and config.contiguous_pa)

    def look_up(kind: str, need: Bucket, num_read: int = 1) -> tuple[Bucket, bool]:
        if kind == "prefill":
            found = prompt_shape(settings, *need)
        elif kind == "decode" and config.contiguous_pa:
            found = contiguous_shape(settings, need[0], num_read, need[2])
        else:
            found = decode_shape(settings, need[0], need[2], config.decode_query_len if kind == "drafts" else 1)
        return found[:3], found[3] and is_warmed(kind, found[:3])

    return look_up


def _work_of(settings: PaddedSettings, is_decode: bool, shape: Bucket) -> float:
    """In tokens."""
    if is_decode:
        return shape[0] + shape[2] * settings.decode_block_size / _READS_PER_TOKEN
    return pass_cost(settings, *shape) - settings.launch_cost


def _real_work(settings: PaddedSettings, is_decode: bool, cell: Cell) -> float:
    """As if each pass had just the mean of its cell."""
    means: Any = cell.real_rows, cell.real_tokens / cell.real_rows, cell.real_blocks / cell.real_rows
    return _work_of(settings, is_decode, (cell.real_tokens, 1, cell.real_blocks) if is_decode else means)


def _prompt_cases(config: Config) -> Iterator[Case]:
    """Each is a prompt that runs alone. It counts as at least one block long, since no bucket is shorter."""
    look_up, reach = lookup_of(config), Reach(config)
    size, buckets = reach.block_size, config.prompt_buckets
    for query, blocks in product(_just_above(buckets, 1, 1), _just_above(buckets, 2, 0)):
        shape, is_warmed = look_up("prefill", need := (1, query, blocks))
        if is_warmed and query <= reach.query and blocks <= reach.context_blocks(query):
            yield "prompt_tokens", shape[0] * shape[1] / max(query, size), need, shape
            keys = shape[0] * (shape[2] * size + shape[1])
            yield "prompt_keys", keys / (blocks * size + max(query, size)), need, shape


def _decode_cases(config: Config) -> Iterator[Case]:
    look_up, reach = lookup_of(config), Reach(config)
    buckets, per_row = config.decode_buckets, reach.blocks_per_row
    for least_rows, least_blocks in product(_just_above(buckets, 0, 1), _just_above(buckets, 2, 1)):
        rows = least_rows if config.contiguous_pa else max(least_rows, ceil_div(least_blocks, per_row))
        blocks = max(least_blocks, rows)
        shape, is_warmed = look_up("decode", need := (rows, 1, blocks))
        if is_warmed and rows <= reach.decode_rows * config.decode_query_len and blocks <= shape[2]:
            yield "decode_rows", shape[0] / rows, need, shape
            yield "decode_blocks", shape[2] / blocks, need, shape


def _just_above(buckets: tuple[Bucket, ...], axis: int, least: int) -> list[int]:
    """The least of each run of needs that the lookup treats alike."""
    return sorted({least, *(bucket[axis] + 1 for bucket in buckets)})
