"""Context parallelism and Ascend through real sockets and commands."""

import json
import random
from contextlib import ExitStack

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Step, connect
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from tests.ascend.cases import ascend, on_every_rank, planned
from tests.ascend.workloads import random_config, random_steps
from tests.cases import new, step
from tests.commands import eventually, needs_torch, slotwise
from tests.streams import SHARED

MIXED = [new("d", 1, 2, 1, [1]), new("p", 5, 0, 5, [2])]


@pytest.mark.parametrize("seed", range(12))
def test_a_sidecar_gives_the_embedded_plans(sidecar, seed):
    rng = random.Random(seed)
    config = rng.choice(on_every_rank(random_config(rng)))
    with connect(sidecar.target, config, fallback=False) as remote, connect("embedded", config) as local:
        for fields in random_steps(rng, config):
            theirs, ours = (planner.plan(Step.from_dict(fields)) for planner in (remote, local))
            assert theirs.to_dict() == ours.to_dict()
            assert [each.tolist() for each in theirs.batches[0].block_table] == [
                each.tolist() for each in ours.batches[0].block_table
            ]


def test_the_ranks_of_an_engine_count_a_step_once_and_the_live_verifier_agrees():
    config = ascend(pcp_size=2, dcp_size=2, engine_id="one", graph_mode="PIECEWISE", capture_sizes=[8])
    with local_sidecar("--verify") as running, ExitStack() as stack:
        for each in on_every_rank(config):
            stack.enter_context(connect(running.target, each, fallback=False)).plan(step(*MIXED))
        eventually(lambda: running.scrape()["slotwise_verified_steps_total", "passed"] == 4)
        samples = running.scrape()
    causes = "prefill_alignment", "decode_duplication", "graph"
    assert [samples["slotwise_padding_tokens_total", cause] for cause in causes] == [3, 1, 6]
    assert (samples["slotwise_tokens_total", "prefill"], samples["slotwise_padding_ratio_sum",]) == (5, 10 / 16)


def test_the_stateless_call_has_every_field(sidecar):
    config = ascend(pcp_size=2, pcp_rank=1, mla=True)
    (expected,) = planned(config, *MIXED).to_dict()["batches"]
    requests = [each | {"block_ids": [{"ids": each["block_ids"][0]}]} for each in MIXED]
    with grpc.insecure_channel(sidecar.target) as channel:
        (batch,) = PlannerServiceStub(channel).Plan(pb.PlanRequest(config=config.to_dict(), requests=requests)).batches
    assert MessageToDict(batch.slot_mapping[0]) == {"slots": list(map(str, expected.pop("slot_mapping")[0]))}
    assert {name: getattr(batch, name) for name in expected} == expected


@needs_torch
@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"pcp_size": 4, "num_spec_tokens": 3, "max_num_batched_tokens": 32}, (1, 1, 4)),
        ({"pcp_size": 4, "pcp_rank": 3, "max_num_batched_tokens": 8}, (1, 0, 1)),
        ({"graph_mode": "FULL", "capture_sizes": [9]}, (1, 1, 1)),
        ({"profile": "cuda", "dcp_size": 2}, (1, 1, 1)),
    ],
    ids=["duplicated drafts", "one-token prefills", "a padding request", "cuda"],
)
def test_torch_buffers_hold_the_fullest_batch(settings, counts):
    from slotwise.client.buffers import TorchBuffers

    config = ascend(**settings)
    (batch,) = planned(config, *(new(str(row), *counts, [1 + row], draft=counts[2] - 1) for row in range(8))).batches
    tensors = TorchBuffers(config).load(batch)
    assert "local_seq_lens" in tensors._fields
    for name, tensor in tensors._asdict().items():
        assert [each.tolist() for each in tensor] == [each.tolist() for each in getattr(batch, name)], name


@pytest.mark.parametrize("trace", [None, "mooncake_conversation_trace.jsonl"])
@pytest.mark.parametrize(("profile", "settings"), [("ascend", {"pcp_size": 2, "dcp_size": 2}), ("ascend-310p", {})])
def test_replay_verifies_every_plan_and_splits_the_waste(tmp_path, trace, profile, settings):
    if trace and not (SHARED / "traces" / trace).exists():
        pytest.skip("the public traces are kept in ../shared")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    arguments = ["--profile", profile, "--config", tmp_path / "config.json", "--limit", 30]
    result = slotwise("replay", "--json", *arguments, *([SHARED / "traces" / trace] if trace else []))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["steps_verified"], report["metrics_checked"]) == (report["steps"], True)
    assert report["padding_tokens"]["decode_duplication"] == (report["tokens"]["decode"] if settings else 0)
    assert report["waste"].pop("tokens") == pytest.approx(sum(report["waste"].values()))
