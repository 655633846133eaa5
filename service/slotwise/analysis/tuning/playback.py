"""Run the inputs' steps through the planner, and keep the earlier half apart from the later."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from slotwise.analysis.checking import pipeline_from, plan_as_run
from slotwise.analysis.progress import showing_progress
from slotwise.analysis.recording import at_line
from slotwise.analysis.tuning.inputs import Inputs, Part, naming
from slotwise.analysis.workloads import as_the_engine_runs
from slotwise.planner.config import Config
from slotwise.planner.counts import StepStats
from slotwise.planner.errors import FileError, first_problem
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.interface import Layout
from slotwise.stats.shapes import Cell, Prefills, ShapeHistogram
from slotwise.stats.step_times import StepTimes, WarmUp
from slotwise.stats.timed_steps import Waiting, result_of
from slotwise.views.activity import Activity
from slotwise.views.render import counted
from slotwise.wire.times import Times, WarmUpCost

logger = logging.getLogger(__name__)

_MAX_CELLS = 2**17  # Enough that an hour's needs stay exact.
_MAX_SAMPLES = 2**15
_FEWEST_TO_SCORE = 50
_TIMES: TypeAdapter[Any] = TypeAdapter(Times)
_WARM_UP: TypeAdapter[Any] = TypeAdapter(WarmUpCost)


class Halves(NamedTuple):
    fitted: ShapeHistogram
    unseen: ShapeHistogram


class _Position:
    def __init__(self, inputs: Inputs) -> None:
        parts = [part for parts in inputs.workers for part in parts]
        self.unit = " and ".join(sorted({part.unit for part in parts}))
        self.total = sum(part.total for part in parts)
        self.done = 0


def play(inputs: Inputs, overrides: dict[str, Any], activity: Activity | None = None) -> Halves:
    """Each worker is halved on its own. A histogram has no order, so all of it is fitted. So are all times."""
    halves = Halves(*(ShapeHistogram(inputs.config, _MAX_CELLS, _MAX_SAMPLES) for _ in Halves._fields))
    for histogram in inputs.histograms:
        halves.fitted.merge(histogram)
    if not inputs.workers:
        return halves
    position, layout = _Position(inputs), layout_of(inputs.config)
    with showing_progress(position) as on_step:
        for parts in inputs.workers:
            middle = position.done + sum(part.total for part in parts) // 2
            prefills: tuple[list[Cell], list[Cell]] = [], []
            is_stock = False
            for part in parts:
                start = position.done
                with naming(part.name):
                    for done, stats, is_from_scheduler in _stats_of(part, overrides, halves.fitted.times):
                        position.done = start + done
                        # A recording counts the step in hand as done. A trace counts only requests that have ended.
                        half = position.done - (part.unit == "steps") >= middle
                        halves[half].add(stats)
                        prefills[half].extend(_prefills_of(stats, layout))
                        is_stock |= is_from_scheduler
                        if activity:
                            activity.add(stats)
                        on_step()
                position.done = start + part.total
            halves.unseen.prefills.append(Prefills(*prefills, is_stock))
    if inputs.histograms and halves.unseen.steps < _FEWEST_TO_SCORE:  # They would decide the verdict on all the rest.
        halves.fitted.merge(halves.unseen)
        return halves._replace(unseen=ShapeHistogram(inputs.config))
    return halves


def with_prompts_regrouped(inputs: Inputs, unseen: ShapeHistogram, tuned: Config) -> ShapeHistogram:
    """The later half as it would run under the tuned buckets. Its decodes need what they did before."""
    buckets = {"bucket_file": None, "prompt_buckets": tuned.prompt_buckets, "decode_buckets": tuned.decode_buckets}
    regrouped = ShapeHistogram(inputs.config, _MAX_CELLS)
    regrouped.merge(again := play(inputs, buckets).unseen, ["prefill"])
    regrouped.prefills = again.prefills
    regrouped.merge(unseen, ["decode", "drafts"])
    return regrouped


def _prefills_of(stats: StepStats, layout: Layout) -> Iterator[Cell]:
    for each in stats.passes:
        if each.phase == "prefill" and (found := layout.need_of(each)):
            yield Cell(*found[1], 1, found[1][0], each.num_tokens, each.num_blocks)


def _stats_of(part: Part, overrides: dict[str, Any], times: StepTimes) -> Iterator[tuple[int, StepStats, bool]]:
    """For each step: how much of the part is done, its stats, and whether a stock engine runs it.

    What an observed engine ran wins over the plan.
    """
    if not (workload := part.open(overrides)):
        return
    pipeline, num_faults = pipeline_from(workload.config, workload.snapshot), 0
    layout, stats_of = pipeline.layout, as_the_engine_runs(workload)
    # Under other settings the steps would have run in other shapes, and taken other times.
    is_as_run, waiting = part.is_as_recorded and not overrides, Waiting(layout)
    for number, (line, fields, step) in enumerate(workload.steps()):
        with at_line(line):
            plan, faults = plan_as_run(pipeline, step)
        stats, num_faults = stats_of(fields, plan), num_faults + len(faults)
        if is_as_run:
            if executed := _read(fields, "ran", layout.executed_passes, line):
                stats, _ = layout.as_executed(stats, executed)
            waiting.add(number, stats)
            for back, device_us, host_us in _read(fields, "times", _TIMES, line) or ():
                timed = waiting.take(number - back)
                if timed and result_of(timed, device_us, host_us) == "timed":
                    times.add(timed, device_us)
            if warm_up := _read(fields, "warm_up", _WARM_UP, line):
                times.warm_up = WarmUp(*warm_up)
        yield workload.done, stats, line is None or "ran" in fields
    if num_faults and not overrides:
        logger.warning("%s: has %s, which slotwise check lists", part.name, counted(num_faults, "KV cache fault"))


def _read(fields: dict[str, Any], key: str, adapter: TypeAdapter[Any], line: int | None) -> Any:
    try:
        return adapter.validate_python(fields[key]) if fields.get(key) else None
    except ValidationError as error:
        problem, field = first_problem(error)
        raise FileError(f"{key}{f'.{field}' if field else ''}: {problem}", line) from None
