"""Each limit, at its value and far beyond, against a sidecar with capped memory and CPU time."""

import json
import queue
import re
import resource
import socket
from pathlib import Path

import grpc
import httpx
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config, ConfigError, Step, StepError, UnavailableError, connect
from slotwise.planner import limits
from slotwise.server.bounded_json import MAX_LISTS, MAX_OBJECTS
from slotwise.server.calls import OPENING_S
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from slotwise.wire import MAX_MESSAGE_BYTES, MAX_PLAIN_BYTES
from slotwise.wire.sizes import max_worker_bytes
from tests.cases import batch, config, new
from tests.commands import eventually

SMALL = {
    "num_blocks": 64,
    "max_num_seqs": 1,
    "max_tracked_requests": 1,
    "max_model_len": 16,
    "max_num_batched_tokens": 8,
}
GAUDI = {"profile": "gaudi", "bucketing": {"strategy": "none"}}
MAX_WORKERS = 8
MIB = 2**20


def status(sidecar, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{sidecar.process.pid}/status").read_text())[1]) * 1024


@pytest.fixture(scope="module")
def capped():
    """Past a cap the kernel fails its allocations or kills it. A worker stays attached, and must not notice."""
    with (
        local_sidecar(
            "--max-workers", str(MAX_WORKERS), "--max-memory-bytes", str(2**35), MALLOC_ARENA_MAX="2"
        ) as sidecar,
        connect(sidecar.target, config(), fallback=False, timeout_s=60) as neighbour,
    ):
        # Untouched block tables and their links count here, though they take no memory.
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_DATA, (status(sidecar, "VmData") + 4096 * MIB,) * 2)
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_CPU, (90, 90))
        yield sidecar
        assert batch(neighbour, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]
        assert status(sidecar, "VmHWM") < 1536 * MIB


def post(sidecar, body):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = httpx.post(f"{sidecar.url}/v1/plan", content=content, trust_env=False, timeout=120)
    return response.status_code, response.json().get("error", {}).get("field")


def one(name, **others):
    return lambda value: {name: value, **others}


@pytest.mark.parametrize(
    ("settings", "limit", "field"),
    [
        (one("max_num_seqs", max_tracked_requests=None), limits.MAX_NUM_SEQS, "max_num_seqs"),
        (one("max_tracked_requests"), limits.MAX_TRACKED_REQUESTS, "max_tracked_requests"),
        (one("max_num_batched_tokens"), limits.MAX_BATCHED_TOKENS, "max_num_batched_tokens"),
        (one("max_model_len"), limits.MAX_MODEL_LEN, "max_model_len"),
        (one("max_tracked_requests", max_model_len=2**26), 64, "max_model_len"),
        (one("num_spec_tokens"), limits.MAX_SPEC_TOKENS, "num_spec_tokens"),
        (one("rank"), limits.MAX_RANK, "rank"),
        (one("dcp_size"), limits.MAX_CP_SIZE, "dcp_size"),
        (one("pcp_size", profile="ascend"), limits.MAX_CP_SIZE, "pcp_size"),
        (one("sequence_parallel_size", profile="ascend"), limits.MAX_CP_SIZE, "sequence_parallel_size"),
        (one("max_num_batched_tokens", profile="ascend", dcp_size=1024), 2**13 - 1, "max_num_batched_tokens"),
        (one("max_num_batched_tokens", kv_groups=[{}] * 64), 2**17, "max_num_batched_tokens"),
        (one("num_blocks"), limits.INT32_MAX, "num_blocks"),
        (one("num_blocks", contiguous_pa=True, **GAUDI), limits.MAX_BLOCK_LIST_ENTRIES - 1, "num_blocks"),
        (one("max_cudagraph_capture_size"), limits.MAX_CAPTURE_SIZE, "max_cudagraph_capture_size"),
        (lambda count: {"kv_groups": [{}] * count}, limits.MAX_KV_GROUPS, "kv_groups"),
        (lambda length: {"model": "x" * length}, limits.MAX_ID_LENGTH, "model"),
        (lambda length: {"engine_id": "x" * length}, limits.MAX_ID_LENGTH, "engine_id"),
        (lambda count: {"decode_buckets": [[1, 1, 1]] * count, **GAUDI}, limits.MAX_BUCKETS, "decode_buckets"),
    ],
)
def test_a_setting(capped, settings, limit, field):
    far = min(limit * 30, 2**20) if field == "decode_buckets" else limit * 30
    found = [post(capped, {"config": SMALL | settings(value), "requests": []}) for value in (limit, limit + 1, far)]
    assert found == [(200, None), (400, field), (400, field)]


