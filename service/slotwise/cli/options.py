"""The flags and the error reporting that commands share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from slotwise.planner.errors import ConfigError, FileError, InputError, SlotwiseError


def flag(name: str, description: str, **options: Any) -> Any:
    """Every flag can also be set by an environment variable."""
    return typer.Option(f"--{name}", envvar=f"SLOTWISE_{name.upper().replace('-', '_')}", help=description, **options)


GaudiEnv = Annotated[bool, flag("gaudi-env", "Take settings from vllm-gaudi's VLLM_* bucket variables.")]
Profile = Annotated[str | None, flag("profile", "cuda (the default), cuda-v2, gaudi, ascend or ascend-310p.")]
Target = Annotated[
    str | None, flag("target", "A sidecar's unix:///path or HOST:PORT, or embedded. Default: start a sidecar.")
]
ConfigFile = Annotated[Path | None, flag("config", "A JSON file of settings, or vLLM's --compilation-config.")]
Model = Annotated[str | None, flag("model", "Take only this model's recordings and histograms.")]
DeviceHourPrice = Annotated[
    float | None, flag("device-hour-price", "What one device costs an hour, to give the gain in money.", min=0, max=1e9)
]
Replicas = Annotated[int, flag("replicas", "The engines that share a trace's requests. One is simulated.", min=1)]
RateScale = Annotated[float, flag("rate-scale", "Makes a trace's requests arrive this many times as fast.")]
StepTime = Annotated[
    str | None, flag("step-time", "A simulated step's milliseconds, plus any for each token. Default: 25+0.025.")
]
Columns = Annotated[str | None, flag("columns", "TIME,PROMPT,OUTPUT: the column names of a trace in another format.")]
TimeUnit = Annotated[str | None, flag("time-unit", "s, ms, us or ns: the unit of a trace's times.")]
RequestRate = Annotated[float | None, flag("request-rate", "Make up a trace's arrivals, this many a second.")]
Start = Annotated[str | None, flag("start", "Take a trace from this long after its first request, such as 36h.")]
Duration = Annotated[str | None, flag("duration", "Take only this much of a trace, such as 30m.")]


def tell(line: str) -> None:
    """Beside the report, which is on standard output."""
    typer.echo(line, err=True)


def _say(problem: str) -> None:
    typer.echo(f"slotwise: {problem}", err=True)


@contextmanager
def reporting(path: Path | None = None, say: Callable[[str], None] = _say) -> Iterator[None]:
    """Exit with 2 on bad input, and with 1 on any other failure."""
    try:
        yield
    except SlotwiseError as error:
        where = f"{path}: " if path and isinstance(error, FileError) else ""
        say(f"{where}{error}")
        raise typer.Exit(2 if isinstance(error, (InputError, FileError)) else 1) from None


def require_number(value: float | None, name: str) -> None:
    """NaN passes an option's bounds."""
    if value is not None and math.isnan(value):
        raise ConfigError("must be a number", name)


def read_settings(config: Path | None, gaudi_env: bool) -> dict[str, Any]:
    """The file wins over the variables."""
    from slotwise.analysis.engine_config import as_settings
    from slotwise.analysis.files import json_object, read_text
    from slotwise.client import read_gaudi_env

    with reporting(config):
        variables = read_gaudi_env() if gaudi_env else {}
        # vLLM takes its config on the command line, so it may be pasted here as it is.
        text = "{}" if not config else str(config) if str(config).startswith("{") else read_text(config)
        file = as_settings(json_object(text))
    settings: dict[str, Any] = _merged(variables, file)
    return settings


def _merged(under: Any, over: Any) -> Any:
    if not isinstance(under, dict) or not isinstance(over, dict):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}
