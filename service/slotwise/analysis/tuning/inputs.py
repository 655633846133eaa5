"""What `tune` is given: traces, recordings, folders of recordings and histograms, under one config."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from slotwise.analysis.files import Lines, json_object, read_lines
from slotwise.analysis.pace import DEFAULT_PACE, Pace
from slotwise.analysis.recording import Recording, overridden, read_if_begun, recordings_in
from slotwise.analysis.simulator import size_to_trace
from slotwise.analysis.traces import TraceRequest
from slotwise.analysis.traces.reader import describe_trace
from slotwise.analysis.traces.reading import DEFAULT_READING, Reading
from slotwise.analysis.tuning.assumptions import baseline_lines, simulation_lines, span_lines
from slotwise.analysis.tuning.baseline import Origin, origin_of_recordings, running_now
from slotwise.analysis.tuning.download import download, is_url
from slotwise.analysis.tuning.fitted_for import differences, fitted_for
from slotwise.analysis.tuning.release import for_release
from slotwise.analysis.tuning.size_tuner import NUM_LISTS
from slotwise.analysis.workloads import RecordedWorkload, SimulatedWorkload, Workload, read_load, require_default
from slotwise.planner.config import Config
from slotwise.planner.errors import FileError, brief
from slotwise.stats.shapes import IDENTITY, ShapeHistogram, read_shapes_document, shapes_hash
from slotwise.views.names import model_name
from slotwise.wire import MAX_PLAIN_BYTES

logger = logging.getLogger(__name__)

MIN_REQUESTS = 50
LATEST = "latest"
# These decide the needs themselves, which only steps could give again.
_DECIDING_NEEDS = (
    *("layout", "block_size", "decode_block_size", "num_spec_tokens", "merged_prefill", "contiguous_pa", "pcp_size"),
)
_HISTOGRAM = re.compile(r'\s*\{.*"(histograms|needs)"\s*:\s*[\[{]', re.DOTALL)


class Part(NamedTuple):
    """A trace, or one file of a worker's steps. It is opened again for each run, so that only one is in memory."""

    name: str
    config: Config
    unit: str
    total: int
    open: Callable[[dict[str, Any]], Workload | None]  # Takes further overrides.
    is_as_recorded: bool = False  # No setting is overridden, so what an engine said that it ran still holds.


class Inputs(NamedTuple):
    config: Config
    workers: list[list[Part]]  # Each one's parts are in order.
    histograms: list[ShapeHistogram]
    origins: list[Origin]  # Of every config that was read.
    assumptions: list[str]


def read_inputs(
    sources: Sequence[str],
    settings: dict[str, Any],
    model: str | None = None,
    two_lists: bool | None = None,
    pace: Pace = DEFAULT_PACE,
    shapes: str | None = None,
    reading: Reading = DEFAULT_READING,
    say: Callable[[str], None] = lambda _: None,
) -> Inputs:
    """`settings` override each input's config. With `model`, inputs that name another are left out.

    `two_lists` says whether the release to fit for has two lists of graphs. None leaves that to the inputs.
    With `shapes`, only the inputs whose shapes have that hash are taken, or for LATEST those of the baseline.
    """
    workers: list[list[Part]] = []
    histograms: list[tuple[str, Config, ShapeHistogram]] = []
    traces: list[tuple[str, list[TraceRequest]]] = []
    assumptions: list[str] = []
    for source in sources:
        if not is_url(source) and Path(source).is_dir():
            workers += _read_folder(Path(source), settings, two_lists)
            continue
        with naming(source):
            lines = Lines(download(source)) if is_url(source) else read_lines(Path(source))
            if is_url(source) or _HISTOGRAM.match(lines.head(MAX_PLAIN_BYTES)):
                found = _read_histograms(lines.text())
                histograms += [(source, _config_of(each, settings, two_lists), each) for each in found]
            elif isinstance(load := read_load(lines, reading, pace), Recording):
                workers.append([_recorded(Path(source), load, settings, two_lists)])
            else:
                assumptions.append(describe_trace(load.summary))
                say(assumptions[-1])
                if (count := len(load.requests)) < MIN_REQUESTS:
                    raise FileError(f"too little data to fit: {count} requests, where {MIN_REQUESTS} are the least")
                traces.append((source, load.requests))
    if model is not None:
        workers = [parts for parts in workers if _is_named(parts[0].config, model)]
        histograms = [each for each in histograms if _is_named(each[1], model)]
    origins = [origin_of_recordings(parts[-1].config, [part.name for part in parts]) for parts in workers]
    origins += [Origin(name, config, each.span, each.num_workers) for name, config, each in histograms]
    if shapes and origins:
        hashes = sorted({shapes_hash(each.config) for each in origins})
        if (shapes := shapes_hash(running_now(origins).config) if shapes == LATEST else shapes) not in hashes:
            raise FileError(f"no engine has the shapes {brief(shapes)}; there are {', '.join(hashes)}")
        workers = [parts for parts in workers if shapes_hash(parts[-1].config) == shapes]
        histograms = [each for each in histograms if shapes_hash(each[1]) == shapes]
        _require_one_model([each.config for each in origins])
        origins = [each for each in origins if shapes_hash(each.config) == shapes]
    if traces:
        with naming(", ".join(name for name, _ in traces)):
            requests = [request for _, trace in traces for request in trace]
            given, settings = settings, for_release(settings, two_lists, partial(size_to_trace, trace=requests))
            config = size_to_trace(settings, requests)
        sized = settings | {"num_blocks": config.num_blocks, "max_model_len": config.max_model_len}
        simulated = [
            Part(name, config, "requests", len(each), partial(_simulated, each, sized, pace)) for name, each in traces
        ]
        workers += [[part] for part in simulated]
        origins += [Origin(part.name, config) for part in simulated]
        assumptions += simulation_lines(config, given, pace)
    else:
        require_default(pace, reading)
    if not origins:
        problem = f"too little data to fit: no input has a worker{f' of {brief(model)}' if model else ''}"
        raise FileError(f"{problem}; a sidecar knows an observed engine only once it has had traffic")

    baseline = running_now(origins)
    if baseline.num_workers:  # A sidecar also remembers the engines that have left, whose settings may be outdated.
        histograms = [each for each in histograms if each[2].num_workers or not _has_changed(baseline, *each[:2])]
    _require_alike(baseline, [part[:2] for parts in workers for part in parts] + [each[:2] for each in histograms])
    loads = [each for _, _, each in histograms]
    return Inputs(
        baseline.config, workers, loads, origins, [*assumptions, *span_lines(loads), *baseline_lines(baseline, origins)]
    )


