"""Each format of trace, its unit of time, and the options that pick from it."""

import json

import pytest

from slotwise.analysis.files import Lines
from slotwise.analysis.pace import Pace
from slotwise.analysis.traces import reader
from slotwise.analysis.traces.reader import describe_trace, read_trace
from slotwise.analysis.traces.reading import read_options
from slotwise.analysis.workloads import SimulatedWorkload
from slotwise.planner.errors import ConfigError, FileError
from tests.commands import slotwise
from tests.tuning.loads import CUDA, TWO_LISTS, trace, tuned, write_json, write_recording, write_trace

ROWS = [(0, 600, 3), (1.5, 100, 4), (4.25, 40, 5)]
UNIX_S = 1_760_000_000
LENGTHS = "timestamp", "input_length", "output_length"


def read(text, *, pace=Pace(), limit=None, **options):  # noqa: B008
    given = dict.fromkeys(("columns", "unit", "request_rate", "start", "duration")) | options
    return read_trace(Lines(text.encode()), read_options(**given), pace, limit)


def table(header, time=str):
    return "\n".join([header, *(f"{time(at)},{prompt},{output}" for at, prompt, output in ROWS)])


def records(time=float, block=None, **more):
    def hashes(index, prompt):
        return {"hash_ids": [100 * index + each for each in range(-(-prompt // block))]} if block else {}

    rows = (dict(zip(LENGTHS, (time(at), prompt, output), strict=True)) for at, prompt, output in ROWS)
    return [row | hashes(index, row["input_length"]) | more for index, row in enumerate(rows)]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def aiperf(key):
    failed = {"metadata": {key: 0}, "metrics": {"error_isl": {"value": 5}}, "error": {"code": 500}}
    names = "input_sequence_length", "output_sequence_length"
    done = (
        {
            "metadata": {key: int((UNIX_S + at) * 10**9)},
            "metrics": {name: {"value": count} for name, count in zip(names, counts, strict=True)},
            "error": None,
        }
        for at, *counts in ROWS
    )
    return lines([failed, *done])


BENCH = {
    "version": 2,
    "start_times": [0, 90, 91.5, 94.25],
    "input_lens": [7, 600, 100, 40],
    "output_lens": [0, 3, 4, 5],
}
BENCH["errors"] = ["refused", "", "", ""]
FILES = {
    "Vidur": table("arrived_at,num_prefill_tokens,num_decode_tokens"),
    "GuideLLM's CSV": table(",".join(LENGTHS)),
    "GuideLLM's JSON list": json.dumps(records(lambda at: UNIX_S + at), indent=2),
    "Unix seconds": lines(records(lambda at: UNIX_S + at, block=512)),
    "Unix milliseconds": lines(records(lambda at: 1000 * (UNIX_S + at))),
    "Mooncake": lines(records(lambda at: int(1000 * at), block=512)),
    "Qwen-Bailian": lines(records(block=16, chat_id=1)),
    "AIPerf's export": aiperf("request_start_ns"),
    "AIPerf's older export": aiperf("timestamp_ns"),
    "vllm bench serve": json.dumps(BENCH),
    "the same, indented": json.dumps(BENCH, indent=1),
    "plain": table("timestamp,prompt_tokens,completion_tokens"),
    "plain, with exponents": table("timestamp,prompt_tokens,completion_tokens", "{:.18e}".format),
    "plain, in Unix milliseconds": table("timestamp,prompt_tokens,completion_tokens", lambda at: 1000 * (UNIX_S + at)),
    "plain, with dates": table("Timestamp,Prompt tokens,Completion tokens", "2024-05-12 00:00:{:05.2f}+00:00".format),
}


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_every_format_gives_the_same_requests(text):
    assert [each[:3] for each in read(text).requests] == [pytest.approx(each, abs=1e-5) for each in ROWS]


@pytest.mark.parametrize(
    "text",
    [lines(records()), lines(records(int)), lines(records(block=512)), lines(records(int, block=16))],
    ids=["GuideLLM", "whole seconds", "fractions with Mooncake's hashes", "vLLM's timed trace"],
)
def test_a_unit_that_the_file_leaves_open_is_asked_for(text):
    with pytest.raises(FileError, match=r"span 4.\d s in seconds or 4.* ms in milliseconds; give --time-unit"):
        read(text)
    assert (
        4 <= read(text, unit="s").summary["seconds"] == pytest.approx(1000 * read(text, unit="ms").summary["seconds"])
    )


def test_any_table_is_read_by_its_columns():
    nested = lines({"t": 1e6 * at, "usage": {"in": prompt, "out": output}} for at, prompt, output in ROWS)
    for text, columns, unit in (nested, "t,usage.in,usage.out", "us"), (table("Sent at,A,B"), "sent at, a, b", "s"):
        assert [each[:3] for each in read(text, columns=columns, unit=unit).requests] == ROWS
    with pytest.raises(FileError, match="lacks the column x or b; it has 'Sent at', 'A', 'B'"):
        read(table("Sent at,A,B"), columns="t,x,b")


def test_without_arrival_times_a_rate_is_offered():
    text = json.dumps({"request_rate": float("inf"), "input_lens": [9] * 2000, "output_lens": [3] * 2000})
    with pytest.raises(FileError, match="has no arrival times; give --request-rate"):
        read(text)
    assert read(text, request_rate=4).summary["seconds"] == pytest.approx(500, rel=0.1)


def hit_tokens(requests):
    workload = SimulatedWorkload(requests, {})
    for _ in workload.steps():
        pass
    return workload.simulation()["prefix_hit_tokens"]


def test_a_block_that_is_hashed_by_itself_hits_only_behind_an_equal_prefix():
    rows = [{"chat_id": at, "timestamp": at, "input_length": 40, "output_length": 1} for at in range(3)]
    text = lines(row | {"hash_ids": ids} for row, ids in zip(rows, ([1, 2, 3], [4, 5, 6], [1, 5, 7]), strict=True))
    assert hit_tokens(read(text).requests) == 16


def test_a_sessions_turns_build_on_each_other():
    turns = [
        {"session_id": "a", "timestamp": 1000, "input_length": 600, "output_length": 40, "hash_ids": [1, 2]},
        {"session_id": "b", "timestamp": 1500, "input_length": 520, "output_length": 1, "hash_ids": [1, 3]},
        {"session_id": "a", "delay": 2000, "input_length": 150, "output_length": 20},
    ]
    requests = read(lines(turns), pace=Pace(step_ms=25, token_ms=0)).requests
    assert [each[:3] for each in requests] == [(0, 600, 40), (0.5, 520, 1), (3, 790, 20)]
    assert hit_tokens(requests) == 512 + 592

    untimed = lines({key: value for key, value in turn.items() if key != "timestamp"} for turn in turns)
    with pytest.raises(FileError, match="has no arrival times"):
        read(untimed)
    assert sorted(each.num_prompt_tokens for each in read(untimed, request_rate=1).requests) == [520, 600, 790]


HOURS = "timestamp,prompt_tokens,completion_tokens\n" + "".join(f"{10 * at},{at + 1},1\n" for at in range(2000, -1, -1))


def test_a_stretch_of_time_is_picked_and_said():
    picked = read(HOURS, start="2h", duration="1m", pace=Pace(replicas=2, rate_scale=10))
    assert [each[:2] for each in picked.requests] == [(0, 721), (2, 723), (4, 725)]
    assert describe_trace(picked.summary) == (
        "Read a plain table, with times in seconds: 2,001 requests over 5.6 h, or 0.10 a second. "
        "From 120 min on, the engine gets 3 requests over 4.0 s, or 0.50 a second."
    )


def test_no_stretch_or_too_long_a_one_is_refused(monkeypatch):
    with pytest.raises(FileError, match=r"has no request in the stretch .* 2,001 requests over 5\.6 h"):
        read(HOURS, start="1d")
    monkeypatch.setattr(reader, "MAX_REQUESTS", 100)
    with pytest.raises(FileError, match="at most 100 are simulated; pick some with --start"):
        read(HOURS)
    assert len(read(HOURS, limit=100).requests) == 100


@pytest.mark.parametrize(
    "option", [{"columns": "a"}, {"unit": "h"}, {"request_rate": float("nan")}, {"start": "-1"}, {"duration": "1 week"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigError, match=next(iter(option)).replace("_", "-")):
        read(HOURS, **option)


def test_the_commands_say_what_they_read_and_refuse_these_options_for_a_recording(tmp_path):
    path = write_trace(tmp_path / "trace", trace())
    result = slotwise("replay", path, "--target", "embedded", "--duration", "0.2", "--json")
    assert "200 requests over 7.9 s, or 25.13 a second" in result.stderr
    assert json.loads(result.stdout)["requests"] == 6
    assert "From 1.1 s on, the engine gets 173 requests" in tuned(path, "--start", "1s")["assumptions"][0]
    result = slotwise("tune", write_recording(tmp_path / "steps", CUDA, trace(5)), "--start", "1s")
    assert (result.returncode, "apply only to a trace's file" in result.stderr) == (2, True)


@pytest.mark.parametrize("settings", [CUDA, TWO_LISTS], ids=["one list", "two lists"])
def test_the_file_that_tune_writes_is_a_config(tmp_path, settings):
    path = write_trace(tmp_path / "trace", trace())
    tuned(path, "--config", write_json(tmp_path / "config", settings), "--out", tmp_path / "out", "--force")
    written = json.loads((tmp_path / "out").read_text())
    result = slotwise("replay", path, "--limit", 2, "--target", "embedded", "--config", tmp_path / "out", "--json")
    used = json.loads(result.stdout)["config"]
    assert {key: used[key.replace("cudagraph_capture_sizes", "capture_sizes")] for key in written} == written


def test_vllms_other_keys_are_said_to_be_ignored_or_are_refused():
    def replayed(**keys):
        return slotwise("replay", "--limit", 1, "--target", "embedded", "--json", "--config", json.dumps(keys))

    result = replayed(cudagraph_mode="full_decode_only", custom_ops=["all"])
    assert (json.loads(result.stdout)["config"]["graph_mode"], "custom_ops" in result.stderr) == (
        "FULL_DECODE_ONLY",
        True,
    )
    assert "list the sizes in decode_cudagraph" in replayed(max_decode_cudagraph_capture_requests=8).stderr
