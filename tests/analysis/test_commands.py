"""`slotwise plan` and `slotwise replay`."""

import gzip
import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from slotwise.analysis.replay import require_agreement
from slotwise.client import VerificationError
from slotwise.stats.tally import Tally
from tests.cases import config
from tests.commands import ROOT, SLOTWISE, eventually, slotwise
from tests.streams import SHARED, load_stream

EXAMPLE = ROOT / "examples" / "recording.jsonl"
HEADER, *STEPS = EXAMPLE.read_text().splitlines()


def report(*arguments, **variables):
    result = slotwise("replay", "--json", *arguments, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_plan_prints_one_plan_a_line():
    plans = [json.loads(line) for line in slotwise("plan", EXAMPLE, "--block-table").stdout.splitlines()]
    assert [(plan["req_ids"], plan["swaps"]) for plan in plans] == [(["a"], []), (["a", "b"], []), (["b"], [])]
    expected = {
        "graph_mode": "PIECEWISE",
        "num_tokens": 3,
        "num_tokens_after_padding": 4,
        "positions": [4, 0, 1, 0],
        "slot_mapping": [[28, 36, 37, -1]],
        "query_start_loc": [0, 1, 3],
        "seq_lens": [5, 2],
        "logits_indices": [0, 2],
        "discard_mask": [False, False],
        "block_table": [[3, 7] + [0] * 30 + [9] + [0] * 31],
    }
    assert {key: plans[1]["batches"][0][key] for key in expected} == expected


def test_a_recording_may_be_gzipped_and_saved_on_windows(tmp_path):
    (tmp_path / "saved").write_bytes(gzip.compress("\r\n\r\n".join([HEADER, *STEPS]).encode("utf-8-sig")))
    assert slotwise("plan", tmp_path / "saved").stdout == slotwise("plan", EXAMPLE).stdout != ""


@pytest.mark.parametrize("command", [["plan"], ["replay", "--target", "embedded"]])
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "", STEPS[0].replace("[[3]]", "[[64]]")], "line 3: request 'a': block_ids: block 64"),
        ([HEADER, STEPS[0].replace(": 4,", ": -4,")], "line 2: request 'a': num_scheduled_tokens: -4 is negative"),
        ([HEADER, STEPS[0][:-9]], "line 2: is not valid JSON"),
        ([HEADER.replace("num_blocks", "blocks")], "line 1: config: blocks: unknown key"),
        ([HEADER.replace('"version": 1', '"version": 3')], "line 1: version: 3 is not supported"),
        (["My case", HEADER, *STEPS], "line 1: is not valid JSON"),
        (STEPS, "line 1: a recording starts with"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_bad_recording_exits_2_with_line_request_and_field(tmp_path, command, lines, message):
    path = tmp_path / "bad.jsonl"
    if lines:
        path.write_text("\n".join(lines))
    result = slotwise(*command, path)
    assert result.returncode == 2
    assert f"slotwise: {path}: {message}" in result.stderr


def test_the_default_replay_starts_a_sidecar_and_verifies_every_plan():
    totals = report()
    assert (totals["requests"], totals["metrics_checked"]) == (600, True)
    assert totals["steps"] == totals["steps_verified"] == sum(totals["composition"].values())
    assert min(*totals["composition"].values(), *totals["forward_passes"].values(), *totals["simulation"].values()) > 0
    assert 0 < totals["latency_us"]["p50"] <= totals["latency_us"]["p99"]


def test_replaying_vllms_steps_gives_vllms_totals(tmp_path, sidecar):
    settings, steps = load_stream("hybrid")
    lines = [{"version": 1, "config": settings.to_dict()}, *(fields for fields, _ in steps)]
    (tmp_path / "hybrid.jsonl").write_text("\n".join(map(json.dumps, lines)))
    totals = report(tmp_path / "hybrid.jsonl", "--target", sidecar.target)
    # From the header of the stream.
    assert (totals["requests"], totals["steps_verified"], totals["swaps"]) == (108, 500, 50)
    assert totals["forward_passes"] == {"FULL": 380, "PIECEWISE": 13, "NONE": 107}
    assert totals["waste"] == {"tokens": (19711 - 18868) / 19711}


def test_profile_config_and_limit_apply(tmp_path):
    (tmp_path / "config.json").write_text('{"graph_mode": "NONE",\n "profile": "cuda"}')
    totals = report(
        "--config", tmp_path / "config.json", "--profile", "cuda-v2", "--limit", 5, SLOTWISE_TARGET="embedded"
    )
    assert (totals["requests"], totals["config"]["order"], totals["waste"]["tokens"]) == (5, "sorted", 0)
    assert totals["steps_without_graph"]["graphs_disabled"] == totals["steps"]
    assert report(EXAMPLE, "--limit", 1, "--target", "embedded")["steps"] == 1


def test_another_profile_wins_over_what_a_header_spells_out(tmp_path):
    header = {"version": 1, "config": config().to_dict()}
    (tmp_path / "full.jsonl").write_text("\n".join([json.dumps(header), *STEPS]))
    settings = report(tmp_path / "full.jsonl", "--profile", "cuda-v2", "--target", "embedded")["config"]
    assert (settings["order"], settings["graph_rule"]) == ("sorted", "v2")


def test_a_bad_config_file_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"max_seqs": 4}')
    result = slotwise("replay", "--config", tmp_path / "config.json")
    assert (result.returncode, result.stderr) == (2, f"slotwise: {tmp_path}/config.json: max_seqs: unknown key\n")


