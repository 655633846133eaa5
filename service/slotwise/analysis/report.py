"""A replay's report, for a terminal, and any report as an HTML file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from slotwise.analysis.pace import Pace
from slotwise.planner.errors import ConfigError
from slotwise.planner.shape import BATCH_PHASES
from slotwise.views.activity import Activity
from slotwise.views.names import describe_config
from slotwise.views.render import counted, render_report


def require_writable(path: Path, *others: Path | None, flag: str = "--report") -> None:
    """Call this before the long work. It leaves the path as it was. `others` are files that must not be replaced."""
    with writing(path, flag):
        target = os.path.realpath(path)
        if any(other and os.path.realpath(other) == target for other in others):
            raise ConfigError(f"{path} is also another of this command's files", flag)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            Path(target).unlink()


def write_report(
    path: Path, activity: Activity, title: str, notes: Sequence[str] = (), tuning: Mapping[str, Any] | None = None
) -> None:
    html = render_report(activity, title, notes, tuning)
    with writing(path, "--report"):
        path.write_text(html, "utf-8", "backslashreplace")


@contextmanager
def writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or path}: {error.strerror}", flag) from None


def describe_run(report: Mapping[str, Any]) -> list[str]:
    config, simulation = report["config"], report["simulation"]
    lines = [
        f"{report['requests']:,} requests in {report['steps']:,} steps, {report['steps_verified']:,} plans verified",
        f"{describe_config(config)}: {config['max_num_seqs']:,} rows, {config['max_num_batched_tokens']:,} tokens a "
        f"step, length {config['max_model_len']:,}, {config['num_blocks']:,} blocks",
    ]
    if report["cache_faults"]:
        faults = counted(report["cache_faults"], "KV cache fault")
        lines.append(f"{faults}, which slotwise check lists; those steps are not verified")
    if simulation:
        lines += [
            f"Simulated {simulation['seconds']:,.0f} s: {Pace(*map(simulation.get, Pace._fields)).describe()}",
            f"{simulation['preemptions']:,} preemptions, {simulation['prefix_hit_tokens']:,} prefix-cached tokens",
        ]
    return lines


def print_report(report: Mapping[str, Any], console: Console) -> None:
    console.print("\n".join(describe_run(report)), highlight=False, markup=False, emoji=False)

    latency = report["latency_us"]
    num_steps, real = report["steps"], sum(report["tokens"].values())
    padded = real + sum(report["padding_tokens"].values())
    eager = {f"no graph: {reason}": count for reason, count in report["steps_without_graph"].items() if count}
    has_buckets = "bucket_misses" in report
    graphs = {
        f"{mode} graph": report["forward_passes"][mode] for mode in (["FULL"] if has_buckets else ["FULL", "PIECEWISE"])
    }
    table = Table("", box=box.SIMPLE, show_header=False, show_edge=False, pad_edge=False)
    for _ in range(2):
        table.add_column(justify="right")
    num_passes = sum(report["forward_passes"].values())
    sections = [
        ("Steps by composition", report["composition"], num_steps),
        (f"{'Passes' if has_buckets else 'Steps'} by graph", graphs | (eager or {"no graph": 0}), num_passes),
        ("Real tokens by phase", report["tokens"], padded),
        ("Padding tokens by cause", report["padding_tokens"], padded),
    ]
    if has_buckets:
        misses = {f"{phase}, no warmed bucket": report["bucket_misses"][phase] for phase in BATCH_PHASES}
        sections.append(("Passes at risk", misses | {"over the memory budget": report["over_budget"]}, num_passes))
    for title, counts, whole in sections:
        table.add_row(f"\n[bold]{title}")
        for name, count in counts.items():
            table.add_row(f"  {name}", f"{count:,}", f"{count / max(whole, 1):.2%}")
    console.print(table, "")

    lines = [
        f"Waste: {report['waste']['tokens']:.2%} of the tokens run are padding",
        *(f"  {name.replace('_', ' ')}: {share:.1%}" for name, share in report["waste"].items() if name != "tokens"),
        f"Rows: {report['mean_rows']:,.1f} a batch on average, {report['swaps']:,} swaps in all",
        f"Latency of plan(): p50 {latency['p50']:,.0f} us, p99 {latency['p99']:,.0f} us",
    ]
    if report["metrics_checked"]:
        lines.append("The sidecar's /metrics agrees with these totals")
    console.print("\n".join(lines), highlight=False)
