"""What pages say beside their figures."""

import pytest

from slotwise.planner.layouts import PADDING_CAUSES
from slotwise.planner.shape import REASONS
from slotwise.views.activity import Activity
from slotwise.views.names import model_name
from slotwise.views.render import render_report
from slotwise.views.summary import CAUSES
from slotwise.views.tuning import how_to_apply, tuning_section
from tests.cases import config
from tests.commands import slotwise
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
    assert how_to_apply({"helps": True, "out": "a"}) == "Wrote a. To use the new shapes, add this to `vllm serve`:"
    assert how_to_apply({"helps": False, "out": None}) == "Nothing is written."
    forced = {"helps": False, "out": "a", "prompt_buckets": []}
    assert how_to_apply(forced) == "Wrote a. To use the new shapes all the same, run this before vLLM starts:"


def test_where_every_pass_misses_its_bucket_the_summary_says_so():
    settings = config(profile="gaudi", bucketing={"strategy": "none"})
    activity = Activity(settings)
    activity.add(stats_of(settings, prompt()))
    summary = part(render_report(activity, "missed"), "summary")
    assert "100.0% of passes ran in a shape that was not warmed" in summary
    assert "little to gain" not in summary


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
        (f"/root/.cache/huggingface/hub/models--Qwen--Qwen3-8B/snapshots/{'9c925d64' * 5}/", "Qwen/Qwen3-8B@9c925d6"),
        ("/hub/models--a--b/snapshots/0123456789/q4.gguf", "a/b@0123456/q4.gguf"),
        (f"/mnt/{'long/' * 20}tuned-v2", f"/mnt/long/long/…{'/long' * 7}/tuned-v2"),
    ],
)
def test_a_models_name_keeps_what_tells_it_from_others(model, name):
    assert model_name(model) == name


def test_reports_name_the_model_as_text(tmp_path):
    path = write_recording(tmp_path / "steps.jsonl", CUDA | {"model": "[red]a:smile:\x1b"}, trace())
    for command in ["replay", path, "--target", "embedded"], ["tune", path]:
        output = slotwise(*command, "--report", tmp_path / "report").stdout
        for text in output, (tmp_path / "report").read_text():
            assert r"Model [red]a:smile:\x1b, profile cuda" in text


def test_a_tuning_report_without_steps_does_not_call_the_shapes_unused(tmp_path):
    report = tuned(write_recording(tmp_path / "steps.jsonl", CUDA, trace()), "--out", tmp_path / "out")
    html = render_report(Activity(config()), "histogram", tuning=tuning_section(report))
    assert "add this to vllm serve" in part(html, "tuning")
    assert 'id="shapes"' not in html
