"""Recordings: a header line, then one step a line."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from slotwise.analysis.files import Line, is_cut_short, json_objects, read_lines
from slotwise.analysis.split_sizes import ONE_LIST_SETTINGS, as_two_lists
from slotwise.client import Config
from slotwise.planner.cache_faults import CacheFaultError
from slotwise.planner.errors import ConfigError, FileError, InputError, StepError, brief
from slotwise.planner.layouts import foreign_settings, layout_of
from slotwise.planner.requests.snapshot import Snapshot, restore_snapshot
from slotwise.planner.requests.snapshot_json import snapshot_from_dict, state_to_dict
from slotwise.planner.requests.state import RequestState
from slotwise.planner.settings.profiles import PROFILES, TWO_LIST_SETTINGS
from slotwise.planner.step import Step
from slotwise.wire import RECORDING_VERSION as VERSION


class NumberedStep(NamedTuple):
    line: int | None  # None if the step is not from a file.
    fields: dict[str, Any]  # The JSON form.
    step: Step


class Recording:
    def __init__(self, lines: Iterable[Line], num_steps: int | None = None) -> None:
        """Steps that a live sidecar adds once they have been counted are left out."""
        self._header_line, header = next(json_objects(lines))
        self._lines, self._num_steps = lines, num_steps
        if header.keys() - {"state"} != {"version", "config"} or not isinstance(header["config"], dict):
            problem = f'a recording starts with {{"version": {VERSION}, "config": {{...}}}}, but this has the keys '
            raise FileError(problem + brief(list(header)), self._header_line)
        if header["version"] not in range(1, VERSION + 1):
            problem = f"version: {brief(header['version'])} is not supported; this release reads 1 to {VERSION}"
            raise FileError(problem, self._header_line)
        if header["version"] == 1 and "state" in header:
            raise FileError("state: needs version 2", self._header_line)
        self._settings: dict[str, Any] = header["config"]
        self._state = header.get("state")

    def __len__(self) -> int:
        if self._num_steps is None:
            self._num_steps = sum(1 for _ in self._lines) - 1
        return self._num_steps

    def config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        try:
            config = Config.from_dict(self._settings)
        except ConfigError as error:
            raise FileError(f"config: {error}", self._header_line) from None
        return overridden(self._settings, overrides) if overrides else config

    def snapshot(self, config: Config) -> bytearray | None:
        """The state before the first step, for a planner with this config. None at a worker's start."""
        if self._state is None:
            return None
        try:
            recorded = self.config()
            state = state_to_dict(Snapshot(recorded, _checked_snapshot(recorded, self._state)))
            return _checked_snapshot(config, _reseated(state, config))
        except InputError as error:
            field = error.field if str(error.field).startswith("state") else f"state.{error.field}"
            raise FileError(InputError(error.problem, field, error.req_id), self._header_line) from None

    def steps(self) -> Iterator[NumberedStep]:
        end = None if self._num_steps is None else 1 + self._num_steps
        for line, fields in json_objects(islice(self._lines, 1, end)):
            with at_line(line):
                step = Step.from_dict(fields)
            yield NumberedStep(line, fields, step)


def _checked_snapshot(config: Config, state: object) -> bytearray:
    snapshot = snapshot_from_dict(config, state)
    restore_snapshot(RequestState(config), snapshot)
    return snapshot


def _reseated(state: dict[str, Any], config: Config) -> dict[str, Any]:
    """A user's settings may have fewer rows than the worker had, which need not matter to the steps that follow."""
    requests, row_order = state["requests"], state["row_order"][: config.max_num_seqs]
    if any(request["fixed_row"] >= config.max_tracked_requests for request in requests):
        requests = [request | {"fixed_row": row} for row, request in enumerate(requests)]
    seated = set(row_order) if config.num_spec_tokens else set()
    requests = [request if request["id"] in seated else request | {"num_draft_tokens": 0} for request in requests]
    return state | {"requests": requests, "row_order": row_order}


def recordings_in(folder: Path) -> list[Path]:
    paths = sorted([*folder.glob("*.jsonl"), *folder.glob("*.jsonl.gz")])
    if not paths:
        raise FileError("has no recordings, whose names end in .jsonl")
    return paths


def read_if_begun(path: Path) -> Recording | None:
    """For a file in a sidecar's folder, which may not have its first step yet."""
    lines = read_lines(path)
    first = [*islice(lines, 3)] if lines.head(2**16).strip() else []
    if len(first) > 2 or (len(first) == 2 and not is_cut_short(first[1][1])):
        return Recording(lines)
    logging.getLogger(__name__).warning("%s: has no whole step, and is left out", path)
    return None


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A stored config under a user's settings."""
    config, kept = Config.from_dict(settings), dict(settings)
    if (profile := overrides.get("profile")) not in (None, config.profile) and profile in list(PROFILES):
        # A header may spell out what its profile implied. Another profile must win over that.
        implied, foreign = PROFILES[config.profile], foreign_settings(PROFILES[profile]["layout"])
        kept = {key: value for key, value in kept.items() if key not in foreign and implied.get(key, ...) != value}
        kept["kv_groups"] = config.kv_groups  # The recorded block ids mean nothing under another size.
    if overrides.keys() & {"bucketing", "bucket_file"}:  # The header's own buckets would win over these.
        kept |= dict.fromkeys(("bucket_file", "prompt_buckets", "decode_buckets"))
    if any(overrides.get(name) is not None for name in TWO_LIST_SETTINGS):  # A single stored list would clash.
        kept |= dict.fromkeys(ONE_LIST_SETTINGS)
    elif config.has_two_graph_lists and not overrides.keys() & set(TWO_LIST_SETTINGS):
        return _two_lists_overridden(config, kept | dict.fromkeys(ONE_LIST_SETTINGS), overrides)
    return Config.from_dict({**kept, **overrides})


def _two_lists_overridden(stored: Config, kept: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    """Another runner gets the union of the stored lists. A user's single list is split, as the engine would do."""
    has_own_sizes = bool(overrides.keys() & set(ONE_LIST_SETTINGS))
    settings = kept | dict.fromkeys(TWO_LIST_SETTINGS) | dict(overrides)
    one_list = Config.from_dict(settings)
    if "capture_sizes" not in layout_of(one_list).settings:
        return one_list
    if one_list.graph_rule != "v2":
        return one_list if has_own_sizes else Config.from_dict(settings | {"capture_sizes": stored.capture_sizes})
    return Config.from_dict({**kept, **overrides, **(as_two_lists(one_list) if has_own_sizes else {})})


@contextmanager
def at_line(line: int | None) -> Iterator[None]:
    """Blame a refused step on its line, if it has one."""
    try:
        yield
    except StepError as error:
        if line is None:
            raise
        others = error.faults[1:] if isinstance(error, CacheFaultError) else ()
        raise FileError("\n  also ".join(map(str, (error, *others))), line) from None
