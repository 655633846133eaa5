"""The `slotwise` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from slotwise.planner.errors import ConfigError, FileError, InputError, SlotwiseError

app = typer.Typer(
    help="Turn an LLM scheduler's steps into checked batches, and measure their padding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _flag(name: str, description: str, **options: Any) -> Any:
    """Every flag is also a variable."""
    return typer.Option(f"--{name}", envvar=f"SLOTWISE_{name.upper().replace('-', '_')}", help=description, **options)


GaudiEnv = Annotated[bool, _flag("gaudi-env", "Take settings from vllm-gaudi's VLLM_* bucket variables.")]
ConfigFile = Annotated[Path | None, _flag("config", "A JSON object of config fields, which override the defaults.")]


@contextmanager
def _reporting(path: Path | None = None) -> Iterator[None]:
    """Exit with 2 on bad input, and with 1 on any other failure."""
    try:
        yield
    except SlotwiseError as error:
        where = f"{path}: " if path and isinstance(error, FileError) else ""
        typer.echo(f"slotwise: {where}{error}", err=True)
        raise typer.Exit(2 if isinstance(error, (InputError, FileError)) else 1) from None


def _settings(config: Path | None, gaudi_env: bool) -> dict[str, Any]:
    """The file wins over the variables."""
    from slotwise.analysis.files import read_json_object
    from slotwise.client import read_gaudi_env

    with _reporting(config):
        variables, file = read_gaudi_env() if gaudi_env else {}, read_json_object(config) if config else {}
    settings: dict[str, Any] = _merged(variables, file)
    return settings


def _merged(under: Any, over: Any) -> Any:
    if not isinstance(under, dict) or not isinstance(over, dict):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


@app.callback()
def _log_warnings() -> None:
    logging.basicConfig(format="slotwise: warning: %(message)s")


@app.command()
def serve(
    grpc: Annotated[str, _flag("grpc", "unix:///path or HOST:PORT. Port 0 picks a free one.")] = "127.0.0.1:9470",
    http: Annotated[str, _flag("http", "HOST:PORT for health, metrics and debugging.")] = "127.0.0.1:9471",
    verify: Annotated[bool, _flag("verify", "Verify live plans, off the reply path.")] = False,
    max_workers: Annotated[int, _flag("max-workers", "Workers that may attach at once.", min=1, max=4096)] = 128,
) -> None:
    """Run the sidecar."""
    from slotwise.server.serve import serve as run_sidecar

    with _reporting():
        run_sidecar(grpc, http, verify, max_workers)


@app.command()
def plan(
    file: Annotated[Path, typer.Argument(help="A recording: a header line, then one step a line.")],
    block_table: Annotated[bool, _flag("block-table", "Also print each flat batch's dense block tables.")] = False,
) -> None:
    """Print the plan of each step in a recording, as one line of JSON."""
    from slotwise.analysis.files import read_lines
    from slotwise.analysis.recording import Recording, at_line
    from slotwise.client import FlatBatch, connect

    with _reporting(file):
        recording = Recording(read_lines(file))
        with connect("embedded", recording.config()) as planner:
            for line, _, step in recording.steps():
                with at_line(line):
                    planned = planner.plan(step)
                fields = planned.to_dict()
                for batch, batch_fields in zip(planned.batches if block_table else (), fields["batches"], strict=False):
                    if isinstance(batch, FlatBatch):
                        batch_fields["block_table"] = [table.ravel().tolist() for table in batch.block_table]
                print(json.dumps(fields))


@app.command()
def replay(
    file: Annotated[
        Path | None, typer.Argument(help="A recording, an Azure CSV or a Mooncake trace. Default: a built-in workload.")
    ] = None,
    profile: Annotated[
        str | None, _flag("profile", "cuda (the default), cuda-v2, gaudi, ascend or ascend-310p.")
    ] = None,
    config: ConfigFile = None,
    target: Annotated[
        str | None, _flag("target", "A sidecar's address, or embedded. Default: start a sidecar.")
    ] = None,
    limit: Annotated[int | None, _flag("limit", "Replay only this many requests.", min=1)] = None,
    as_json: Annotated[bool, _flag("json", "Print the report as JSON.")] = False,
    gaudi_env: GaudiEnv = False,
) -> None:
    """Run a workload through a sidecar, verify every plan, and report the waste."""
    from rich.console import Console

    from slotwise.analysis.progress import showing_progress
    from slotwise.analysis.replay import replay as run_replay
    from slotwise.analysis.report import print_report
    from slotwise.analysis.workloads import load_workload

    # Unwind as for Ctrl-C, so that the child sidecar and its folder are cleared away.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    settings = _settings(config, gaudi_env)
    with _reporting(file):
        try:
            workload = load_workload(file, settings | ({"profile": profile} if profile else {}), limit)
        except ConfigError as error:
            source = "--profile" if profile and error.field == "profile" else str(config) if config else None
            raise ConfigError(str(error), source) from None
        with showing_progress(workload) as on_step:
            report = run_replay(workload, target, on_step)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report, Console())


@app.command()
def buckets(
    config: ConfigFile = None,
    num_blocks: Annotated[int | None, _flag("num-blocks", "Blocks in the cache, unless --config has them.")] = None,
    bucket_file: Annotated[Path | None, _flag("bucket-file", "A vllm-gaudi bucket file.")] = None,
    profile: Annotated[str | None, _flag("profile", "gaudi (the default).")] = None,
    gaudi_env: GaudiEnv = False,
    as_json: Annotated[bool, _flag("json", "Print the shapes and gaps as JSON.")] = False,
) -> None:
    """Print the shapes that a padded config warms, and any reachable load that none covers."""
    from slotwise.analysis.bucket_report import bucket_lines, bucket_report
    from slotwise.client import Config

    flags = {"num_blocks": num_blocks, "bucket_file": bucket_file, "profile": profile}
    settings = {"profile": "gaudi"} | _settings(config, gaudi_env)
    settings |= {name: value for name, value in flags.items() if value is not None}
    with _reporting():
        if settings.get("num_blocks") is None:
            raise ConfigError("is required, since decode buckets depend on it: pass --num-blocks", "num_blocks")
        resolved = Config.from_dict(settings)
        if resolved.layout != "padded":
            raise ConfigError(f"{resolved.profile} has capture sizes, not buckets", "profile")
    report = bucket_report(resolved)
    print(json.dumps(report) if as_json else "\n".join(bucket_lines(report)))


if __name__ == "__main__":
    app()
