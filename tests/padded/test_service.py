"""The padded layout through real sockets and commands."""

import json
import random
from itertools import islice

import grpc
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, ConfigError, Step, connect
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from tests.cases import config, embedded, new, step
from tests.commands import ROOT, eventually, needs_torch, slotwise
from tests.padded.cases import LLAMA_8B, SMALL, gaudi, planned
from tests.padded.test_random_workloads import random_config, random_trace
from tests.streams import SHARED

REQUESTS = [new("d", 1, 5, 1, [8, 9]), new("p", 20, 0, 20, [0, 1, 2, 3, 4]), new("e", 6, 3, 3, [10, 11])]
BUCKET_FILE = "(1, [128, 8192], [0, 64])\n([4, 200], 1, 512)\n"


@pytest.mark.parametrize("seed", range(8))
def test_a_sidecar_gives_the_embedded_plans_and_so_does_falling_back(sidecar, seed):
    rng = random.Random(seed)
    settings = random_config(rng)
    with connect(sidecar.target, settings) as remote, connect("embedded", settings) as local:
        for number, fields in enumerate(islice(Simulator(settings, random_trace(rng)).steps(), 60)):
            assert remote.attached or number > 40
            if number == 40:
                remote._sidecar.close()
            assert remote.plan(Step.from_dict(fields)).to_dict() == local.plan(Step.from_dict(fields)).to_dict()


def test_metrics_hold_the_totals_worked_out_by_hand_and_the_live_verifier_agrees():
    settings = gaudi(**LLAMA_8B, prefill_memory_budget=1000, graph_bypass="with_context", max_cudagraph_capture_size=16)
    with local_sidecar("--verify") as running, connect(running.target, settings, fallback=False) as planner:
        planner.plan(step(*REQUESTS))
        eventually(lambda: running.scrape()["slotwise_verified_steps_total", "passed"])
        samples = running.scrape()
    expected = {
        ("steps_total", "mixed"): 1,
        ("padding_tokens_total", "query_length"): 44 + 1,
        ("padding_tokens_total", "decode_pad_rows"): 3,
        ("kv_blocks_total", "extend"): 1,
        ("padding_kv_blocks_total", "extend"): 3,
        ("padding_kv_blocks_total", "decode"): 6,
        ("bucket_misses_total", "prefill"): 1,
        ("bucket_misses_total", "decode"): 0,
        ("over_budget_total",): 1,
        ("forward_passes_total", "FULL", "none"): 1,
        ("forward_passes_total", "NONE", "above_max_capture_size"): 1,
        ("forward_passes_total", "NONE", "context_above_max_capture_size"): 1,
    }
    assert {key: samples[(f"slotwise_{key[0]}", *key[1:])] for key in expected} == expected


def test_stateless_calls_give_the_embedded_plan(sidecar, http):
    fields = SMALL | {"profile": "gaudi", **LLAMA_8B, "prefill_memory_budget": 2**33}
    fields |= {"bucketing": {"strategy": "lin", "decode_bs": {"min": 2}}, "prompt_buckets": [[1, 32, 0], [1, 32, 2]]}
    expected = planned(Config(**fields), *REQUESTS).to_dict()
    assert http.post("/v1/plan", json={"config": fields, "requests": REQUESTS}).json() == expected

    fields["prompt_buckets"] = [{"shape": bucket} for bucket in fields["prompt_buckets"]]
    requests = [each | {"block_ids": [{"ids": each["block_ids"][0]}]} for each in REQUESTS]
    with grpc.insecure_channel(sidecar.target) as channel:
        response = PlannerServiceStub(channel).Plan(pb.PlanRequest(config=fields, requests=requests))
    for batch, same in zip(response.batches, expected["batches"], strict=True):
        assert (batch.shape, batch.block_list, batch.attention_bytes) == (
            same["shape"],
            same["block_list"],
            same["attention_bytes"] or {},
        )


def test_the_client_reads_the_bucket_file_and_the_sidecar_never_does(sidecar, http, tmp_path):
    path = tmp_path / "buckets.txt"
    path.write_text(BUCKET_FILE)
    fields = {"profile": "gaudi", "num_blocks": 64, "bucket_file": str(path)}
    refusal = http.post("/v1/plan", json={"config": fields, "requests": []})
    assert (refusal.status_code, refusal.json()["error"]["field"]) == (400, "bucket_file")

    settings = Config(**fields)
    path.unlink()
    with connect(sidecar.target, settings, fallback=False) as planner:
        assert planner.plan(step(new("d", 1, 1, 1, [0]))).batches[0].shape == (4, 1, 512)


