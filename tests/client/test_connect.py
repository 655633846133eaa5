"""Connecting, losing the sidecar, and resync."""

import gc
import signal
import subprocess
import sys
import time

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import ConfigError, Step, StepError, UnavailableError, connect
from tests.cases import batch, config, new, step
from tests.commands import eventually
from tests.faults.freezing import freeze
from tests.streams import load_stream


class Twins:
    """Feeds a recorded stream to a planner, and to an undisturbed one that it must match."""

    def __init__(self, name):
        self.config, recorded = load_stream(name)
        self.steps = [Step.from_dict(fields) for fields, _ in recorded]
        self.undisturbed = connect("embedded", self.config)

    def advance(self, planner, count):
        for _ in range(count):
            found, expected = planner.plan(self.steps[0]), self.undisturbed.plan(self.steps.pop(0))
            assert found.to_dict() == expected.to_dict()
        return planner.attached


@pytest.fixture
def address(tmp_path):
    return f"unix://{tmp_path}/s"


@pytest.mark.parametrize(("name", "transport"), [("async_spec", "shm"), ("hybrid", "shm"), ("preempt", "grpc")])
def test_a_new_sidecar_is_resynced_from_the_mirror(address, name, transport):
    twins = Twins(name)
    with local_sidecar("--grpc", address) as first:
        planner = connect(address, twins.config, transport=transport, fallback=False)
        twins.advance(planner, 200)
        first.process.kill()
    with pytest.raises(UnavailableError):
        twins.advance(planner, 1)
    with local_sidecar("--grpc", address) as second, planner:
        twins.advance(planner, 200)
        assert second.scrape()["slotwise_resyncs_total",] == 1


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_with_fallback_the_worker_sees_the_same_plans_throughout(address, caplog, transport):
    twins = Twins("preempt")
    with connect(address, twins.config, transport=transport, timeout_s=1) as planner:
        assert not twins.advance(planner, 20)
        with local_sidecar("--grpc", address) as sidecar:
            eventually(lambda: twins.advance(planner, 1))
            assert twins.advance(planner, 50)
            freeze(sidecar.process)
            assert not twins.advance(planner, 20)
            sidecar.process.send_signal(signal.SIGCONT)
            eventually(lambda: twins.advance(planner, 1))
            assert twins.advance(planner, 50)
            assert sidecar.scrape()["slotwise_resyncs_total",] == 2
            sidecar.process.kill()
        assert not twins.advance(planner, 20)
    assert caplog.text.count("planning in this process") == 3


def test_without_fallback_an_absent_sidecar_is_an_error(address):
    with pytest.raises(UnavailableError, match=r"no answer in 0\.2 s"):
        connect(address, config(), fallback=False, timeout_s=0.2)


def test_an_idle_worker_is_not_late(target):
    with connect(target, config(), fallback=False, timeout_s=0.5) as planner:
        time.sleep(1.2)
        assert batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"target": "/run/slotwise.sock"}, "target"),
        ({"target": "http://127.0.0.1:1"}, "target"),
        ({"config": {"num_blocks": 4}}, "config"),
        ({"transport": "shm"}, "transport"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"timeout_s": None}, "timeout_s"),
    ],
)
def test_bad_arguments(arguments, field):
    with pytest.raises(ConfigError) as refusal:
        connect(**({"target": "embedded", "config": config()} | arguments))
    assert refusal.value.field == field


def test_misuse_is_explained(target):
    with connect(target, config()) as planner, pytest.raises(StepError, match=r"Step\.from_dict"):
        planner.plan({"requests": []})
    with pytest.raises(UnavailableError, match="closed"):
        planner.plan(step())


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_no_grpc_call_is_left_for_the_interpreters_exit_to_destroy(address, transport):
    """There its destructor can wait for ever on a lock that a frozen gRPC thread holds."""

    def calls():
        return {id(each) for each in gc.get_objects() if type(each).__name__ == "_MultiThreadedRendezvous"}

    gc.collect()
    before = calls()
    with local_sidecar("--grpc", address) as sidecar:
        closed, lost = (connect(address, config(), transport=transport, fallback=False) for _ in range(2))
        assert len(calls() - before) == 2
        closed.close()
        sidecar.process.kill()
    with pytest.raises(UnavailableError) as kept:
        lost.plan(step())
    assert (calls() - before, kept.value.__context__) == (set(), None)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=True)


def test_importing_the_client_loads_nothing_heavy():
    heavy = "{'torch', 'fastapi', 'numba', 'slotwise.server'}"
    assert python(f"import sys, slotwise.client; print({heavy} & set(sys.modules))").stdout == "set()\n"


def test_a_worker_that_never_closes_its_planner_still_exits(target):
    code = f"p = connect({target!r}, Config(num_blocks=4), fallback=False); print(p.plan(Step()).batches)"
    code += "; p.submit(Step())"
    result = python(f"from slotwise.client import *; {code}")
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.slow
def test_a_worker_with_nowhere_to_cache_kernels_still_plans(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    code = "print(connect('embedded', Config(num_blocks=4)).plan(Step()).batches)"
    assert python(f"from slotwise.client import *; {code}").stdout == "[]\n"