@contextmanager
def naming(source: object) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise FileError(f"{source}: {error}") from None


def _read_histograms(text: str) -> list[ShapeHistogram]:
    document = json_object(text)
    if not document.keys() & {"histograms", "needs"}:
        raise FileError("is not a shape histogram, which a sidecar gives at /debug/shapes")
    return [ShapeHistogram.from_dict(document)] if "needs" in document else read_shapes_document(document)


def _config_of(histogram: ShapeHistogram, settings: dict[str, Any], two_lists: bool | None) -> Config:
    config_under = partial(overridden, histogram.config.to_dict())
    config = config_under(for_release(settings, two_lists, config_under))
    for name, (had, wanted) in differences(fitted_for(histogram.config), fitted_for(config)).items():
        if name in _DECIDING_NEEDS:
            raise FileError(
                f"a histogram made with {name} {brief(had)} says nothing of {brief(wanted)}; use a recording"
            )
    return config


def _read_folder(folder: Path, settings: dict[str, Any], two_lists: bool | None) -> list[list[Part]]:
    workers: dict[tuple[Any, ...], list[Part]] = {}
    with naming(folder):
        paths = recordings_in(folder)
    for path in paths:
        with naming(path):
            if (recording := read_if_begun(path)) is None:
                continue
            part = _recorded(path, recording, settings, two_lists)
        workers.setdefault(tuple(getattr(part.config, name) for name in ("model", *IDENTITY)), []).append(part)
    if not workers:
        raise FileError(f"{folder}: has no recordings, whose names end in .jsonl")
    # An engine's ranks all run the same steps, so the one with the most stands for it.
    by_length = sorted(workers.items(), key=lambda worker: sum(part.total for part in worker[1]))
    return list({parts[0].config.engine_id or identity: parts for identity, parts in by_length}.values())


def _recorded(path: Path, recording: Recording, settings: dict[str, Any], two_lists: bool | None) -> Part:
    """By the time that it is run, a live sidecar may have deleted the file."""
    settings, is_file = for_release(settings, two_lists, recording.config), path.is_file()
    num_steps, piped = len(recording), None if is_file else recording

    def reopen(overrides: dict[str, Any]) -> Workload | None:
        if is_file and not path.exists():
            logger.warning("%s: has been deleted meanwhile, and is left out", path)
            return None
        again = Recording(Lines(path), num_steps) if piped is None else piped
        return RecordedWorkload(again, settings | overrides, None)

    config = recording.config(settings)
    return Part(str(path), config, "steps", num_steps, reopen, config.to_dict() == recording.config().to_dict())


def _simulated(trace: list[TraceRequest], settings: dict[str, Any], pace: Pace, overrides: dict[str, Any]) -> Workload:
    return SimulatedWorkload(trace, settings | overrides, pace)


def _has_changed(baseline: Origin, name: str, config: Config) -> bool:
    changed = sorted(differences(fitted_for(baseline.config), fitted_for(config)).keys() - {"num_blocks"})
    if changed:
        logger.warning("%s: leaving out an engine that has gone, and had another %s", name, ", ".join(changed))
    return bool(changed)


def _is_named(config: Config, model: str) -> bool:
    """By its whole name, or as pages and messages shorten it."""
    return model in (config.model, model_name(config.model))


def _require_one_model(configs: list[Config]) -> None:
    if len(models := sorted({config.model for config in configs} - {""})) > 1:
        raise FileError(f"the inputs have several models, {brief([*map(model_name, models)])}; choose one with --model")


def _require_alike(baseline: Origin, configs: list[tuple[str, Config]]) -> None:
    name, chosen = baseline.name, baseline.config
    _require_one_model([config for _, config in configs])
    for other_name, other in configs:
        changed = differences(fitted_for(chosen), fitted_for(other))
        if NUM_LISTS in changed:
            newer, older = (name, other_name) if chosen.has_two_graph_lists else (other_name, name)
            raise FileError(
                f"{newer} has the prefill and decode sizes of vLLM 0.34 and later, but {older} has a single list "
                "of capture_sizes; tune them apart, or name the release to fit for with --vllm"
            )
        for setting, (one, another) in changed.items():
            if setting != "num_blocks":
                problem = f"{setting} is {brief(one)} in {name} but {brief(another)} in {other_name}"
                apart = "one worker's recording" if name == other_name else "them apart"
                raise FileError(f"{problem}; tune {apart}, or give one value with --config")
