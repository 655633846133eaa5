"""What `tune` concludes, what it holds that against, and what it says it has assumed."""

import json
import os
import re
from contextlib import ExitStack

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, Step, connect
from tests.commands import ROOT, eventually
from tests.tuning.loads import CUDA, GAUDI, TWO_LISTS, run, trace, tuned, write_json, write_recording, write_trace

AZURE_CODE = ROOT.parent / "shared" / "traces" / "AzureLLMInferenceTrace_code.csv"


def loaded(settings, out):
    if settings.get("profile") == "gaudi":
        return settings | {"bucket_file": str(out)}
    sizes = json.loads(out.read_text())
    return settings | {key.removeprefix("cudagraph_"): value for key, value in sizes.items()}


def test_a_fit_that_does_not_help_writes_nothing_and_prints_no_line(tmp_path):
    path = write_recording(tmp_path / "steps", CUDA | {"capture_sizes": list(range(1, 65))}, trace())
    out = write_json(tmp_path / "out", "live")
    text = run(path, "--out", out).stdout

    assert ("Tuning does not help" in text, "--compilation-config" in text) == (True, False)
    assert (json.loads(out.read_text()), (tmp_path / "out.fit").exists()) == ("live", False)
    assert "--compilation-config" in run(path, "--out", out, "--force").stdout.splitlines()[-1]


def test_without_a_file_it_only_reports(tmp_path):
    report = tuned(write_recording(tmp_path / "steps", GAUDI, trace()))
    assert (report["helps"], report["out"], report["apply"]) == (True, None, None)
    assert [each.name for each in tmp_path.iterdir()] == ["steps"]


@pytest.mark.parametrize("no_graph_cost", [0, 256, 10_000])
def test_an_engine_without_graphs_is_helped_whatever_a_graph_is_worth(tmp_path, no_graph_cost):
    path = write_recording(tmp_path / "steps", GAUDI | {"graph_mode": "NONE"}, trace())
    assert tuned(path, "--no-graph-cost", no_graph_cost)["helps"]


def test_more_padding_tokens_are_no_help_though_graphs_are_gained(tmp_path):
    settings = GAUDI | {"max_cudagraph_capture_size": 256, "prompt_buckets": [(1, q, 16) for q in range(16, 257, 16)]}
    path = write_recording(tmp_path / "steps", settings, trace())
    report = tuned(path, "--prompt-budget", 4, "--no-graph-cost", 10_000)
    assert report["after"]["cost"] < report["before"]["cost"]
    assert (report["helps"], "padding tokens would not fall" in report["verdict"]) == (False, True)


@pytest.mark.skipif(not AZURE_CODE.exists(), reason="../shared/traces is not there")
def test_under_default_settings_a_real_trace_gets_less_padding_and_no_larger_bias():
    report = tuned(AZURE_CODE, "--profile", "gaudi", "--replicas", 2)
    before, after = report["before"], report["after"]
    assert report["helps"]
    assert sum(after["padding_tokens"].values()) < sum(before["padding_tokens"].values())
    assert after["largest_bias_bytes"] <= before["largest_bias_bytes"]


def test_a_trace_has_its_simulation_and_each_made_up_setting_named(tmp_path):
    path, given = write_trace(tmp_path / "trace", trace(1500)), write_json(tmp_path / "config", {"max_num_seqs": 64})
    report = tuned(path, "--config", given, "--replicas", 2, "--rate-scale", 3, "--step-time", "10+0.5")
    read, simulation, invented = report["assumptions"]

    assert "1,500 requests over" in read
    assert "one of 2 replicas, at 3 times the trace's rate, with 10 ms a step plus 0.5 ms" in simulation
    assert f"num_blocks {report['config']['num_blocks']}" in invented
    assert ("max_num_batched_tokens 8192" in invented, "max_num_seqs" in invented) == (True, False)


@pytest.mark.parametrize("slower", [("--replicas", 2), ("--rate-scale", 0.5), ("--step-time", 10)])
def test_a_lighter_load_takes_more_steps_for_each_request(tmp_path, slower):
    path = write_trace(tmp_path / "trace", trace(400))
    usual, lighter = (sum(tuned(path, *options)["steps"].values()) for options in ((), slower))
    assert lighter * (2 if slower[0] == "--replicas" else 1) > 1.5 * usual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--step-time", "fast"], "--step-time: 'fast' is not the milliseconds of a step"),
        (["--step-time", "0"], "--step-time: '0' is not"),
        (["--rate-scale", "nan"], "--rate-scale: must be from"),
        (["--replicas", "2"], "apply only to a request trace"),
    ],
)
def test_a_bad_pace_is_refused(options, message):
    result = run(ROOT / "examples" / "recording.jsonl", *options)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_of_several_recordings_the_latest_is_the_baseline(tmp_path):
    before = write_recording(tmp_path / "z", GAUDI | {"num_blocks": 210}, trace())
    first = tuned(before, "--out", tmp_path / "out")
    after = write_recording(tmp_path / "a", loaded(GAUDI, tmp_path / "out"), trace())
    os.utime(before, (1, 1))
    second = tuned(before, after)
    assert (second["hash"]["before"], second["helps"]) == (first["hash"]["after"], False)


@pytest.mark.parametrize("settings", [GAUDI, CUDA, TWO_LISTS], ids=["buckets", "one list", "two lists"])
def test_a_rollout_is_checked_by_url_and_becomes_the_baseline(tmp_path, settings):
    out = tmp_path / "out"

    def serve(stack, config):
        planner = stack.enter_context(connect(sidecar.target, config, fallback=False, timeout_s=30))
        for fields in Simulator(config, trace()).steps():
            planner.plan(Step.from_dict(fields))

    def check():
        return run("--check", out, sidecar.url)

    with local_sidecar() as sidecar, ExitStack() as stack:
        serve(stack, Config(**settings))
        first = tuned(sidecar.url, "--out", out)
        assert re.search(r"cover [\d.]+ m?s, from 20.* UTC", first["assumptions"][0])
        assert (check().exit_code, f"not {first['hash']['after']}" in check().stdout) == (1, True)
        stack.close()
        eventually(lambda: not sidecar.scrape()["slotwise_workers",])
        assert check().exit_code == 1

        serve(stack, Config(**loaded(settings, out)))
        assert check().exit_code == 0
        assert ("slotwise_bucket_set_info", first["hash"]["after"]) in {key[:2] for key in sidecar.scrape()}
        second = tuned(sidecar.url)
    assert (second["hash"]["before"], second["helps"]) == (first["hash"]["after"], False)