def test_the_sidecar_does_not_outlive_a_killed_replay(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    with subprocess.Popen([*SLOTWISE, "replay"], env=os.environ | {"TMPDIR": str(folder)}) as replay:
        (log,) = eventually(lambda: list(folder.glob("*/log")))
        eventually(lambda: "attached" in log.read_text())
        assert log.with_name("grpc.sock").is_socket()
        replay.kill()
    eventually(lambda: not log.with_name("grpc.sock").exists())


def test_the_printed_report_has_each_section():
    text = slotwise("replay", EXAMPLE, "--target", "embedded").stdout
    for expected in ("2 requests in 3 steps, 3 plans verified", "mixed", "no graph", "Waste: 11.11%", "p99"):
        assert expected in text


def test_metrics_that_disagree_fail_the_replay(sidecar):
    tally = Tally()
    tally.swaps = -1
    with pytest.raises(VerificationError, match="slotwise_reorder_swaps_total"):
        require_agreement(tally, sidecar.scrape())


@pytest.mark.skipif(not (SHARED / "traces").exists(), reason="the public traces are kept in ../shared/traces")
@pytest.mark.parametrize(
    "name",
    [
        "AzureLLMInferenceTrace_conv.csv",
        "AzureLLMInferenceTrace_code.csv",
        "mooncake_conversation_trace.jsonl",
        "mooncake_synthetic_trace.jsonl",
    ],
)
def test_the_start_of_each_public_trace(name):
    totals = report(SHARED / "traces" / name, "--limit", 150)
    assert (totals["requests"], totals["metrics_checked"]) == (150, True)
    assert totals["steps_verified"] == totals["steps"] > 0


def test_version_is_that_of_the_installed_package():
    assert slotwise("--version").stdout == f"slotwise {version('slotwise')}\n"


@pytest.mark.parametrize("line", [b"1\n", b"[],"])
def test_a_small_gzip_of_much_nonsense_is_refused_in_little_memory(tmp_path, line):
    (tmp_path / "steps.gz").write_bytes(gzip.compress(line * 2**20) * 30)
    # A child's peak starts at its parent's size, so a small process stands in between.
    measure = (
        "import os, subprocess, sys; _, s, u = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0); print(s >> 8, u[2])"
    )
    output = subprocess.check_output([sys.executable, "-c", measure, *SLOTWISE, "plan", tmp_path / "steps.gz"])
    status, peak_kib = map(int, output.split())
    assert (status, peak_kib < 2**20) == (2, True)


def test_the_gaps_of_a_config_with_thousands_of_rows_are_listed(tmp_path):
    settings = {"num_blocks": 10**6, "max_num_seqs": 16384, "max_prefill_batch_size": 16384}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"max_num_batched_tokens": 2**22}))
    report = json.loads(slotwise("buckets", "--config", tmp_path / "config.json", "--json").stdout)
    assert any(gap["phase"] == "prefill" and gap["rows"][0] > 1000 for gap in report["uncovered"])
