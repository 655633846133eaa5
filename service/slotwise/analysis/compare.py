"""`slotwise compare`: whether a change has made an engine's steps quicker."""

from collections.abc import Iterator, Mapping
from math import copysign, hypot
from typing import Any

from slotwise.analysis.tuning.inputs import LATEST, read_inputs
from slotwise.analysis.tuning.playback import play
from slotwise.analysis.tuning.saving import describe_money, in_money
from slotwise.planner.errors import FileError
from slotwise.stats.comparison import MIN_OVERLAP, MIN_STEPS, Comparison, compare_times
from slotwise.stats.shapes import shapes_hash
from slotwise.stats.step_times import StepTimes
from slotwise.views.names import model_name

EXIT_STATUS = {"faster": 0, "slower": 3, "no clear difference": 4, "too little data": 4}
_LEAST_CHANGE = 0.01  # Over very many steps, even a trace of unlike traffic would pass for a change.


def compare(
    sources: tuple[str, str], shapes: tuple[str | None, str | None], model: str | None, device_hour_price: float | None
) -> dict[str, Any]:
    """The report in its JSON form."""
    (before, was), (after, now) = (_read(source, each, model) for source, each in zip(sources, shapes, strict=True))
    report: dict[str, Any] = {"version": 1, "before": before, "after": after, "verdict": "too little data"}
    found = compare_times(was, now)
    for side, overlap, count in zip(
        (before, after), *((found.overlap, found.num_steps) if found else [(0, 0)] * 2), strict=True
    ):
        side |= {"compared_share": overlap, "compared_steps": count}
    if not found or min(found.num_steps) < MIN_STEPS or min(found.overlap) < MIN_OVERLAP:
        return report
    before["like_step_ms"], after["like_step_ms"] = found.before_ms, found.after_ms
    is_clear = _is_clear(found)
    report |= _change(found)
    # New shapes cannot have moved the steps that they leave alone, so those show what else has changed.
    control = compare_times(was, now, only_unchanged=True) if before["shapes"] != after["shapes"] else None
    if control and min(control.num_steps) >= MIN_STEPS and _is_clear(control):
        report["unchanged_steps"] = _change(control)
        beyond = copysign(1, found.change) * (found.change - control.change)
        is_clear = is_clear and beyond > hypot(found.margin, control.margin)
    report["verdict"] = "no clear difference" if not is_clear else "faster" if found.change < 0 else "slower"
    if device_hour_price is not None and is_clear:
        report["money"] = in_money(-found.change, device_hour_price)
    return report


def comparison_lines(report: Mapping[str, Any]) -> Iterator[str]:
    before, after = report["before"], report["after"]
    for name, side in ("Before:", before), ("After: ", after):
        mean = f" of {side['step_ms']:.4g} ms on average" if side["timed_steps"] else ""
        model = model_name(side["model"]) or "unnamed"
        yield f"{name} model {model}, shapes {side['shapes']}, {side['timed_steps']:,} timed steps{mean}"
    if before["timed_steps"] and after["timed_steps"]:
        shares = f"{before['compared_share']:.0%} of the time before, and {after['compared_share']:.0%} after"
        yield f"The kinds of step that both have hold {shares}."
    if "change" not in report:
        yield f"Too little data: each side needs {MIN_STEPS} timed steps, and half its time, in kinds that both have."
        return
    (low, high), verdict = report["interval"], report["verdict"].capitalize()
    yield f"Like steps take {before['like_step_ms']:.4g} ms before, and {after['like_step_ms']:.4g} ms after."
    yield f"{verdict}: their time changes by {report['change']:+.1%} (95% interval {low:+.1%} to {high:+.1%})."
    if control := report.get("unchanged_steps"):
        yield f"Steps whose padding and graph stayed the same changed by {control['change']:+.1%}."
        yield "So something other than the shapes has changed, such as the machine's speed."
    if "money" in report:
        yield describe_money(report["money"])


def _is_clear(found: Comparison) -> bool:
    return abs(found.change) > max(found.margin, _LEAST_CHANGE)


def _change(found: Comparison) -> dict[str, Any]:
    return {"change": found.change, "interval": [found.change - found.margin, found.change + found.margin]}


def _read(source: str, shapes: str | None, model: str | None) -> tuple[dict[str, Any], StepTimes]:
    inputs = read_inputs([source], {}, model, shapes=shapes or LATEST)
    if any(part.unit == "requests" for parts in inputs.workers for part in parts):
        raise FileError(
            f"{source}: is a request trace, which has no step times; give a recording, a histogram or a URL"
        )
    times = play(inputs, {}).fitted.times
    described = {"source": source, "model": inputs.config.model, "shapes": shapes_hash(inputs.config)}
    return described | {"timed_steps": times.steps, "step_ms": times.microseconds / 1000 / max(times.steps, 1)}, times