@needs_torch
def test_torch_buffers_hold_each_batch_at_the_same_addresses(target):
    from slotwise.client.buffers import TorchBuffers

    buffers, addresses = TorchBuffers(gaudi()), set()
    with connect(target, gaudi(), fallback=False) as planner:
        for batch in planner.plan(step(*REQUESTS)).batches:
            tensors = buffers.load(batch)
            assert [each.tolist() for each in tensors] == [getattr(batch, name).tolist() for name in tensors._fields]
            addresses.add((tensors.positions.data_ptr(), tensors.slot_mapping.data_ptr()))
    assert len(addresses) == 1
    for other, misfit in ((buffers, embedded().plan(step(REQUESTS[0])).batches[0]), (TorchBuffers(config()), batch)):
        with pytest.raises(ConfigError, match="another config"):
            other.load(misfit)


def test_buckets_prints_the_shapes_and_the_gaps(tmp_path):
    (tmp_path / "buckets.txt").write_text(BUCKET_FILE)
    (tmp_path / "config.json").write_text('{"num_blocks": 512, "max_model_len": 8192}')
    result = slotwise("buckets", "--config", tmp_path / "config.json", "--bucket-file", tmp_path / "buckets.txt")
    assert [line for line in result.stdout.splitlines() if line.startswith(("(", "#  "))] == [
        "(1, 128, [0, 64])",
        "(1, 8192, [0, 64])",
        "(4, 1, [256])",
        "(200, 1, [512])",
        "#   prefill: rows 1, query 129 to 8192, blocks 1 to 64 (the warm-up skips its bucket)",
        "#   decode: rows 9 to 200, query 1, blocks 513 to 12800 (only with shared blocks)",
        "#   decode: rows 201 to 256, query 1, blocks 1 to 16384",
    ]


@pytest.mark.parametrize(("strategy", "counts"), [("exp", [120, 87]), ("pad", [303, 266]), ("lin", [16321, 2390])])
def test_buckets_reads_the_variables_when_asked(tmp_path, strategy, counts):
    (tmp_path / "config.json").write_text(
        '{"num_blocks": 4096, "max_model_len": 32768, "bucketing": {"decode_bs": {}}}'
    )
    arguments = "buckets", "--json", "--gaudi-env", "--config", tmp_path / "config.json"
    report = json.loads(slotwise(*arguments, VLLM_BUCKETING_STRATEGY=strategy).stdout)
    assert [len(report["prompt_buckets"]), len(report["decode_buckets"])] == counts


def test_buckets_exits_with_2_and_the_line_of_a_bad_file(tmp_path):
    (tmp_path / "buckets.txt").write_text(BUCKET_FILE + "(1, 2)")
    result = slotwise("buckets", "--num-blocks", 64, "--bucket-file", tmp_path / "buckets.txt")
    assert (result.returncode, "buckets.txt: line 3: " in result.stderr, result.stdout) == (2, True, "")


def replayed(*arguments):
    result = slotwise("replay", "--json", "--profile", "gaudi", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("trace", [None, "AzureLLMInferenceTrace_conv.csv", "mooncake_conversation_trace.jsonl"])
def test_replay_verifies_every_plan_and_splits_the_waste(trace):
    if trace and not (SHARED / "traces" / trace).exists():
        pytest.skip("the public traces are kept in ../shared")
    report = replayed("--limit", 60, *([SHARED / "traces" / trace] if trace else []))
    assert (report["steps_verified"], report["metrics_checked"]) == (report["steps"], True)
    assert report["waste"].keys() == {"tokens", "decode_rows", "decode_blocks", "prompt_tokens", "context_blocks"}
    blocks, padding = report["kv_blocks"]["decode"], report["padding_kv_blocks"]["decode"]
    assert 0 < report["waste"]["decode_blocks"] == padding / (blocks + padding)


def test_a_flat_recording_replays_padded_with_its_own_block_size():
    report = replayed(ROOT / "examples" / "recording.jsonl", "--target", "embedded")
    assert (report["steps_verified"], report["config"]["kv_groups"][0]["block_size"]) == (3, 4)
