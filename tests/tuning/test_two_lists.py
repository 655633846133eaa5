"""`slotwise tune` for vLLM 0.34 and later, and between those releases and older ones."""

import json
import re
import shlex
from pathlib import Path

import pytest

from slotwise.analysis.recording import overridden
from slotwise.analysis.tuning.inputs import read_inputs
from slotwise.analysis.tuning.playback import play
from slotwise.client import Config
from slotwise.stats.shapes import shapes_document
from tests.tuning.loads import (
    CUDA,
    DECODE,
    GAUDI,
    PREFILL,
    TWO_LISTS,
    run,
    trace,
    tuned,
    write_json,
    write_recording,
    write_trace,
)
from tests.views.pages import part

# Written for CUDA by a release that knew only one list.
STORED = Path(__file__).with_name("stored") / "sizes.json"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("lists") / "two.jsonl", TWO_LISTS, trace(400))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "sizes.json"


def written(out):
    return json.loads(out.read_text())


def test_the_line_has_both_keys_and_says_what_would_clash(recording, out, tmp_path):
    result = run(recording, "--out", out, "--report", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()

    assert list(written(out)) == [PREFILL, DECODE]
    assert shlex.split(result.stdout.splitlines()[-1]) == ["--compilation-config", out.read_text().strip()]
    for text in " ".join(result.stdout.split()), part(html, "tuning") + part(html, "before-after"):
        assert "for vLLM 0.34 and later" in text
        assert "Remove cudagraph_capture_sizes and max_cudagraph_capture_size" in text
        assert re.search("capture_tokens below 64, .*capture_requests below 16", text)
        assert re.search("prefill token sizes 8 8 decode request sizes 5 5", text)
    assert part(html, "shapes-requests").startswith("Decode sizes, in requests")


@pytest.mark.parametrize(
    ("options", "counts", "largest"),
    [
        (["--budget", 8], (5, 3), (64, 16)),
        (["--prompt-budget", 6], (6, 5), (64, 16)),
        (["--decode-budget", 2], (8, 2), (64, 16)),
        (["--max-capture-size", 256, "--no-graph-cost", 10_000], (8, 5), (256, 16)),
        (["--max-capture-size", 10, "--prompt-budget", 1], (1, 5), (10, 10)),
    ],
    ids=str,
)
def test_options_limit_each_list(recording, out, options, counts, largest):
    tuned(recording, "--out", out, "--force", *options)
    assert tuple(map(len, written(out).values())) == counts
    assert tuple(map(max, written(out).values())) == largest


@pytest.mark.parametrize(("mode", "unused"), [("FULL_DECODE_ONLY", PREFILL), ("FULL", DECODE), ("PIECEWISE", DECODE)])
def test_a_list_that_the_mode_does_not_use_is_written_as_it_is(recording, out, tmp_path, mode, unused):
    arguments = recording, "--out", out, "--config", write_json(tmp_path / "config", {"graph_mode": mode})
    report = tuned(*arguments, "--force", "--budget", 3)
    assert (written(out)[unused], report["after"]["num_shapes"], report["kept"]) == (TWO_LISTS[unused], 3, [])

    option = "--prompt-budget" if unused == PREFILL else "--decode-budget"
    assert f"{option}: has no meaning for graph_mode {mode}" in run(*arguments, option, 3).stderr


@pytest.mark.parametrize(("empty", "option"), [(PREFILL, "--prompt-budget"), (DECODE, "--decode-budget")])
def test_an_empty_list_stays_empty_unless_it_gets_a_budget(tmp_path, out, empty, option):
    path = write_recording(tmp_path / "steps", TWO_LISTS | {empty: []}, trace(400))
    assert tuned(path, "--out", out, "--budget", 4)["after"]["num_shapes"] == 4
    assert written(out)[empty] == []
    assert 0 < len(tuned(path, "--out", out, option, 3)[empty]) <= 3


def test_a_list_with_too_little_data_is_kept_within_the_largest_size(tmp_path, out):
    path = write_recording(tmp_path / "steps", TWO_LISTS, [each._replace(num_output_tokens=60) for each in trace(20)])
    report = tuned(path, "--out", out)
    assert (report["kept"], report[PREFILL]) == ([PREFILL], TWO_LISTS[PREFILL])
    assert tuned(path, "--out", out, "--max-capture-size", 20)[PREFILL] == [1, 2, 4, 8, 16, 20]


def test_a_trace_is_fitted_for_the_release_that_is_named(tmp_path, out):
    path, settings = write_trace(tmp_path / "trace", trace()), write_json(tmp_path / "config", CUDA)
    for options in [], ["--vllm", "0.33.0"], ["--profile", "cuda-v2"]:
        report = tuned(path, "--out", out, "--config", settings, *options)
        assert list(written(out)) == ["cudagraph_capture_sizes"]
        assert re.search("for vLLM 0.33 and older.*--vllm 0.36", report["releases"])
    for release in "0.34", "v0.36.0rc1", "1.0":
        report = tuned(path, "--out", out, "--config", settings, "--vllm", release)
        assert list(written(out)) == [PREFILL, DECODE]
        assert (report["config"][PREFILL], report["config"][DECODE]) == ([1, 2, 4, 8, 16, 24, 32], [1, 2, 4, 8, 16])
    assert tuned("--check", out, path, "--config", settings, "--vllm", "0.36")["matches"]
    assert tuned("--check", out, "--config", settings)["not_compared"] == ["profile", "num_graph_lists"]

    capped = write_json(tmp_path / "config", CUDA | {"max_decode_cudagraph_capture_tokens": 6})
    differences = json.loads(run("--check", out, "--config", capped, "--json").stdout)["differences"]
    assert differences == {"max_decode_cudagraph_capture_tokens": {"fitted": None, "now": 6}}
    assert tuned(path, "--out", out, "--config", capped, "--vllm", "0.36")[DECODE][-1] == 6


def test_a_saved_histogram_keeps_both_lists(recording, tmp_path, out):
    fitted = play(read_inputs([str(recording)], {}), {}).fitted
    report = tuned(write_json(tmp_path / "saved", shapes_document([fitted])), "--out", out)
    assert (report["config"][PREFILL], report["config"][DECODE]) == (TWO_LISTS[PREFILL], TWO_LISTS[DECODE])
    assert written(out) == {name: tuned(recording, "--out", tmp_path / "other")[name] for name in (PREFILL, DECODE)}


def test_inputs_merge_whatever_their_lists_hold_but_not_across_the_two_rules(recording, tmp_path, out):
    canary = write_recording(tmp_path / "canary", TWO_LISTS | {"num_blocks": 300, DECODE: [3, 16]}, trace(seed=1))
    assert tuned(recording, canary, "--out", out)["before"]["shapes"] == {PREFILL: 8, DECODE: 2}

    older = write_recording(tmp_path / "older", CUDA, trace())
    result = run(older, recording, "--out", out)
    assert result.exit_code == 2
    assert re.search("two.jsonl has the prefill and decode sizes .*older has a single list", result.stderr)
    assert DECODE in tuned(older, recording, "--out", out, "--vllm", "0.36")
    assert tuned(recording, "--out", out, "--vllm", "0.33")["config"]["capture_sizes"] == TWO_LISTS[PREFILL]
    assert list(written(out)) == ["cudagraph_capture_sizes"]


def test_a_users_sizes_replace_the_stored_ones_in_either_form():
    def sizes(stored, **overrides):
        config = overridden(Config(**stored).to_dict(), overrides)
        return getattr(config, PREFILL), getattr(config, DECODE), config.capture_sizes

    assert sizes(TWO_LISTS, capture_sizes=[3, 40]) == ((3, 40), (3, 16), (3, 16, 40))
    assert sizes(TWO_LISTS, **{PREFILL: [5]}) == ((5,), (1, 2, 4, 8, 16), (1, 2, 4, 5, 8, 16))
    assert sizes(TWO_LISTS, profile="ascend") == (None, None, tuple(TWO_LISTS[PREFILL]))
    assert sizes(TWO_LISTS, profile="gaudi") == (None, None, ())
    assert sizes(CUDA | {"profile": "cuda-v2"}, **{PREFILL: [5], DECODE: [2]}) == ((5,), (2,), (2, 5))


def test_a_file_from_before_the_two_lists_still_checks(recording, tmp_path):
    assert tuned("--check", STORED, "--config", write_json(tmp_path / "config", CUDA))["matches"]
    result = run("--check", STORED, recording)
    assert result.exit_code == 1
    assert "num_graph_lists: fitted for 1, now 2" in result.stdout


def test_refusals_name_the_cause(recording, tmp_path, out):
    gaudi, older = (write_recording(tmp_path / str(at), each, trace(3)) for at, each in enumerate([GAUDI, CUDA]))
    lists = write_json(tmp_path / "config", {DECODE: [1]})
    for arguments, message in [
        ([recording, "--vllm", "newest"], "--vllm: 'newest' is not a release"),
        ([gaudi, "--vllm", "0.36"], "--vllm: has no meaning for profile gaudi"),
        ([older, "--profile", "ascend", "--vllm", "0.36"], "--vllm: has no meaning for profile ascend"),
        ([recording, "--config", lists, "--vllm", "0.33"], f"{DECODE}: belongs to vLLM 0.34 and later"),
        ([older, "--decode-budget", 3], "--decode-budget: has no meaning for profile cuda with the single list"),
        ([recording, "--budget", 1], "--budget: 0 prefill token sizes cannot cover every load; 1 can"),
        ([recording, "--budget", 9, "--decode-budget", 3], "--budget: cannot be given together"),
    ]:
        result = run("--out", out, *arguments)
        assert (result.exit_code, out.exists()) == (2, False)
        assert message in result.stderr
