"""Whatever becomes of the sidecar, the worker gets the same plans."""

import errno
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import CacheFaultError, ConfigError, attach, connect
from slotwise.client import sidecar as client_side
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1 import planner_pb2_grpc
from slotwise.wire.shared_memory import Link
from tests.cases import batch, config, known, new, step
from tests.commands import ROOT, eventually
from tests.faults.freezing import freeze
from tests.faults.run import SETTINGS


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_steps_planned_alone_are_counted_once_and_each_change_is_logged_once(tmp_path, caplog, monkeypatch, transport):
    monkeypatch.setattr(client_side, "_RETRY_INTERVAL_S", 0.01)
    address, num_steps = f"unix://{tmp_path}/s", 0

    def attached_after_a_step():
        nonlocal num_steps
        was_attached, num_steps = planner.attached, num_steps + 1
        assert batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]
        return was_attached

    with (
        connect(address, config(), transport=transport, timeout_s=2) as planner,
        local_sidecar("--grpc", address) as late,
    ):
        eventually(attached_after_a_step)
        samples = late.scrape()
        assert samples["slotwise_fallback_steps_total",] + samples["slotwise_steps_total", "prefill_only"] == num_steps
        freeze(late.process)
        assert planner.submit(step(known("a", 1, 1))).result().batches[0].slot_mapping.tolist() == [[5]]
        num_steps += 1
        for _ in range(10):
            assert not attached_after_a_step()
        late.process.send_signal(signal.SIGCONT)
        eventually(attached_after_a_step)
        samples = late.scrape()
        assert samples["slotwise_fallback_steps_total",] + samples["slotwise_steps_total", "prefill_only"] == num_steps
    assert [caplog.text.count(change) for change in ("planning in this process", "attached to the sidecar")] == [2, 2]


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_mark_survives_fallback_and_resync(tmp_path, monkeypatch, transport):
    monkeypatch.setattr(client_side, "_RETRY_INTERVAL_S", 0.01)
    address = f"unix://{tmp_path}/s"

    def refused_fault():
        with pytest.raises(CacheFaultError) as refusal:
            planner.plan(step(known("a", 4, 1, [2])))
        return refusal.value.faults[0][:5], refusal.value.faults[0].write_step

    def attached_after_a_step():
        planner.plan(step())
        return planner.attached

    expected = ("overwritten", "a", "b", 0, 1), 1
    with local_sidecar("--grpc", address):
        planner = connect(address, config(), transport=transport, timeout_s=2)
        planner.plan(step(new("a", 4, 0, 4, [1])))
        planner.plan(step(new("b", 4, 0, 4, [1])))
        assert (refused_fault(), planner.attached) == (expected, True)
    assert (refused_fault(), planner.attached) == (expected, False)
    with planner, local_sidecar("--grpc", address) as heir:
        eventually(attached_after_a_step)
        attached_after_a_step()
        assert (refused_fault(), planner.attached) == (expected, True)
        eventually(lambda: heir.scrape()["slotwise_cache_faults_total", "overwritten"] == 1)


@contextmanager
def other_release(version, answer=None):
    """A sidecar that takes any worker, and gives one answer to every step."""

    class Servicer(planner_pb2_grpc.PlannerServiceServicer):
        def Attach(self, requests, context):
            for request in requests:
                yield answer if request.HasField("step") else pb.AttachResponse(opened={"protocol_version": version})

    server = grpc.server(ThreadPoolExecutor(4))
    planner_pb2_grpc.add_PlannerServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


@pytest.mark.parametrize("version", [0, 2], ids=["unnamed", "later"])
def test_a_sidecar_of_another_protocol_is_not_used(caplog, monkeypatch, version):
    monkeypatch.setattr(client_side, "_RETRY_INTERVAL_S", 0)
    with other_release(version) as target:
        with pytest.raises(ConfigError, match=f"the sidecar speaks {version}, and this worker 1"):
            connect(target, config(), fallback=False)
        with connect(target, config()) as planner:
            for _ in range(3):
                assert batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]
                planner._sidecar._attaching.join()
            assert not planner.attached
    assert caplog.text.count(f"the sidecar speaks {version}") == 1


@pytest.mark.parametrize("kind", pb.RefusalKind.values())
def test_a_good_step_that_a_sidecar_refuses_is_planned_all_the_same(kind, caplog):
    with other_release(1, pb.AttachResponse(refusal={"kind": kind})) as target, connect(target, config()) as planner:
        assert planner.attached
        assert batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]
        assert (planner.attached, planner._sidecar._alone_since) == (False, 0)
    assert caplog.text.count("planning in this process") == 1


def test_a_worker_that_is_out_of_threads_plans_alone(sidecar, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with connect(sidecar.target, config(), transport="grpc") as planner:
        assert planner.submit(step(new("a", 1, 0, 1, [1]))).result().batches[0].slot_mapping.tolist() == [[4]]


def test_a_kernel_that_gives_no_pages_back_costs_no_step(sidecar, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Link, "release_request", refuse)
    with connect(sidecar.target, config(), transport="shm") as planner:
        assert (batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"], planner.transport) == ([[4]], "shm")


@pytest.mark.parametrize("request_bytes", [0, 2**31])
def test_an_offer_that_does_not_fit_its_memory_is_not_taken(sidecar, monkeypatch, request_bytes):
    class Garbling(attach.SharedMemory):
        def __init__(self, target, path, stream, *terms):
            stream.offer.request_bytes = request_bytes
            super().__init__(target, path, stream, *terms)

    monkeypatch.setattr(attach, "SharedMemory", Garbling)
    with connect(sidecar.target, config()) as planner:
        assert (batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"], planner.transport) == ([[4]], "grpc")


def test_a_sidecar_that_attaches_but_never_plans_is_tried_less_and_less_often(monkeypatch):
    monkeypatch.setattr(client_side, "_RETRY_INTERVAL_S", 0.01)
    with other_release(1, pb.AttachResponse(plan=b"garbage")) as target, connect(target, config()) as planner:
        eventually(lambda: batch(planner, new("a", 1, 0, 1, [1])) and planner._sidecar._retry_interval_s == 0.08)


@pytest.mark.parametrize(
    ("profile", "settings"), [("gaudi", {}), ("ascend", {"pcp_size": 2}), ("cuda", {"dcp_size": 2}), ("cuda-v2", {})]
)
def test_no_kernel_is_compiled_or_loaded_after_connect(sidecar, profile, settings):
    code = f"""
import gc, random, numba
from slotwise.client import Config, Step, connect, patience, sidecar
patience._LONGEST_WAIT_S = patience._PROMPT_S = patience._PROMPT_MEAN_S = sidecar._CONNECTING_S = 60
patience._MOST_SAVED_S = 600
from tests.ascend.workloads import random_steps
def versions():
    return sum(len(each.overloads) for each in gc.get_objects() if isinstance(each, numba.core.dispatcher.Dispatcher))
config = Config(profile={profile!r}, **{SETTINGS | settings})
planner, ready = connect({sidecar.target!r}, config, timeout_s=60), versions()
for number, fields in enumerate([{{}}, *random_steps(random.Random(0), config), {{}}]):
    if number == 10:
        planner._sidecar._backlog.stream.close()
    [getattr(batch, "block_table", None) for batch in planner.plan(Step.from_dict(fields)).batches]
print(versions() - ready)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (result.stdout, "planning in this process" in result.stderr) == ("0\n", True), result.stderr
