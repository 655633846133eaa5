"""What pages say beside their figures."""

import pytest

from slotwise.planner.layouts import PADDING_CAUSES
from slotwise.planner.shape import REASONS
from slotwise.views.activity import Activity
from slotwise.views.render import render_report
from slotwise.views.summary import CAUSES
from slotwise.views.tuning import how_to_apply, tuning_section
from tests.cases import config
from tests.tuning.loads import CUDA, trace, tuned, write_recording
from tests.views.pages import part, prompt, stats_of


@pytest.mark.parametrize("reason", REASONS)
def test_every_reason_for_no_graph_is_drawn_and_explained(reason):
    activity, step = Activity(config()), stats_of(config(), prompt())
    activity.add(step._replace(passes=[step.passes[0]._replace(graph_mode="NONE", reason=reason)]))
    assert part(render_report(activity, "eager"), f"reason-{reason}").endswith(". 1 100.0%")


def test_every_cause_of_padding_is_explained():
    assert set(CAUSES) == set(PADDING_CAUSES)


def test_shapes_that_do_not_help_are_not_recommended():
    assert how_to_apply({"helps": True}) == "To use the new shapes, add this to `vllm serve`:"
    padded = {"helps": False, "prompt_buckets": []}
    assert how_to_apply(padded) == "To use the new shapes all the same, run this before vLLM starts:"


def test_a_tuning_report_without_steps_does_not_call_the_shapes_unused(tmp_path):
    report = tuned(write_recording(tmp_path / "steps.jsonl", CUDA, trace()), "--out", tmp_path / "out")
    html = render_report(Activity(config()), "histogram", tuning=tuning_section(report))
    assert "add this to vllm serve" in part(html, "tuning")
    assert 'id="shapes"' not in html
