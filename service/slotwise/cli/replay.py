"""`slotwise replay`."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.options import (
    Columns,
    ConfigFile,
    Duration,
    GaudiEnv,
    Profile,
    RateScale,
    Replicas,
    RequestRate,
    Start,
    StepTime,
    Target,
    TimeUnit,
    flag,
    read_settings,
    reporting,
    tell,
)
from slotwise.planner.errors import ConfigError


def replay(
    file: Annotated[
        Path | None,
        typer.Argument(help="A recording, or a request trace as CSV or JSON. Default: a built-in workload."),
    ] = None,
    profile: Profile = None,
    config: ConfigFile = None,
    target: Target = None,
    limit: Annotated[int | None, flag("limit", "Replay only this many requests.", min=1)] = None,
    columns: Columns = None,
    time_unit: TimeUnit = None,
    request_rate: RequestRate = None,
    start: Start = None,
    duration: Duration = None,
    replicas: Replicas = 1,
    rate_scale: RateScale = 1,
    step_time: StepTime = None,
    as_json: Annotated[bool, flag("json", "Print the report as JSON.")] = False,
    gaudi_env: GaudiEnv = False,
    html: Annotated[Path | None, flag("report", "Also write the debug page's views to this HTML file.")] = None,
) -> None:
    """Run a workload through a sidecar, verify every plan, and report the waste."""
    from rich.console import Console

    from slotwise.analysis.pace import read_pace
    from slotwise.analysis.progress import showing_progress
    from slotwise.analysis.replay import replay as run_replay
    from slotwise.analysis.report import describe_run, print_report, require_writable, write_report
    from slotwise.analysis.traces.reader import describe_trace
    from slotwise.analysis.traces.reading import read_options
    from slotwise.analysis.workloads import load_workload
    from slotwise.views.activity import Activity

    # Unwind as for Ctrl-C, so that the child sidecar and its folder are cleared away.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    settings = read_settings(config, gaudi_env)
    with reporting(file):
        if html:
            require_writable(html, file, config)
        pace = read_pace(replicas, rate_scale, step_time)
        reading = read_options(columns, time_unit, request_rate, start, duration)
        try:
            workload = load_workload(file, settings | ({"profile": profile} if profile else {}), limit, pace, reading)
        except ConfigError as error:
            if profile and error.field == "profile":
                raise ConfigError(error.problem, "--profile") from None
            raise ConfigError(str(error), str(config) if config else None) from None
        if notes := [describe_trace(workload.summary)] if workload.summary else []:
            tell(*notes)
        activity = Activity(workload.config) if html else None
        with showing_progress(workload) as on_step:
            report = run_replay(workload, target, on_step, activity)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report, Console())
    if html and activity:
        title = f"Replay of {file.name if file else 'the built-in workload'}"
        with reporting():
            write_report(html, activity, title, [*notes, *describe_run(report)])
