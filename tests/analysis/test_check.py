"""`slotwise check`, and recordings that have a state, copies or faults."""

import json

import pytest
from typer.testing import CliRunner

from slotwise.cli import app
from tests.cases import config, known, new
from tests.tuning.loads import write_json

HEADER = {"version": 2, "config": config().to_dict()}
COUNTS = {"num_prompt_tokens": 5, "num_output_tokens": 1, "num_draft_tokens": 0, "context_len": 0, "write_floor": 0}
HELD = {"id": "a", "fixed_row": 6, "block_ids": [[3, 4]], "marks": [], **COUNTS}
SOUND = [{"requests": [new("a", 5, 0, 5, [3, 4])]}, {"requests": [known("a", 5, 1)]}]
FAULTY = [
    *SOUND,
    {"requests": [new("b", 2, 0, 2, [3])]},
    {"requests": [known("a", 6, 1)]},
    {"requests": [known("b", 2, 1)], "finished": ["a"]},
    {"requests": [known("b", 3, 1)], "block_copies": [[9, 3]]},
    {"requests": [new("c", 2, 0, 2, [5])]},
]


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def as_json(*arguments):
    result = run(*arguments, "--json")
    return result.exit_code, json.loads(result.stdout.splitlines()[-1])


def with_state(**changes):
    return HEADER | {"state": {"num_steps": 70, "row_order": ["a"], "requests": [HELD | changes]}}


def test_a_sound_recording_has_no_fault(tmp_path):
    result = run("check", write_json(tmp_path / "a.jsonl", HEADER, *SOUND))
    assert (result.exit_code, result.stdout) == (0, "0 faults in 2 steps; 1 recording checked\n")


def test_every_fault_is_listed_with_its_file_and_line(tmp_path):
    write_json(tmp_path / "a.jsonl", HEADER, *SOUND)
    path = write_json(tmp_path / "b.jsonl", HEADER, *FAULTY)
    (tmp_path / "c.jsonl").write_text('{"version": 2, "con')  # The sidecar has only begun it.
    result, where = run("check", tmp_path), "block 3 of KV group 0, at its position 0, is overwritten by"
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-3:] == [
        f"{path}:5: overwritten: step 3: request 'a': {where} request 'b' in step 2",
        f"{path}:7: overwritten: step 5: request 'b': {where} a block copy in step 5",
        "2 faults in 9 steps; 2 recordings checked",
    ]


def test_bad_input_is_named_and_the_other_files_are_still_checked(tmp_path):
    bad = write_json(tmp_path / "a.jsonl", HEADER, *FAULTY[:4], {"requests": [known("x", 1, 1)]})
    good = write_json(tmp_path / "b.jsonl", HEADER, *FAULTY)
    (tmp_path / "empty").mkdir()
    status, report = as_json("check", bad, tmp_path / "absent", tmp_path / "empty", good)
    assert (status, report["files"]) == (2, 1)
    assert [(each["file"], each["line"], each["writer"]) for each in report["faults"]] == [
        (str(bad), 5, "b"),
        (str(good), 5, "b"),
        (str(good), 7, None),
    ]
    starts = "line 6: request 'x': id: is unknown", "cannot be read", "has no recordings"
    assert all(each["message"].startswith(start) for each, start in zip(report["errors"], starts, strict=True))


def test_a_group_that_is_not_guarded_is_named(tmp_path):
    header = {"version": 2, "config": config(kv_groups=[{"block_size": 4, "guarded": False}]).to_dict()}
    status, report = as_json("check", path := write_json(tmp_path / "a.jsonl", header, *FAULTY))
    assert (status, report["unguarded"]) == (0, [{"file": str(path), "kv_group": 0}])


def test_plan_starts_from_the_headers_state(tmp_path):
    result = run("plan", write_json(tmp_path / "a.jsonl", with_state(), SOUND[1]))
    (batch,) = json.loads(result.stdout)["batches"]
    assert (batch["slot_mapping"], batch["idx_mapping"]) == ([[17]], [6])


def test_plan_names_every_fault_of_the_step_that_it_refuses(tmp_path):
    twice = {"requests": [new("a", 8, 0, 8, [3, 3]), new("b", 8, 0, 8, [4, 4])]}
    result = run("plan", write_json(tmp_path / "a.jsonl", HEADER, twice))
    assert (result.exit_code, "\n  also step 0: request 'b': block 4" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        (with_state() | {"version": 1}, "state: needs version 2"),
        (HEADER | {"state": []}, "state: "),
        (with_state(block_ids=[[3, 64]]), "state.block_ids: "),
        (with_state(block_ids=[[3], [4]]), "request 'a': state.block_ids: has 2 lists"),
        (with_state(context_len=2**40), "state.requests.0.context_len: "),
        (with_state(marks=[{"kv_group": 0, "column": 2, "writer": "b", "step": 1}]), "state.marks: "),
    ],
)
def test_a_bad_state_is_refused_by_its_field(tmp_path, header, problem):
    result = run("check", write_json(tmp_path / "a.jsonl", header, SOUND[1]))
    assert (result.exit_code, f"a.jsonl: line 1: {problem}" in result.output) == (2, True), result.output


@pytest.mark.parametrize("settings", [{"max_num_seqs": 1, "max_tracked_requests": 1}, {"profile": "ascend"}])
def test_a_state_replays_under_other_settings(tmp_path, settings):
    path, overrides = write_json(tmp_path / "a.jsonl", with_state(), SOUND[1]), write_json(tmp_path / "c", settings)
    status, report = as_json("replay", path, "--config", overrides, "--target", "embedded")
    assert (status, report["steps_verified"], report["tokens"]["decode"]) == (0, 1, 1)


def test_replay_goes_on_after_each_fault_and_counts_them(tmp_path):
    status, report = as_json("replay", write_json(tmp_path / "a.jsonl", with_state(), *FAULTY[1:]))
    figures = [report[key] for key in ("steps", "steps_verified", "cache_faults", "metrics_checked")]
    assert (status, figures, sum(report["tokens"].values())) == (0, [6, 4, 2, True], 8)


def test_tune_goes_on_after_each_fault_and_counts_them(tmp_path, caplog):
    path = write_json(tmp_path / "a.jsonl", with_state(), *FAULTY[1:], *[{"requests": [known("c", 2, 1)]}] * 300)
    status, report = as_json("tune", path, "--out", tmp_path / "sizes.json")
    assert (status, sum(report["steps"].values())) == (0, 306)
    assert f"{path}: has 2 KV cache faults, which slotwise check lists" in caplog.messages
