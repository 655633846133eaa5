"""`Plan` over gRPC and `POST /v1/plan`."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import connect
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from tests.cases import batch, config, embedded, known, new, step
from tests.commands import children, total

CONFIG = {"num_blocks": 64, "kv_groups": [{"block_size": 4}], "max_num_seqs": 8, "max_model_len": 128}
CYCLE = [new("A", 8, 0, 8, [1, 2]), new("B", 4, 6, 1, [3, 4]), new("C", 20, 8, 8, [5, 6, 7, 8])]


@pytest.fixture
def channel(sidecar):
    with grpc.insecure_channel(sidecar.target) as channel:
        yield channel


def plan_request(requests, **settings):
    requests = [each | {"block_ids": [{"ids": ids} for ids in each["block_ids"]]} for each in requests]
    return pb.PlanRequest(config=CONFIG | settings, requests=requests)


def test_http_gives_the_embedded_plan(http):
    response = http.post("/v1/plan", json={"config": CONFIG, "requests": CYCLE})
    assert response.json() == embedded().plan(step(*CYCLE)).to_dict()


def test_grpc_takes_the_order_listed_as_the_previous_one(channel):
    response = PlannerServiceStub(channel).Plan(plan_request(CYCLE))
    assert (response.req_ids, [swap.rows for swap in response.swaps]) == (["B", "C", "A"], [[1, 0], [1, 2]])
    assert response.batches[0].slot_mapping[0].slots == [18, *range(28, 36), *range(4, 12)]
    assert (response.batches[0].reason, response.counts.tokens["extend"]) == ("above_max_capture_size", 8)


def test_grpc_can_say_that_there_is_no_null_block(channel):
    response = PlannerServiceStub(channel).Plan(plan_request([new("A", 1, 0, 1, [0])], null_block=-1))
    assert response.batches[0].slot_mapping[0].slots == [0]


def test_a_stateless_step_may_correct_for_rejected_drafts(http):
    settings = CONFIG | {"num_spec_tokens": 2, "async_spec": True}
    response = http.post("/v1/plan", json={"config": settings, "requests": [new("A", 2, 7, 1, [1, 2], rejected=2)]})
    assert response.json()["batches"][0]["positions"][0] == 5


def test_a_grpc_refusal_is_typed_and_names_request_and_field(channel):
    with pytest.raises(grpc.RpcError) as failure:
        PlannerServiceStub(channel).Plan(plan_request([new("A", 1, 0, 1, [64])]))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    refusal = pb.Refusal()
    assert rpc_status.from_call(failure.value).details[0].Unpack(refusal)
    assert (refusal.kind, refusal.req_id, refusal.field) == (pb.REFUSAL_KIND_STEP, "A", "block_ids")


@pytest.mark.parametrize("req_id", ["", "x" * 20_000, "\U0001f600" * 512], ids=["empty", "huge", "wide"])
def test_a_grpc_refusal_arrives_whatever_the_id(channel, req_id):
    with pytest.raises(grpc.RpcError) as failure:
        PlannerServiceStub(channel).Plan(plan_request([new(req_id, 1, 0, 1, [64])]))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_hit_in_mid_block_needs_its_copy(channel, http):
    arrival, stub = [new("A", 4, 2, 2, [3])], PlannerServiceStub(channel)
    request = plan_request(arrival, prefix_match_unit=2)
    with pytest.raises(grpc.RpcError, match="copies nothing into it") as failure:
        stub.Plan(request)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    request.block_copies.add(source=0, destination=3)  # Protobuf leaves a 0 out.
    assert stub.Plan(request).batches[0].slot_mapping[0].slots == [14, 15]

    body = {"config": CONFIG | {"prefix_match_unit": 2}, "requests": arrival}
    error = http.post("/v1/plan", json=body).json()["error"]
    assert (error["type"], [fault["kind"] for fault in error["faults"]]) == ("StepError", ["missing_copy"])
    assert http.post("/v1/plan", json=body | {"block_copies": [[9, 3]]}).status_code == 200


def test_a_field_from_a_newer_proto_is_refused_not_dropped(channel):
    request = plan_request(CYCLE)
    request.config.MergeFromString(b"\xa0\x06\x02")  # Field 100, value 2.
    with pytest.raises(grpc.RpcError, match="fields that this sidecar does not know"):
        PlannerServiceStub(channel).Plan(request)


@pytest.mark.parametrize("service", ["", "slotwise.v1.PlannerService"])
def test_grpc_health(channel, service):
    response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert response.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("body", "status", "error"),
    [
        ({"config": CONFIG, "requests": [known("A", 1, 1)]}, 400, {"type": "StepError", "req_id": "A", "field": "id"}),
        ({"config": CONFIG | {"colour": 1}}, 400, {"type": "ConfigError", "field": "colour"}),
        ({"config": CONFIG, "request": []}, 400, {"type": "StepError", "field": "request"}),
        ({"requests": CYCLE}, 400, {"type": "ConfigError", "field": "config"}),
        ([], 400, {"type": "StepError", "field": "body"}),
        ({"config": CONFIG, "requests": [{"id": "\ud800"}]}, 400, {"type": "WireError"}),
        (b"\xff{", 400, {"type": "WireError", "field": "body"}),
        pytest.param(b"[" * 100_000, 400, {"type": "WireError"}, id="nested"),
        pytest.param(b" " * (2**24 + 1), 413, {"field": "body"}, id="huge"),
    ],
)
def test_an_http_refusal_is_typed(http, body, status, error):
    response = http.post("/v1/plan", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert response.json()["error"].items() >= error.items()


def test_a_call_is_not_the_fleets_load(sidecar, http):
    before = total(sidecar, "tokens")
    assert http.post("/v1/plan", json={"config": CONFIG, "requests": CYCLE}).status_code == 200
    assert total(sidecar, "tokens") == before


def test_a_small_call_with_a_huge_answer_is_refused(http):
    settings = {"profile": "gaudi", "num_blocks": 2, "prompt_buckets": [[1, 2**23, 2**22]]}
    error = http.post("/v1/plan", json={"config": settings, "requests": [new("a", 1, 0, 1, [1])]}).json()["error"]
    assert "above the limit of 8388608 for one call" in error["message"]


def test_a_call_that_never_ends_holds_up_no_worker_and_its_process_is_replaced():
    with local_sidecar() as sidecar, ThreadPoolExecutor(1) as pool:
        call = partial(httpx.post, f"{sidecar.url}/v1/plan", json={"config": CONFIG}, trust_env=False, timeout=120)
        assert call().status_code == 200
        (child,) = (each for each in children(sidecar.process.pid) if b"spawn_main" in command_of(each))
        os.kill(child, signal.SIGSTOP)
        try:
            pending = pool.submit(call)
            with connect(sidecar.target, config(), fallback=False, timeout_s=60) as planner:
                assert batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]
            assert not pending.done()
        finally:
            os.kill(child, signal.SIGKILL)
        assert (pending.result().status_code, call().status_code) == (503, 200)


def command_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()
