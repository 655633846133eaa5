"""`tune --check`: whether a file still suits a config, and whether the engines behind a URL run it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from slotwise.analysis.traces.reading import Reading
from slotwise.analysis.tuning.download import is_url
from slotwise.analysis.tuning.engine_file import read_record, read_shapes
from slotwise.analysis.tuning.fit import with_shapes
from slotwise.analysis.tuning.fitted_for import differences, fitted_for
from slotwise.analysis.tuning.graph_lists import DECODE, PREFILL
from slotwise.analysis.tuning.inputs import naming, read_inputs
from slotwise.analysis.tuning.release import for_release
from slotwise.analysis.tuning.size_tuner import NUM_LISTS
from slotwise.client import Config
from slotwise.planner.errors import brief, field_name
from slotwise.planner.settings.profiles import TWO_LIST_SETTINGS
from slotwise.stats.shapes import shapes_hash

# What a trace would have settled. Any other setting that is left out has its default, as it would in a worker.
_FROM_RECORD = ("profile", "num_blocks", "max_model_len")


def check(
    path: Path,
    sources: Sequence[str],
    settings: dict[str, Any],
    model: str | None,
    two_lists: bool | None,
    reading: Reading,
) -> dict[str, Any]:
    """The other config is the inputs', or without any the one that `settings` make."""
    with naming(path):
        record = read_record(path)
    assumed = [] if sources else [name for name in _FROM_RECORD if name in record and settings.get(name) is None]
    live = []
    if sources:
        inputs = read_inputs(sources, settings, model, two_lists, reading=reading)
        config, live = inputs.config, [each for each in inputs.origins if is_url(each.name)]
    else:
        settings = {"num_blocks": 1} | settings | {name: record[name] for name in assumed}
        names_sizes = any(settings.get(name) is not None for name in ("capture_sizes", PREFILL, DECODE))
        if two_lists is None and record.get(NUM_LISTS) == 2 and not names_sizes:  # Then nothing tells the release.
            two_lists = Config.from_dict(settings | dict.fromkeys(TWO_LIST_SETTINGS)).graph_rule == "v2" or None
            assumed += [NUM_LISTS] if two_lists else []
        config = Config.from_dict(for_release(settings, two_lists, Config.from_dict))
    changed = differences(record, fitted_for(config))
    result = {
        "version": 1,
        "matches": not changed,
        "differences": {name: {"fitted": was, "now": now} for name, (was, now) in changed.items()},
        "not_compared": assumed,
    }
    if live and not changed.keys() & {"layout", NUM_LISTS}:
        with naming(path):
            shapes = read_shapes(path)
        engines = [
            {"url": each.name, "runs": shapes_hash(each.config), "file": shapes_hash(with_shapes(each.config, shapes))}
            for each in live
            if each.num_workers
        ]
        is_running = {each["url"] for each in engines} == {each.name for each in live}
        is_running &= all(each["runs"] == each["file"] for each in engines)
        result |= {"matches": is_running and not changed, "is_running": is_running, "engines": engines}
    return result


def check_lines(path: Path, result: Mapping[str, Any]) -> Iterator[str]:
    yield f"{path} was fitted for {'this config.' if not result['differences'] else 'another config. Tune again.'}"
    for name, values in result["differences"].items():
        yield f"  {field_name(name)}: fitted for {brief(values['fitted'])}, now {brief(values['now'])}"
    if result["not_compared"]:
        yield f"Not given, and so not compared: {', '.join(result['not_compared'])}"
    if "is_running" in result:
        yield (
            "Every engine runs its shapes." if result["is_running"] else "An engine runs others, or none is attached."
        )
        for each in result["engines"]:
            other = "" if each["runs"] == each["file"] else f", not {each['file']}"
            yield f"  {each['url']}: runs {each['runs']}{other}"
