"""Tuning for a device that runs its passes in buckets."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

from slotwise.analysis.tuning.buckets import fit_decode_buckets, fit_prompt_buckets
from slotwise.analysis.tuning.interface import MIN_PASSES, Case, Lists, Options, Shapes, Tuner
from slotwise.analysis.tuning.ladder import Reach
from slotwise.planner.config import Config
from slotwise.planner.counts import DECODE, PREFILL, Counts
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.padded.buckets.coverage import find_gaps
from slotwise.planner.layouts.padded.buckets.lookup import decode_shape, prompt_shape
from slotwise.planner.layouts.padded.buckets.warmed import usable_decode_buckets, usable_prompt_buckets
from slotwise.planner.layouts.padded.bypass import why_bypass
from slotwise.planner.layouts.padded.cut.costs import is_over_budget
from slotwise.planner.layouts.padded.cut.passes import count_pass
from slotwise.planner.layouts.padded.settings import padded_settings_of
from slotwise.planner.settings.bucketing import Bucket, ceil_div
from slotwise.stats.shapes import ShapeHistogram

# Each list of buckets, and the kinds of pass that run in it.
_KINDS = {"prompt_buckets": ("prefill",), "decode_buckets": ("decode", "drafts")}
_FITTED_FOR = (
    *("num_blocks", "max_model_len", "max_prefill_batch_size", "merged_prefill", "contiguous_pa"),
    *("prefill_grouping", "prefill_memory_budget", "graph_bypass", "max_cudagraph_capture_size"),
)


class BucketTuner(Tuner):
    warm_up_s = 14.0
    cost_name = "mean waste"

    def fitted_for(self) -> dict[str, Any]:
        config = self.config
        settings = {name: getattr(config, name) for name in _FITTED_FOR}
        slices = config.bucketing.model_dump(include={"slice_size", "slice_threshold"})
        return settings | {"block_size": config.kv_groups[0].block_size} | slices

    def counts(self) -> dict[str, int]:
        return {name: len(getattr(self.config, name)) for name in _KINDS}

    def default_budgets(self) -> dict[str, int]:
        """A config without buckets gets as many as the device would have by default."""
        if all(self.counts().values()):
            return self.counts()
        return BucketTuner(Config.from_dict(self.config.to_dict() | dict.fromkeys(("bucketing", *_KINDS)))).counts()

    def lists(self, load: ShapeHistogram, budgets: dict[str, int], options: Options) -> Lists:
        passes = {name: load.num_passes(kinds) for name, kinds in _KINDS.items()}
        kept = {
            name: self._listed(name) for name, count in self.counts().items() if count and passes[name] < MIN_PASSES
        }
        fits = {"prompt_buckets": fit_prompt_buckets, "decode_buckets": fit_decode_buckets}
        return Lists(passes, kept, lambda name, budget: fits[name](load, budget, options.no_graph_cost))

    def as_loaded(self, shapes: Shapes) -> dict[str, Any]:
        capacity = self.config.capacity
        return {
            "prompt_buckets": usable_prompt_buckets(shapes["prompt_buckets"], capacity, self.config.bucketing),
            "decode_buckets": usable_decode_buckets(shapes["decode_buckets"], capacity),
        }

    def score(self, load: ShapeHistogram, no_graph_cost: int) -> dict[str, Any]:
        look_up, settings, layout = lookup_of(self.config), padded_settings_of(self.config), layout_of(self.config)
        packed: Any = [0] * layout.num_counts
        totals: Counter[str] = Counter()
        charges = {PREFILL: 0, DECODE: 0}
        for kind in layout.pass_kinds:
            is_decode, phase = kind != "prefill", PREFILL if kind == "prefill" else DECODE
            for cell in load.cells(kind):
                shape, is_warmed = look_up(kind, cell[:3])
                (rows, query, blocks), is_bypassed = shape, bool(why_bypass(settings, shape, is_decode))
                # A cell's passes count as one with all their rows. Only a decode has one list of blocks for all rows.
                stacked = cell.passes * rows, query, cell.passes * blocks if is_decode else blocks
                count_pass(packed, is_decode, cell.real_rows, stacked, cell.real_tokens, cell.real_blocks)
                packed[phase] += cell.real_tokens
                charges[phase] += cell.passes * no_graph_cost * (is_bypassed or not is_warmed)
                totals["passes"] += cell.passes
                totals["misses"] += cell.passes * (not is_warmed)
                totals["without_graph"] += cell.passes * is_bypassed
                totals["over_budget"] += cell.passes * (not is_decode and is_over_budget(settings, *shape))
        counts = Counts.unpack(tuple(packed), layout.causes)
        query_length, prefill_rows, decode_rows = counts.padding_tokens
        charged = counts._replace(
            padding_tokens=(query_length + charges[PREFILL], prefill_rows, decode_rows + charges[DECODE])
        )
        costs = layout.wastes(charged, counts.tokens[DECODE])
        prompt_cost = costs["prompt_tokens"] + costs["context_blocks"]
        return {name: totals[name] for name in ("passes", "without_graph", "misses", "over_budget")} | {
            "waste": layout.wastes(counts, counts.tokens[DECODE]),
            "padding_tokens": counts.to_dict()["padding_tokens"],
            "cost": (prompt_cost + (costs["decode_rows"] + costs["decode_blocks"])) / 4,
        }

    def worst_cases(self) -> Iterator[Case]:
        yield from _prompt_cases(self.config)
        yield from _decode_cases(self.config)

    def notes(self, report: Mapping[str, Any]) -> Iterator[str]:
        if gaps := report["uncovered"]:
            only_shared = all(gap["needs_shared_blocks"] for gap in gaps)
            loads = "decode batches that list more than three times the cache" if only_shared else "some loads"
            yield f"No bucket covers {loads}; `slotwise buckets --bucket-file` lists them."
        if self.config.bucketing.strategy == "pad":
            yield (
                "Under the pad strategy, vllm-gaudi slices attention and masks only as much padding as it would make. "
                "These buckets can pad more, which would corrupt attention: keep VLLM_HPU_FSDPA_SLICE_ENABLED=false."
            )

    def uncovered(self) -> list[dict[str, Any]]:
        return [gap._asdict() for gap in find_gaps(self.config)]

    def _listed(self, name: str) -> list[Bucket]:
        """The present buckets as a file lists them: without those for drafts, which the device adds again."""
        warmed, capacity = set(buckets := getattr(self.config, name)), self.config.capacity
        if name == "decode_buckets" and self.config.num_spec_tokens:
            buckets = [
                each for each in buckets if warmed.issuperset(usable_decode_buckets([each], capacity))
            ] or buckets
        return list(buckets)


def lookup_of(config: Config) -> Callable[[str, Bucket], tuple[Bucket, bool]]:
    """From a kind of pass and its need to its shape, and whether that is warmed."""
    settings = padded_settings_of(config)
    # Uncompiled, the lookup is quicker on Python's own ints.
    lists: dict[str, Any] = {
        name: getattr(settings, name).astype(object) for name in ("prompt_buckets", "decode_buckets")
    }
    settings = settings._replace(**lists)

    def look_up(kind: str, need: Bucket) -> tuple[Bucket, bool]:
        if kind == "prefill":
            rows, query, blocks, is_warmed = prompt_shape(settings, *need)
        else:
            per_request = config.decode_query_len if kind == "drafts" else 1
            rows, query, blocks, is_warmed = decode_shape(settings, need[0], need[2], per_request)
        if kind == "decode" and config.contiguous_pa:
            blocks = min(blocks, config.num_blocks + 1)
        return (rows, query, blocks), is_warmed

    return look_up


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
    buckets, per_row = config.decode_buckets, ceil_div(reach.length, reach.block_size)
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
