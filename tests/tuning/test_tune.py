"""`slotwise tune`, from its input to what an engine loads."""

import json
import re
import subprocess

import pytest

from slotwise.analysis.files import read_lines
from slotwise.analysis.recording import Recording
from slotwise.client import Config, connect
from slotwise.planner.layouts.flat.config import decode_graph_token_sizes
from slotwise.stats.tally import Tally
from tests.commands import ROOT
from tests.tuning.loads import (
    CUDA,
    DECODE,
    GAUDI,
    TWO_LISTS,
    run,
    trace,
    tuned,
    write_json,
    write_recording,
    write_trace,
)

MERGED = GAUDI | {"merged_prefill": True, "warms_every_bucket": True}
AZURE_CODE = ROOT.parent / "shared" / "traces" / "AzureLLMInferenceTrace_code.csv"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("tune") / "steps.jsonl", GAUDI, trace())


def later_half_planned(path, config):
    recording, tally = Recording(read_lines(path)), Tally()
    with connect("embedded", config) as planner:
        for index, (_, _, step) in enumerate(recording.steps()):
            plan = planner.plan(step)
            if index >= len(recording) // 2:
                tally.add(plan.stats())
    return tally


@pytest.mark.parametrize(
    "settings",
    [
        GAUDI,
        GAUDI | {"max_prefill_batch_size": 4},
        GAUDI | {"max_prefill_batch_size": 4, "prefill_grouping": "cheapest"},
        MERGED | {"prefill_memory_budget": 50_000, "num_kv_heads": 1, "head_size": 8},
        MERGED,
        GAUDI | {"contiguous_pa": True, "graph_bypass": "with_context"},
        GAUDI | {"num_spec_tokens": 2},
        CUDA,
        CUDA | {"profile": "cuda-v2", "num_spec_tokens": 2},
        CUDA | {"profile": "ascend", "sequence_parallel_size": 2},
        TWO_LISTS,
        TWO_LISTS | {"num_spec_tokens": 2, "max_decode_cudagraph_capture_tokens": 20},
        TWO_LISTS | {"graph_mode": "FULL_DECODE_ONLY"},
        TWO_LISTS | {"graph_mode": "FULL"},
    ],
    ids=lambda settings: str([value for value in settings.items() if value not in CUDA.items()]),
)
def test_the_report_is_what_real_plans_do_with_the_written_file(tmp_path, settings):
    path, out = write_recording(tmp_path / "steps.jsonl", settings, trace(300)), tmp_path / "out"
    report = tuned(path, "--out", out)

    if settings.get("profile") == "gaudi":
        loaded = Config(**settings, bucket_file=str(out))
    elif Config(**settings).has_two_graph_lists:
        loaded = Config(**settings | json.loads(out.read_text()))
    else:
        loaded = Config(**settings, capture_sizes=json.loads(out.read_text())["cudagraph_capture_sizes"])
    for scored, config in (report["before"], Config(**settings)), (report["after"], loaded):
        tally = later_half_planned(path, config)
        assert scored["waste"].items() <= tally.waste(config).items()
        assert scored["padding_tokens"].items() <= tally.padding_tokens.items()
        assert scored["over_budget"] == tally.over_budget
        assert scored["misses"] == sum(tally.bucket_misses.values())
        assert scored["without_graph"] == sum(count for (_, reason), count in tally.forward_passes.items() if reason)
        lists = {name: getattr(config, name) for name in scored["shapes"]}
        if DECODE in lists:  # Sizes above the token budget share one graph.
            lists[DECODE] = decode_graph_token_sizes(config)
        assert scored["shapes"] == {name: len(sizes) for name, sizes in lists.items()}
    assert report["kept"] == []
    assert report["helps"]
    assert report["after"]["misses"] == 0
    assert report["after"]["num_shapes"] <= report["before"]["num_shapes"]


@pytest.mark.skipif(not AZURE_CODE.exists(), reason="../shared/traces is not there")
def test_a_real_trace_wastes_far_less_on_its_unseen_half(tmp_path):
    settings = write_json(tmp_path / "config", {"num_blocks": 6000, "max_model_len": 16384})
    report = tuned(AZURE_CODE, "--profile", "gaudi", "--config", settings, "--out", tmp_path / "out")
    before, after = report["before"], report["after"]
    half = next(point for point in report["curve"] if point["shapes"]["decode_buckets"] == 40)

    def decode(scored):
        return scored["waste"]["decode_rows"] + scored["waste"]["decode_blocks"]

    assert after["shapes"] == before["shapes"] == {"prompt_buckets": 96, "decode_buckets": 79}
    assert decode(after) <= 0.4 * decode(before)
    assert decode(half) <= 0.7 * decode(before)
    assert after["waste"]["prompt_tokens"] <= 2 / 3 * before["waste"]["prompt_tokens"]
    assert after["waste"]["context_blocks"] <= before["waste"]["context_blocks"]
    assert (after["misses"], after["warm_up_s"]) == (0, 175 * 14)


def test_the_later_half_has_no_say_in_the_fit(tmp_path):
    early, settings = trace(), write_json(tmp_path / "config", GAUDI)
    reports = []
    for seed in 1, 2:
        late = [each._replace(arrival_s=each.arrival_s + 100) for each in trace(seed=seed)]
        path = write_trace(tmp_path / "trace", early + late)
        reports.append(tuned(path, "--config", settings, "--out", tmp_path / f"{seed}"))
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()
    assert reports[0]["after"]["waste"] != reports[1]["after"]["waste"]


