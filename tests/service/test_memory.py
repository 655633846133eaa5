"""One bound on the memory of all the sidecar's processes."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import httpx
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config, Step, UnavailableError, connect
from slotwise.server.memory import available_bytes
from tests.cases import batch, config, new
from tests.commands import children, eventually

GIB = 2**30
SHAPED = {"profile": "gaudi", "num_blocks": 64, "max_num_seqs": 4, "decode_buckets": [[4, 1, 4]]}


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"memory.max": GIB}, GIB),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": GIB // 2}, GIB // 2),
        ("5:cpu:/x\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GIB}, GIB),
    ],
)
def test_the_default_is_the_lowest_limit_of_its_cgroups(tmp_path, cgroups, files, expected):
    for name, text in {"cgroup": cgroups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_bytes(tmp_path / "cgroup", tmp_path) == expected


def held(pid, fields):
    with suppress(OSError):
        text = Path(f"/proc/{pid}/status").read_text()
        return sum(int(size) * 1024 for size in re.findall(rf"^(?:{fields}):\s+(\d+)", text, re.MULTILINE))
    return 0


@contextmanager
def peaks(pid):
    """As a cgroup would count: the libraries once, and each process's own pages."""
    seen, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            seen.append(held(pid, "VmRSS") + sum(held(each, "RssAnon|RssShmem") for each in children(pid)))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield seen
        finally:
            done.set()
    watching.result()
    seen.append(held(pid, "VmHWM"))


def fill_tables(target, transport):
    """Long requests that share a prefix, in a config whose tables can come to 1.6 GB."""
    settings = Config(num_blocks=2**18, max_num_seqs=1024, max_tracked_requests=1024, max_model_len=2**21)
    prefix = list(range(1, 2**17 - 1))
    with connect(target, settings, transport=transport, fallback=False, timeout_s=120) as planner:
        for index in range(1024):
            context, table = 16 * len(prefix), [[[*prefix, 2**17 + index]]]
            planner.plan(Step([f"r{index}"], [context], [1], num_prompt_tokens=[context + 1], block_ids=table))


def pad_hugely(target, transport, query=2**23, blocks=2**22):
    settings = Config(**SHAPED, prompt_buckets=[[1, query, blocks]])
    step = Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]])
    with connect(target, settings, transport=transport, fallback=False, timeout_s=120) as planner:
        return bytes(planner.plan(step)) == bytes(connect("embedded", settings).plan(step))


def call(url, target):
    huge_plan = {"config": SHAPED | {"prompt_buckets": [[1, 2**17, 2**17]]}, "requests": [new("a", 1, 0, 1, [1])]}
    steps = {"step": 1, "min": 1}
    buckets = {"strategy": "lin", "decode_bs": steps, "decode_block": steps | {"max": 1000}}
    many_buckets = {"config": {"profile": "gaudi", "num_blocks": 1000, "bucketing": buckets}}
    bodies = [json.dumps(huge_plan), json.dumps(many_buckets)]
    bodies += [b'{"config": {"num_blocks": [%s0]}}' % (b"[]," * count) for count in (2**18, 2**21 - 2)]
    statuses = {httpx.post(f"{url}/v1/plan", content=body, trust_env=False, timeout=120).status_code for body in bodies}
    statuses |= {
        httpx.get(f"{url}/debug/{path}", trust_env=False, timeout=120).status_code for path in ("workers", "shapes")
    }
    with grpc.insecure_channel(target) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary("/slotwise.v1.PlannerService/Plan")(b"\x12\x00" * 2**20)
    return statuses


def attach_many(target):
    with ExitStack() as planners:
        for _ in range(100):
            planners.enter_context(connect(target, config(), transport="grpc", fallback=False, timeout_s=120))


@pytest.mark.parametrize("has_sinks", [False, True])
def test_no_mix_of_workers_and_calls_passes_the_bound(tmp_path, has_sinks):
    sinks = ["--verify", "--record", str(tmp_path)] * has_sinks
    with local_sidecar("--max-memory-bytes", str(GIB), *sinks) as sidecar, peaks(sidecar.process.pid) as seen:
        with ThreadPoolExecutor(8) as pool:
            calls = [pool.submit(call, sidecar.url, sidecar.target) for _ in range(3)]
            work = [(each, transport) for each in (fill_tables, pad_hugely) for transport in ("shm", "grpc")]
            hogs = [pool.submit(each, sidecar.target, transport) for each, transport in work]
            hogs.append(pool.submit(attach_many, sidecar.target))
        assert {type(each.exception()) for each in hogs} == {UnavailableError}
        assert set().union(*(each.result() for each in calls)) <= {200, 400, 503}

        with pytest.raises(UnavailableError, match="out of memory"):
            fill_tables(sidecar.target, "shm")

        def is_served_again():
            with suppress(UnavailableError), connect(sidecar.target, config(), fallback=False) as planner:
                return batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]

        eventually(is_served_again, timeout_s=120)
        assert "is cut off: out of memory" in sidecar.log.read_text()
    print(f"peak: {max(seen) >> 20} MiB")
    assert GIB // 2 < max(seen) < GIB


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_large_plan_that_fits_is_made(sidecar, transport):
    assert pad_hugely(sidecar.target, transport, 2**17, 2**10)


def test_a_worker_that_is_cut_off_goes_on_alone_and_is_told_why(caplog):
    settings = Config(**SHAPED, prompt_buckets=[[1, 2**22, 0]])
    with local_sidecar("--max-memory-bytes", str(GIB // 2)) as sidecar:
        for transport in ("shm", "grpc"):
            caplog.clear()
            with connect(sidecar.target, settings, transport=transport, timeout_s=60) as planner:
                plan = planner.plan(Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]]))
                assert (plan.batches[0].slot_mapping[0, 0, 0], planner.attached) == (128, False)
            assert "--max-memory-bytes" in caplog.text
