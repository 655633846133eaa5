"""With default settings, a worker does not wait for a stopped sidecar. `slow.py` times that."""

import signal

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import StepError, backlog, connect, patience
from tests.cases import config, known, new, step
from tests.commands import eventually
from tests.faults.freezing import freeze
from tests.faults.run import FAULTS, run


@pytest.fixture
def patient_workers():
    """In place of the suite's, so that the defaults apply."""


@pytest.fixture(scope="module")
def own_sidecar():
    with local_sidecar("--verify") as running:
        yield running


class Worker:
    def __init__(self, planner):
        self.planner, self.num_steps = planner, 0

    def is_served(self):
        block, self.num_steps = self.num_steps % 60 + 1, self.num_steps + 1
        plan = self.planner.plan(step(new("a", 1, 0, 1, [block])))
        assert plan.batches[0].slot_mapping.tolist() == [[4 * block]]
        return self.planner.attached


def test_every_kind_of_fault(monkeypatch):
    monkeypatch.setattr("slotwise.client.sidecar._RETRY_INTERVAL_S", 0.1)
    monkeypatch.setattr(patience, "_SHARE", 0.5)  # Or workers stay alone for long on a loaded machine.
    report = run(num_steps=1500, num_faults=len(FAULTS), seed=0)
    assert report["faults"] == dict.fromkeys(FAULTS, 1)
    assert 0 < report["planned_alone"] < report["steps"] - 1500


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_late_steps_are_planned_alone_and_still_counted_and_verified(own_sidecar, transport, caplog):
    with connect(own_sidecar.target, config(), transport=transport, timeout_s=120) as planner:
        worker = Worker(planner)
        eventually(worker.is_served)
        before, first = own_sidecar.scrape(), worker.num_steps
        freeze(own_sidecar.process)
        try:
            with pytest.raises(StepError, match="block 99"):
                planner.plan(step(known("a", 1, 1, [99])))
            assert not any(worker.is_served() for _ in range(200))
        finally:
            own_sidecar.process.send_signal(signal.SIGCONT)
        eventually(worker.is_served)

    def rise(name, *labels):
        key = f"slotwise_{name}_total", *labels
        return own_sidecar.scrape()[key] - before[key]

    assert rise("steps", "prefill_only") == worker.num_steps - first
    assert (rise("resyncs"), rise("fallback_steps"), rise("late_steps") >= 201) == (0, 0, True)
    assert rise("worker_wait_seconds") >= 0.02
    eventually(lambda: rise("verified_steps", "passed") >= worker.num_steps - first)
    assert caplog.text.count("is slow") == 1


def test_a_backlog_past_its_limit_gives_way_to_a_resync(own_sidecar, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "_MAX_MESSAGES", 50)
    with connect(own_sidecar.target, config(), timeout_s=120) as planner:
        worker = Worker(planner)
        eventually(worker.is_served)
        before = own_sidecar.scrape()["slotwise_fallback_steps_total",]
        freeze(own_sidecar.process)
        try:
            assert not any(worker.is_served() for _ in range(60))
        finally:
            own_sidecar.process.send_signal(signal.SIGCONT)
        eventually(worker.is_served)
    assert "too far behind" in caplog.text
    assert own_sidecar.scrape()["slotwise_fallback_steps_total",] >= before + 60


@pytest.mark.parametrize(("wait_s", "is_kept"), [(0.0001, True), (0.001, True), (0.008, False), (0.02, False)])
def test_a_sidecar_that_is_always_slow_takes_under_a_hundredth_of_the_time(monkeypatch, wait_s, is_kept):
    now = 1000.0
    monkeypatch.setattr(patience, "monotonic", lambda: now)
    budget, num_waits = patience.Patience(timeout_s=5, can_plan_alone=True), 0
    for _ in range(20_000):
        if not budget.is_spent():
            started, now, num_waits = now, now + wait_s, num_waits + 1
            budget.charge(started)
        now += 0.025
    assert num_waits == 20_000 if is_kept else 0.0045 < budget.waited_s / (now - 1000) < 0.01
