"""`slotwise compare`."""

import json
from typing import Annotated

import typer

from slotwise.cli.options import DeviceHourPrice, Model, flag, reporting, require_number

_SOURCE = "A recording or a folder of them, a saved histogram, or a sidecar's URL."
_SHAPES = "Take the engines whose shapes have this hash. Default: those that run now, or ran last."


def compare(
    before: Annotated[str, typer.Argument(help=_SOURCE)],
    after: Annotated[str, typer.Argument(help=_SOURCE)],
    before_shapes: Annotated[str | None, flag("before-shapes", _SHAPES)] = None,
    after_shapes: Annotated[str | None, flag("after-shapes", _SHAPES)] = None,
    model: Model = None,
    device_hour_price: DeviceHourPrice = None,
    as_json: Annotated[bool, flag("json", "Print the report as JSON.")] = False,
) -> None:
    """Say whether like steps take less time after a change. Exits with 0 if faster, 3 if slower, and 4 if unclear."""
    from slotwise.analysis import compare as comparing

    with reporting():
        require_number(device_hour_price, "--device-hour-price")
        report = comparing.compare((before, after), (before_shapes, after_shapes), model, device_hour_price)
    print(json.dumps(report) if as_json else "\n".join(comparing.comparison_lines(report)))
    raise typer.Exit(comparing.EXIT_STATUS[report["verdict"]])
