"""Find the cache faults in recordings."""

from collections.abc import Iterator

from slotwise.analysis.recording import Recording, at_line
from slotwise.planner.cache_faults import CacheFault, CacheFaultError
from slotwise.planner.config import Config
from slotwise.planner.core import Pipeline
from slotwise.planner.plan import Plan
from slotwise.planner.step import Step


def pipeline_from(config: Config, snapshot: bytearray | None) -> Pipeline:
    pipeline = Pipeline(config)
    if snapshot:
        pipeline.restore(snapshot)
    return pipeline


def plan_as_run(pipeline: Pipeline, step: Step) -> tuple[Plan, tuple[CacheFault, ...]]:
    """Take a step in whatever faults it has, as the engine that was recorded did."""
    delta = pipeline.resolve(step)
    try:
        return pipeline.plan(delta), ()
    except CacheFaultError as error:
        return pipeline.plan(delta, despite_faults=True), error.faults


def faults_by_line(recording: Recording) -> Iterator[tuple[int | None, tuple[CacheFault, ...]]]:
    """One item for each step."""
    config = recording.config()
    pipeline = pipeline_from(config, recording.snapshot(config))
    for line, _, step in recording.steps():
        with at_line(line):
            _, faults = plan_as_run(pipeline, step)
        yield line, faults
