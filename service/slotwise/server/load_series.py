"""The series that describe the load, each by model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from slotwise.server.groups import Fleet, Group, ModelTotals
from slotwise.stats.lost_time import NO_GRAPH, TIME_CAUSES, UNPRICED
from slotwise.stats.tally import Histogram

# Each counter of a Tally: its name there, its label if it has one, and its description.
_COUNTS = {
    "steps": ("steps", "composition", "Steps that ran requests."),
    "tokens": ("tokens", "phase", "Real tokens."),
    "padding_tokens": ("padding_tokens", "cause", "Padding tokens."),
    "kv_blocks": ("kv_blocks", "phase", "KV blocks that attention reads."),
    "padding_kv_blocks": ("padding_kv_blocks", "phase", "Padding in lists of KV blocks."),
    "bucket_misses": ("bucket_misses", "phase", "Batches whose shape is not warmed."),
    "over_budget": ("over_budget", None, "Prefill batches above the memory budget."),
    "decodes_without_graph": ("decodes_without_graph", None, "Decode steps that ran without a graph."),
    "reorder_swaps": ("swaps", None, "Row swaps."),
}
_SECONDS = {
    "step_seconds": ("device", "Measured time of steps on the device."),
    "step_host_seconds": ("host", "Measured time of steps on the host."),
    "no_graph_seconds": (NO_GRAPH, "An estimate of the device time lost to running without a graph."),
    "unpriced_seconds": (UNPRICED, "Device time that the estimates leave out, as it is too far from other shapes."),
}
_HISTOGRAMS = {
    "batch_rows": "Requests per batch.",
    "batch_tokens": "Real tokens per batch.",
    "padding_ratio": "Padding divided by real plus padding tokens, per batch.",
}


def load_series(fleet: Fleet) -> Iterator[Metric]:
    models = fleet.totals() or {"": ModelTotals()}  # Queries find the series even before the first worker.

    def counter(name: str, description: str, labels: Sequence[str], read: Callable[[ModelTotals], Any]) -> Metric:
        family = CounterMetricFamily(f"slotwise_{name}", description, labels=[*labels, "model"])
        for model, totals in models.items():
            found = read(totals)
            for key, total in found.items() if labels else [((), found)]:
                family.add_metric([*([key] if isinstance(key, str) else key), model], total)
        return family

    for name, (attribute, label, description) in _COUNTS.items():
        yield counter(name, description, [label] if label else [], attrgetter(f"tally.{attribute}"))
    yield counter("forward_passes", "Batches.", ["graph_mode", "reason"], _passes)
    for name, (key, description) in _SECONDS.items():
        yield counter(name, description, [], lambda totals, key=key: totals.seconds[key])  # type: ignore[misc]
    yield counter("padding_seconds", "An estimate of the device time lost to padding.", ["cause"], _padding_seconds)
    for name, description in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"slotwise_{name}", description, labels=["model"])
        for model, totals in models.items():
            add_histogram(family, [model], getattr(totals.tally, name))
        yield family
    yield from _gauges(fleet.groups())


def add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    family.add_metric(labels, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)


def _passes(totals: ModelTotals) -> Mapping[tuple[str, str], int]:
    return {(mode, reason or "none"): count for (mode, reason), count in totals.tally.forward_passes.items()}


def _padding_seconds(totals: ModelTotals) -> Mapping[str, float]:
    return {cause: totals.seconds[cause] for cause in TIME_CAUSES}


def _gauges(groups: list[Group]) -> Iterator[Metric]:
    """Of each model's config that ran last."""
    error = GaugeMetricFamily("slotwise_cost_model_error_ratio", "Its mean error on unseen steps.", labels=["model"])
    seconds = GaugeMetricFamily("slotwise_warm_up_seconds", "Time to capture or compile all shapes.", labels=["model"])
    memory = GaugeMetricFamily("slotwise_warm_up_bytes", "Device memory that those shapes hold.", labels=["model"])
    for model, group in {each.model: each for each in sorted(groups, key=attrgetter("last_step_s"))}.items():
        if cost_model := group.lost.last.model:
            error.add_metric([model], cost_model.error)
        if warm_up := group.shapes.times.warm_up:
            seconds.add_metric([model], warm_up.microseconds / 1e6)
            if warm_up.memory_bytes is not None:
                memory.add_metric([model], warm_up.memory_bytes)
    yield from (error, seconds, memory)
