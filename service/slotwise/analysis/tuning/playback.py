"""Run the inputs' steps through the planner, and keep the earlier half apart from the later."""

from typing import Any, NamedTuple

from slotwise.analysis.progress import showing_progress
from slotwise.analysis.recording import at_line
from slotwise.analysis.tuning.inputs import Inputs, naming
from slotwise.planner.pipeline import Pipeline
from slotwise.planner.roster import Roster
from slotwise.views.activity import Activity
from slotwise.views.shapes import ShapeHistogram

_MAX_CELLS = 2**17  # Enough that an hour's needs stay exact.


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
    """Each worker is halved on its own. A histogram has no order, so all of it is fitted."""
    halves = Halves(*(ShapeHistogram(inputs.config, _MAX_CELLS) for _ in Halves._fields))
    for histogram in inputs.histograms:
        halves.fitted.merge(histogram)
    if not inputs.workers:
        return halves
    position = _Position(inputs)
    with showing_progress(position) as on_step:
        for parts in inputs.workers:
            middle = position.done + sum(part.total for part in parts) // 2
            for part in parts:
                with naming(part.name):
                    start, workload = position.done, part.open(overrides)
                    pipeline, roster = Pipeline(workload.config), Roster(workload.config)
                    for line, _, step in workload.steps():
                        with at_line(line):
                            delta = roster.resolve(step)
                            outline = pipeline.outline(delta)
                        roster.commit(delta)
                        position.done = start + workload.done
                        # A recording counts the step in hand as done. A trace counts only requests that have ended.
                        halves[position.done - (part.unit == "steps") >= middle].add(outline)
                        if activity:
                            activity.add(outline)
                        on_step()
                position.done = start + part.total
    return halves