def test_a_budget_buys_the_point_that_the_curve_shows(recording, tmp_path):
    point = tuned(recording, "--out", tmp_path / "out", "--prompt-budget", 20, "--decode-budget", 12)["curve"][1]
    after = tuned(recording, "--out", tmp_path / "out", "--prompt-budget", 10, "--decode-budget", 6)["after"]
    assert point.items() <= after.items()
    assert (
        tuned(recording, "--out", tmp_path / "out", "--budget", 16, "--warm-up-seconds", 2)["after"]["warm_up_s"] == 32
    )


def test_the_printed_line_survives_a_shell_and_turns_slicing_off(recording, tmp_path):
    out = tmp_path / 'it\'s a [bold]:smile: $(echo x) `y`; "z"'
    result = run(
        recording, "--out", out, "--config", write_json(tmp_path / "config", {"bucketing": {"strategy": "pad"}})
    )
    script = f'{result.stdout.splitlines()[-1]}; printf "%s|" "$VLLM_BUCKETING_FROM_FILE" $VLLM_HPU_FSDPA_SLICE_ENABLED'

    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{out}|false|"
    assert all(words in " ".join(result.stdout.split()) for words in ("slotwise_bucket_set_info", "not device time"))
    assert " of " in result.stderr


def test_the_prompt_buckets_of_vllm_gaudis_merged_passes_are_kept(tmp_path):
    report = tuned(write_recording(tmp_path / "steps", GAUDI | {"merged_prefill": True}, trace()))
    assert (report["kept"], report["prompt_buckets"]) == (["prompt_buckets"], report["config"]["prompt_buckets"])


def test_a_list_with_too_little_data_is_kept(tmp_path):
    settings = GAUDI | {"num_spec_tokens": 1}
    path = write_recording(tmp_path / "steps", settings, [each._replace(num_output_tokens=300) for each in trace(4)])
    report = tuned(path, "--out", tmp_path / "out", "--force")
    assert report["kept"] == ["prompt_buckets"]
    assert Config(**settings, bucket_file=str(tmp_path / "out")).prompt_buckets == Config(**settings).prompt_buckets

    path = write_recording(tmp_path / "steps", settings, [each._replace(num_output_tokens=1) for each in trace(600)])
    assert tuned(path, "--out", tmp_path / "out", "--force")["kept"] == ["decode_buckets"]
    assert Config(**settings, bucket_file=str(tmp_path / "out")).decode_buckets == Config(**settings).decode_buckets


def test_refusals_name_the_cause_and_write_nothing(recording, tmp_path):
    out, few = tmp_path / "out", write_trace(tmp_path / "few", trace(49))
    eager = write_recording(tmp_path / "eager", CUDA | {"graph_mode": "NONE"}, trace(3))
    for arguments, message in [
        ([], "needs an input"),
        ([few], "few: too little data to fit: 49 requests"),
        ([ROOT / "examples" / "recording.jsonl"], "too little data to fit: 1 passes"),
        ([tmp_path / "absent"], "absent: cannot be read"),
        ([tmp_path], "has no recordings"),
        ([eager], "graph_mode: this config captures no graph"),
        ([recording, eager], "layout is '(padded|flat)' in .* but '(flat|padded)' in "),
        ([recording, "--budget", 1], "--budget: 0 prompt buckets cannot cover every load; 2 can"),
        ([recording, "--budget", 9, "--decode-budget", 3], "--budget: cannot be given together"),
        ([recording, "--max-capture-size", 9], "--max-capture-size: has no meaning for profile gaudi"),
        ([recording, "--warm-up-seconds", "inf"], "must be a finite number"),
        ([recording, "--report", out], "--report: .* is also another of this command's files"),
        ([recording, "--out", recording], "--out: .* is also another of this command's files"),
        ([recording, "--out", tmp_path / "no" / "folder"], "--out: cannot write"),
    ]:
        result = run("--out", out, *arguments)
        assert (result.exit_code, out.exists()) == (2, False)
        assert re.search(message, result.stderr)


@pytest.mark.parametrize("settings", [GAUDI, CUDA, TWO_LISTS], ids=["buckets", "one list", "two lists"])
def test_check_compares_the_config_of_the_fit_with_another(tmp_path, settings):
    settings = settings | {"model": "a\n(9, 9, 9)"}
    path, out = write_recording(tmp_path / "steps", settings, trace()), tmp_path / "out"
    tuned(path, "--out", out)

    assert "(9, 9, 9)" not in out.read_text().splitlines()
    assert tuned("--check", out, path)["matches"]
    assert tuned("--check", out, "--config", write_json(tmp_path / "same", settings | {"rank": 3}))["matches"]
    result = run("--check", out, "--config", write_json(tmp_path / "other", settings | {"max_num_seqs": None}))
    assert (result.exit_code, result.stdout.splitlines()[1]) == (1, "  max_num_seqs: fitted for 16, now 256")

    out.write_text(out.read_text().replace("]", ", 99]").replace("# slotwise", "#"))
    result = run("--check", out, path)
    assert result.exit_code == 2
    assert ("has no header comment" if settings.get("profile") == "gaudi" else "has other sizes than") in result.stderr


def test_the_html_report_has_the_figures_and_keeps_a_path_text(recording, tmp_path):
    report = tuned(recording, "--out", tmp_path / "<img src=x>", "--report", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()

    assert f"<b>{report['after']['waste']['decode_blocks']:.2%}</b>" in html
    assert "Waste against the number of shapes" in html
    assert ("&lt;img src=x&gt;" in html, "<img" in html) == (True, False)