def prompts(count, id_length=0):
    return [new(f"{index:0{id_length}}", 1, 0, 1, [1 + index]) for index in range(count)]


@pytest.mark.parametrize(
    ("requests", "limit", "far", "field"),
    [
        (prompts, limits.MAX_NUM_SEQS, 100_000, "requests"),
        (lambda tokens: [new("a", 1, 0, tokens, [1])], 2**16, 2**31 - 1, "num_scheduled_tokens"),
        (lambda length: prompts(1, length), limits.MAX_ID_LENGTH, 10**7, "id"),
        (lambda blocks: [new("a", 1, 0, 1, [1] * blocks)], 1, 10**6, "block_ids"),
    ],
    ids=["rows", "tokens", "id", "table"],
)
def test_a_step(capped, requests, limit, far, field):
    settings = {"num_blocks": 2**17, "kv_groups": [{"block_size": 2**16}], "max_model_len": 2**16}
    settings |= {"max_num_seqs": limits.MAX_NUM_SEQS, "max_num_batched_tokens": 2**16}
    found = [post(capped, {"config": settings, "requests": requests(size)}) for size in (limit, limit + 1, far)]
    assert found == [(200, None), (400, field), (400, field)]


def test_tracked_requests(capped):
    with connect(capped.target, config(max_tracked_requests=8), fallback=False) as planner:
        for request in prompts(8):
            batch(planner, request)
        with pytest.raises(StepError, match="all 8 max_tracked_requests"):
            planner.plan(Step.from_dict({"requests": prompts(16)[8:]}))


def test_an_http_body_and_its_nesting(capped):
    body = json.dumps({"config": SMALL}).encode()
    assert post(capped, body.ljust(MAX_PLAIN_BYTES)) == (200, None)
    assert post(capped, body.ljust(MAX_PLAIN_BYTES + 1)) == (413, "body")
    for part, limit in ((b"{},", MAX_OBJECTS - 2), (b"[],", MAX_LISTS - 1)):
        bodies = (b'{"config": {"num_blocks": [%s0]}}' % (part * count) for count in (limit, limit + 1, 5_000_000))
        assert [post(capped, each) for each in bodies] == [(400, "num_blocks"), (400, "body"), (400, "body")]
    nested = [post(capped, b'{"config": {"num_blocks": %s}}' % (b"[" * n + b"]" * n)) for n in (190, 1_000_000)]
    assert nested == [(400, "num_blocks"), (400, "body")]


