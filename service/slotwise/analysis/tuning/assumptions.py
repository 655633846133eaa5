"""What a fit rests on, beside the load itself, in words."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from slotwise.analysis.pace import Pace
from slotwise.analysis.tuning.baseline import Origin
from slotwise.analysis.tuning.fitted_for import fitted_for
from slotwise.analysis.tuning.tuners import tuner_of
from slotwise.planner.config import Config
from slotwise.stats.shapes import ShapeHistogram, shapes_hash
from slotwise.views.charts import duration

# What a fit depends on under another name than the setting's own, or only through other settings.
_SET_BY = {"block_size": "kv_groups", "slice_size": "bucketing"}
_DERIVED = "layout", "model", "num_graph_lists", "decode_block_size", "slice_threshold"
_SHAPES = (
    *("bucketing", "bucket_file", "prompt_buckets", "decode_buckets", "capture_sizes"),
    *("prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes"),
)


def simulation_lines(config: Config, given: Mapping[str, Any], pace: Pace) -> Iterator[str]:
    yield (
        f"The steps are simulated, by a first-come-first-served scheduler: {pace.describe()}. That sets the batch "
        "sizes; change it with --replicas, --rate-scale and --step-time."
    )
    settings = {"num_blocks": config.num_blocks, "max_model_len": config.max_model_len} | fitted_for(config)
    invented = [
        f"{name} {'off' if value is False else value}"
        for name, value in settings.items()
        if name not in _DERIVED and value is not None and given.get(_SET_BY.get(name, name)) is None
    ]
    if not any(given.get(name) is not None for name in _SHAPES):
        invented.append("the engine's default shapes")
    if invented:
        yield f"A trace has no settings, so these are made up: {', '.join(invented)}. Give yours with --config."
    yield from tuner_of(config).simulated()


def span_lines(histograms: Sequence[ShapeHistogram]) -> Iterator[str]:
    if spans := [each.span for each in histograms if each.span]:
        first, last = min(first for first, _ in spans), max(last for _, last in spans)
        yield f"The histograms cover {duration(last - first)}, from {_moment(first)} to {_moment(last)} UTC."
    if untimed := [each for each in histograms if each.steps and not each.span]:
        yield "A histogram that version 0.1.0 saved does not say what time it covers."
        if any(each.config.pcp_size > 1 for each in untimed):
            yield "Nor does it have the padding of the PCP split, so the waste is understated."


def baseline_lines(baseline: Origin, origins: Sequence[Origin]) -> Iterator[str]:
    if len({shapes_hash(each.config) for each in origins}) > 1:
        which = "is running now" if baseline.num_workers else "ran last"
        yield f"The inputs have several sets of shapes. The baseline is {shapes_hash(baseline.config)}, which {which}."


def _moment(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, timezone.utc):%Y-%m-%d %H:%M}"
