"""An observed engine can run a shape that its config does not list."""

import pytest

from slotwise.planner.core import Pipeline
from slotwise.views.activity import Activity
from slotwise.views.render import render_report
from slotwise.views.usage import usage_of
from tests.cases import config, new, step


@pytest.mark.parametrize(
    ("settings", "ran", "num_used", "num_missed"),
    [
        ({"profile": "gaudi", "decode_buckets": [(2, 1, 4)]}, ["decode", 1, 1, 1, [1, 1, 1], [4, 1, 4]], 0, 1),
        ({"capture_sizes": [1, 2]}, ["PIECEWISE", 8, True], 1, 0),
        ({"graph_mode": "NONE"}, ["PIECEWISE", 8, False], 0, 0),
    ],
)
def test_a_shape_past_the_last_warmed_one_is_drawn(settings, ran, num_used, num_missed):
    settings = config(**settings)
    pipeline, activity = Pipeline(settings), Activity(settings)
    expected = pipeline.plan(pipeline.resolve(step(new("a", 3, 3, 1, [1])))).stats()
    activity.add(pipeline.layout.as_executed(expected, pipeline.layout.executed_passes.validate_python([ran]))[0])
    usage = usage_of(activity)[-1]
    assert (usage.num_used, usage.num_missed, usage.costliest[0].passes) == (num_used, num_missed, 1)
    assert "Observed" in render_report(activity, "Observed")
