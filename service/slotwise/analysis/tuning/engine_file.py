"""The file that an engine loads, the record of what it was fitted for, and the line that applies it."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slotwise.analysis.bucket_report import BLOCKS, bucket_file_lines
from slotwise.analysis.files import json_object, read_text
from slotwise.analysis.report import writing
from slotwise.analysis.tuning.fitted_for import fitted_for
from slotwise.analysis.tuning.graph_lists import DECODE, PREFILL
from slotwise.analysis.tuning.interface import Shapes
from slotwise.analysis.tuning.size_tuner import NUM_LISTS
from slotwise.planner.config import Config
from slotwise.planner.errors import FileError, brief
from slotwise.planner.layouts.padded.buckets.file import parse_bucket_file
from slotwise.wire import SLICING, TUNED_HEADER

VERSION = 1
# Each list of sizes, by its name in a config, and its key in vLLM's compilation config.
_KEYS = {"capture_sizes": "cudagraph_capture_sizes", PREFILL: PREFILL, DECODE: DECODE}
# The plugin sees to this itself, but an engine may not have Slotwise installed.
_NO_SLICING = f"{SLICING}=false"


def record_path(path: Path) -> Path:
    """vLLM takes neither comments nor unknown keys, so the record of capture sizes lies beside them."""
    return Path(f"{path}.fit")


def write_shapes(path: Path, config: Config, shapes: Shapes) -> None:
    record: dict[str, Any] = {"version": VERSION, "config": fitted_for(config)}
    with writing(path, "--out"):
        if sizes := _compilation_config(shapes):
            record_path(path).write_text(f"{TUNED_HEADER}{json.dumps(record | sizes)}\n")
            path.write_text(json.dumps(sizes) + "\n")
        else:
            lines = [TUNED_HEADER + json.dumps(record), f"# Load this with {_NO_SLICING}.", *_bucket_lines(shapes)]
            path.write_text("\n".join(lines) + "\n")


def apply_line(path: Path, shapes: Shapes) -> str:
    if sizes := _compilation_config(shapes):
        return shlex.join(["--compilation-config", json.dumps(sizes)])
    return f"export VLLM_BUCKETING_FROM_FILE={shlex.quote(str(path.absolute()))} {_NO_SLICING}"


def read_record(path: Path) -> dict[str, Any]:
    """The settings that the file was fitted for."""
    text = read_text(path)
    sizes = _sizes_in(json_object(text)) if text.lstrip().startswith("{") else None
    if sizes is not None:
        text = read_text(record_path(path)) if record_path(path).exists() else ""
    line = next((line for line in text.splitlines() if line.startswith(TUNED_HEADER)), None)
    if line is None:
        missing = "it has no header comment" if sizes is None else f"{record_path(path)} is not beside it"
        raise FileError(f"does not say what it was fitted for: {missing}, as `slotwise tune` writes")
    record = json_object(line.removeprefix(TUNED_HEADER))
    if record.get("version") != VERSION:
        raise FileError(f"version: {brief(record.get('version'))} is not supported; this release reads {VERSION}")
    if _sizes_in(record) != (sizes or {}):
        raise FileError(f"has other sizes than {record_path(path)} was written for")
    settings = record.get("config")
    if not isinstance(settings, dict) or "layout" not in settings:
        raise FileError(f"config: {brief(settings)} is not what `slotwise tune` records")
    # Records that are older than the two lists do not say how many they have.
    return settings if sizes is None else settings | {NUM_LISTS: len(sizes)}


def read_shapes(path: Path) -> Shapes:
    """Of a file that `read_record` takes."""
    if (text := read_text(path)).lstrip().startswith("{"):
        return {name: sizes[key] for sizes in [json_object(text)] for name, key in _KEYS.items() if key in sizes}
    return dict(zip(("prompt_buckets", "decode_buckets"), parse_bucket_file(text), strict=True))


def _compilation_config(shapes: Shapes) -> dict[str, list[int]]:
    return {key: shapes[name] for name, key in _KEYS.items() if name in shapes}


def _sizes_in(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: fields[key] for key in _KEYS.values() if key in fields}


def _bucket_lines(shapes: Shapes) -> Iterator[str]:
    for name, blocks in BLOCKS.items():
        yield f"\n# {name.capitalize()} buckets: (rows, query tokens, {blocks})"
        yield from bucket_file_lines(shapes[f"{name}_buckets"])
