"""Files that release eb18522 wrote still open, and give what they gave then. README.md says how they were made."""

import gzip
import hashlib
import json
from pathlib import Path
from unittest.mock import ANY

import grpc
import pytest
from typer.testing import CliRunner

from slotwise.cli import app
from slotwise.client import Config, Step, connect
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub

HERE = Path(__file__).parent


def unzipped(name):
    return gzip.decompress((HERE / name).read_bytes()).decode()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


RECORDINGS = sorted(path.name.removesuffix(".jsonl.gz") for path in (HERE / "recordings").iterdir())
ATTACH = json.loads(unzipped("expected/attach.json.gz"))
TUNE = json.loads(unzipped("expected/tune.json.gz"))


def stored_settings(name):
    return json.loads((HERE / "configs" / f"{name}.json").read_text())


def stored_plans(name):
    return json_lines(unzipped(f"expected/{name}.jsonl.gz"))


def stored_steps(name):
    return [Step.from_dict(fields) for fields in json_lines(unzipped(f"recordings/{name}.jsonl.gz"))[1:]]


def without_block_tables(plan):
    batches = [{key: value for key, value in batch.items() if key != "block_table"} for batch in plan["batches"]]
    return plan | {"batches": batches}


def is_unrounded(plan):
    """That release gave an Ascend batch with one draft a graph of one token, which the engine rounds up to two."""
    batch = plan["batches"][0] if isinstance(plan, dict) and plan["batches"] else {}
    return batch.get("slot_layout") == "padded" and batch["num_tokens_after_padding"] == 1 and not batch["reason"]


def assert_same_steps(now, then):
    """Step by step, so that a failure shows one small difference."""
    for number, (value, stored) in enumerate(zip(now, then, strict=True)):
        if is_unrounded(stored):
            assert value["batches"][0]["num_tokens_after_padding"] == 2
            value, stored = (each["req_ids"] for each in (value, stored))
        assert value == stored, f"step {number}"


def cut_to(stored, value):
    """`value` without the keys that later releases have added, at any depth."""
    if isinstance(stored, dict) and isinstance(value, dict):
        return {key: cut_to(stored[key], each) for key, each in value.items() if key in stored}
    if isinstance(stored, list) and isinstance(value, list) and len(stored) == len(value):
        return [*map(cut_to, stored, value)]
    return value


def digest_as_stored(plan):
    """The last word of a flat batch's header was unused then. It now says whether the batch is a uniform decode."""
    data = bytearray(plan)
    if (start := data.find(b"sw1flat.")) >= 0:
        last_word = slice(start + 36, start + 40)
        assert int.from_bytes(data[last_word], "little") in (0, 1)
        data[last_word] = bytes(4)
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.fixture
def run(monkeypatch):
    """The command's output. It runs in this process, since a new one for each file would load the kernels again."""
    monkeypatch.chdir(HERE)

    def invoke(*arguments, exit_code=0):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.stdout

    return invoke


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_gives_the_same_plans_and_block_tables(run, name):
    assert_same_steps(json_lines(run("plan", "--block-table", f"recordings/{name}.jsonl.gz")), stored_plans(name))


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_config_keeps_its_values(name):
    stored = stored_settings(name)
    assert cut_to(stored, json.loads(json.dumps(Config.from_dict(stored).to_dict()))) == stored


@pytest.mark.parametrize(
    ("config", "recording"), [*((name, name) for name in RECORDINGS), ("spelled_pcp_split", "ascend_pcp_mla")]
)
def test_a_config_gives_the_same_plans_through_shared_memory(sidecar, config, recording):
    settings = Config.from_dict(stored_settings(config))
    with connect(sidecar.target, settings, transport="shm", fallback=False, timeout_s=60) as planner:
        plans = [json.loads(json.dumps(planner.plan(step).to_dict())) for step in stored_steps(recording)]
    assert_same_steps(plans, map(without_block_tables, stored_plans(recording)))


@pytest.mark.parametrize("name", ATTACH)
def test_packed_steps_get_the_same_packed_plans(sidecar, name):
    requests = [
        pb.AttachRequest(open=pb.Open(protocol_version=1, config_json=json.dumps(stored_settings(name)))),
        *(pb.AttachRequest(step=bytes.fromhex(each["step"])) for each in ATTACH[name]),
    ]
    with grpc.insecure_channel(sidecar.target) as channel:
        opened, *answers = PlannerServiceStub(channel).Attach(iter(requests), timeout=60)
    assert opened.HasField("opened"), opened
    digests = [digest_as_stored(each.plan) if each.plan else str(each) for each in answers]
    assert_same_steps(digests, [each["plan"] for each in ATTACH[name]])


@pytest.mark.parametrize("source", TUNE["reports"])
def test_tuning_gives_the_same_figures(run, tmp_path, source):
    # The sentences may be reworded.
    stored = {key: value for key, value in TUNE["reports"][source].items() if key not in ("notes", "verdict")}
    if "prompt_buckets" in stored:  # That release's buckets were not safe, and its cost was a mean of ratios.
        stored = {key: stored[key] for key in ("steps", "config")} | {"before": stored["before"] | {"cost": ANY}}
    elif source in ("recordings/observed_flat.jsonl.gz", "histograms/flat.json"):
        stored["helps"] = True  # That release let the passes without a graph hide a large fall in padding.
    # Older releases of Click mix the progress lines into the output.
    report = json.loads(run("tune", source, "--out", tmp_path / "shapes", "--json").splitlines()[-1])
    assert cut_to(stored, report) == stored


@pytest.mark.parametrize("check", TUNE["checks"], ids=lambda check: " ".join(check["arguments"]))
def test_checking_a_tuned_file_gives_the_same_answer(run, check):
    stored = check["result"]
    result = json.loads(run("tune", "--check", *check["arguments"], "--json", exit_code=0 if stored["matches"] else 1))
    assert {key: result[key] for key in stored} == stored


@pytest.mark.parametrize("key", ["prompt_buckets", "decode_buckets"])
def test_a_bucket_file_gives_the_same_buckets(key):
    from_file = {"bucket_file": str(HERE / "tuned" / "buckets.txt"), "prompt_buckets": None, "decode_buckets": None}
    config = Config.from_dict(stored_settings("observed_padded") | from_file)
    assert [list(bucket) for bucket in config.to_dict()[key]] == TUNE["buckets"][key]