def test_a_body_without_end_is_refused_at_the_limit(capped):
    with socket.create_connection(("127.0.0.1", httpx.URL(capped.url).port), 60) as connection:
        connection.sendall(b"POST /v1/plan HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % 2**40)
        connection.sendall(bytes(MAX_PLAIN_BYTES + MIB))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_grpc_messages(capped):
    options = [("grpc.max_send_message_length", -1)]
    with grpc.insecure_channel(capped.target, options) as channel:
        plan = channel.unary_unary("/slotwise.v1.PlannerService/Plan")
        empty_requests = b"\x12\x00" * (MAX_PLAIN_BYTES // 2)
        for request, said in (
            (empty_requests[: 2 * MIB], "requests: has 1048576 entries"),
            (empty_requests * 4, "PlanRequest: is above the limit"),
            (b"\xff", "PlanRequest: is garbled"),
        ):
            with pytest.raises(grpc.RpcError, match=said):
                plan(request)

        def attach(config_json, *steps):
            opening = pb.AttachRequest(open=pb.Open(protocol_version=1, config_json=config_json))
            return [*PlannerServiceStub(channel).Attach(iter([opening, *(pb.AttachRequest(step=s) for s in steps)]))]

        text = json.dumps(SMALL)
        assert attach(text.ljust(MAX_PLAIN_BYTES + 1))[0].refusal.field == "config_json"
        assert (
            attach(json.dumps(SMALL | {"model": "é" * (MAX_PLAIN_BYTES // 2)}, ensure_ascii=False))[0].refusal.field
            == "config_json"
        )
        held = status(capped, "VmRSS")
        opened, refused = attach(text.ljust(MAX_PLAIN_BYTES), bytes(MAX_MESSAGE_BYTES - 16))
        assert (opened.HasField("opened"), refused.refusal.field) == (True, "step")
        eventually(lambda: status(capped, "VmRSS") < held + MAX_MESSAGE_BYTES // 2)
        with pytest.raises(grpc.RpcError, match="larger than max"):
            attach(text, bytes(MAX_MESSAGE_BYTES + 1))


def test_workers_and_their_labels_and_that_their_places_are_freed(capped):
    def series():
        return sum(name.startswith("slotwise_") for name, *_ in capped.scrape())

    eventually(lambda: capped.scrape()["slotwise_workers",] == 1)
    before = series()
    configs = [config(capture_sizes=[size], model=f"m{size}", engine_id=f"e{size}") for size in range(1, MAX_WORKERS)]
    planners = [connect(capped.target, each, fallback=False) for each in configs]
    for _ in range(50):
        with pytest.raises(UnavailableError, match=f"full: {MAX_WORKERS} workers"):
            connect(capped.target, config(), fallback=False)
    assert series() == before + len(planners)  # One for each set of shapes, and no other.
    for planner in planners:
        planner.close()
    eventually(lambda: series() == before)


def test_memory_per_worker(caplog):
    settings = Config(num_blocks=64)
    with local_sidecar("--max-worker-bytes", str(max_worker_bytes(settings))) as sidecar:
        connect(sidecar.target, settings, fallback=False).close()
        for larger in ({"max_tracked_requests": 1025}, {"max_model_len": 2**24}):
            with pytest.raises(ConfigError, match="above the sidecar's --max-worker-bytes"):
                connect(sidecar.target, Config(num_blocks=64, **larger), fallback=False)
        with connect(sidecar.target, Config(num_blocks=64, max_tracked_requests=1025)) as alone:
            assert (batch(alone, new("a", 1, 0, 1, [1]))["slot_mapping"], alone.attached) == ([[16]], False)
    assert caplog.text.count("--max-worker-bytes") == 1


def test_a_stream_or_a_body_that_never_comes_gives_up_its_place(capped):
    silence = queue.SimpleQueue()
    with (
        grpc.insecure_channel(capped.target) as channel,
        socket.create_connection(("127.0.0.1", httpx.URL(capped.url).port), 12 * OPENING_S) as connection,
    ):
        stream = PlannerServiceStub(channel).Attach(iter(silence.get, None), timeout=12 * OPENING_S)
        connection.sendall(b"POST /v1/plan HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert (stream.code(), connection.recv(12)) == (grpc.StatusCode.CANCELLED, b"HTTP/1.1 400")
    silence.put(None)


def test_a_scrape_and_a_debug_request_that_are_never_read_hold_up_no_step(capped):
    with connect(capped.target, Config(num_blocks=1024), fallback=False, timeout_s=60) as planner:
        long = Step(["a"], [0], [8192], num_prompt_tokens=[8192], block_ids=[[list(range(1, 513))]])
        planner.plan(long)
        readers = [socket.create_connection(("127.0.0.1", httpx.URL(capped.url).port), 60) for _ in range(12)]
        for reader, path in zip(readers, [b"/metrics", b"/debug/workers", b"/debug"] * 4, strict=True):
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            reader.sendall(b"GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n" % path * 20)
        assert {planner.plan(long).batches[0].num_tokens for _ in range(200)} == {8192}
        assert capped.scrape()["slotwise_tokens_total", "prefill"] >= 201 * 8192
        for reader in readers:
            reader.close()
