"""`slotwise tune`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.options import (
    Columns,
    ConfigFile,
    DeviceHourPrice,
    Duration,
    GaudiEnv,
    Model,
    RateScale,
    Replicas,
    RequestRate,
    Start,
    StepTime,
    TimeUnit,
    flag,
    read_settings,
    reporting,
    require_number,
    tell,
)
from slotwise.planner.errors import ConfigError
from slotwise.planner.limits import INT32_MAX, MAX_BUCKETS, MAX_CAPTURE_SIZE

_COUNT = {"min": 1, "max": MAX_BUCKETS}


def tune(
    files: Annotated[
        list[str] | None,
        typer.Argument(help="Recordings or folders of them, request traces, histograms or their URLs."),
    ] = None,
    out: Annotated[Path | None, flag("out", "Write the bucket file or the capture sizes here, if they help.")] = None,
    force: Annotated[bool, flag("force", "Write them even if they do not help, as to shorten the warm-up.")] = False,
    profile: Annotated[
        str | None, flag("profile", "cuda (a trace's default), cuda-v2, gaudi, ascend or ascend-310p.")
    ] = None,
    vllm: Annotated[
        str | None, flag("vllm", "The release to fit for, such as 0.36. Default: the input's; for a trace, 0.33.")
    ] = None,
    config: ConfigFile = None,
    gaudi_env: GaudiEnv = False,
    model: Model = None,
    budget: Annotated[int | None, flag("budget", "The most shapes. Default: as many as now.", **_COUNT)] = None,
    prompt_budget: Annotated[
        int | None, flag("prompt-budget", "The most prompt buckets or prefill sizes.", **_COUNT)
    ] = None,
    decode_budget: Annotated[int | None, flag("decode-budget", "The most decode buckets or sizes.", **_COUNT)] = None,
    max_capture_size: Annotated[
        int | None,
        flag(
            "max-capture-size",
            "The largest graph, in tokens. Default: as now, or up to 4 times that with step times.",
            min=1,
            max=MAX_CAPTURE_SIZE,
        ),
    ] = None,
    allow_larger_buckets: Annotated[
        bool, flag("allow-larger-buckets", "Let a bucket take more memory than the present largest.")
    ] = False,
    columns: Columns = None,
    time_unit: TimeUnit = None,
    request_rate: RequestRate = None,
    start: Start = None,
    duration: Duration = None,
    replicas: Replicas = 1,
    rate_scale: RateScale = 1,
    step_time: StepTime = None,
    no_graph_cost: Annotated[
        int, flag("no-graph-cost", "Without times: a missing graph's cost in tokens.", min=0, max=INT32_MAX)
    ] = 256,
    warm_up_s: Annotated[
        float | None,
        flag("warm-up-seconds", "For each shape. Default: as measured, or 14 a bucket, 0.25 a capture size.", min=0),
    ] = None,
    device_hour_price: DeviceHourPrice = None,
    html: Annotated[
        Path | None, flag("report", "Also write the report and the load's views to this HTML file.")
    ] = None,
    checked: Annotated[
        Path | None,
        flag("check", "Fit nothing, but say whether this file suits a config, and whether a URL's engines run it."),
    ] = None,
    as_json: Annotated[bool, flag("json", "Print the report as JSON.")] = False,
) -> None:
    """Fit buckets or capture sizes to a load, and write them as the engine loads them."""
    from rich.console import Console

    from slotwise.analysis.pace import read_pace
    from slotwise.analysis.report import require_writable, write_report
    from slotwise.analysis.traces.reading import read_options
    from slotwise.analysis.tuning import engine_file, fit
    from slotwise.analysis.tuning.check import check, check_lines
    from slotwise.analysis.tuning.inputs import read_inputs
    from slotwise.analysis.tuning.interface import Options
    from slotwise.analysis.tuning.release import has_two_lists
    from slotwise.analysis.tuning.text import print_tuning
    from slotwise.views.activity import Activity
    from slotwise.views.tuning import tuning_section

    files, settings = files or [], read_settings(config, gaudi_env) | ({"profile": profile} if profile else {})
    with reporting():
        two_lists = None if vllm is None else has_two_lists(vllm)
        reading = read_options(columns, time_unit, request_rate, start, duration)
        if checked:
            if out or html or not (files or config or profile or gaudi_env or vllm):
                raise ConfigError("writes nothing, and needs --config or an input to compare with", "--check")
            result = check(checked, files, settings, model, two_lists, reading)
            print(json.dumps(result) if as_json else "\n".join(check_lines(checked, result)))
            raise typer.Exit(0 if result["matches"] else 1)
        if not files:
            raise ConfigError("needs an input, as in: slotwise tune recording.jsonl --out shapes.txt")
        if warm_up_s is not None and not math.isfinite(warm_up_s * MAX_BUCKETS):
            raise ConfigError("must be a finite number", "--warm-up-seconds")
        require_number(device_hour_price, "--device-hour-price")
        pace = read_pace(replicas, rate_scale, step_time)
        inputs = read_inputs(files, settings, model, two_lists, pace, reading=reading, say=tell)
        others = [config, *map(Path, files), *(Path(part.name) for parts in inputs.workers for part in parts)]
        if out:
            require_writable(out, *others, flag="--out")
        if html:
            require_writable(html, out, out and engine_file.record_path(out), *others)

        options = Options(
            no_graph_cost,
            budget,
            prompt_budget,
            decode_budget,
            max_capture_size,
            warm_up_s,
            allow_larger_buckets,
            device_hour_price,
        )
        activity = Activity(inputs.config) if html else None
        shapes, report = fit.tune(inputs, options, tell, activity)
        report |= {"out": None, "apply": None}
        if out and (report["helps"] or force):
            engine_file.write_shapes(out, inputs.config, shapes)
            report |= {"out": str(out), "apply": engine_file.apply_line(out, shapes)}
        if device_hour_price is not None and not report["time"]:
            report["notes"].append("There is no figure in money, since that needs step times.")
        if as_json:
            print(json.dumps(report))
        else:
            print_tuning(report, Console(markup=False, emoji=False, highlight=False))
        if html and activity:
            title = f"Tuning of {', '.join(Path(name).name for name in files)}"
            write_report(html, activity, title, tuning=tuning_section(report))
