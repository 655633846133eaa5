"""A config's warmed shapes and the gaps between them, for `slotwise buckets`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from slotwise.planner.config import Config
from slotwise.planner.layouts.padded.buckets.coverage import find_gaps
from slotwise.planner.settings.bucketing import Bucket

# What the last number of a bucket counts.
BLOCKS = {"prompt": "context blocks per row", "decode": "blocks in the batch"}


def bucket_report(config: Config) -> dict[str, Any]:
    return {
        "prompt_buckets": config.prompt_buckets,
        "decode_buckets": config.decode_buckets,
        "uncovered": [gap._asdict() for gap in find_gaps(config)],
    }


def bucket_lines(report: Mapping[str, Any]) -> Iterator[str]:
    """In the syntax of a bucket file."""
    for phase, blocks in BLOCKS.items():
        buckets = report[f"{phase}_buckets"]
        yield f"# {len(buckets):,} {phase} buckets: (rows, query tokens, {blocks})"
        yield from bucket_file_lines(buckets)
        yield ""
    if not report["uncovered"]:
        yield "# A warmed bucket covers every load that this config allows."
        return
    yield "# These loads run in a shape that is not warmed, and so is compiled while serving."
    for gap in report["uncovered"]:
        spans = ", ".join(f"{axis} {_span(*gap[axis])}" for axis in ("rows", "query", "blocks"))
        remarks = {"needs_shared_blocks": " (only with shared blocks)", "is_covered": " (the warm-up skips its bucket)"}
        yield f"#   {gap['phase']}: {spans}{''.join(remark for key, remark in remarks.items() if gap[key])}"


def bucket_file_lines(buckets: Iterable[Bucket]) -> Iterator[str]:
    for (rows, query), alike in groupby(buckets, key=lambda bucket: bucket[:2]):
        yield f"({rows}, {query}, {[bucket[2] for bucket in alike]})"


def _span(lowest: int, highest: int) -> str:
    return str(lowest) if lowest == highest else f"{lowest} to {highest}"
