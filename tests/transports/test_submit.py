"""Planning the next step while the device runs this one."""

import copy
import pickle
import signal

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import StalePlanError, StepError, UnavailableError, connect
from tests.cases import config, known, new, step
from tests.commands import eventually
from tests.faults.freezing import freeze

FIRST, SECOND = step(new("a", 4, 0, 4, [3])), step(known("a", 4, 1, [7]))


@pytest.fixture(params=["embedded", "grpc", "shm"])
def planner(request, sidecar):
    target, transport = ("embedded", "auto") if request.param == "embedded" else (sidecar.target, request.param)
    with connect(target, config(), transport=transport, fallback=False) as planner:
        yield planner


def slots(plan):
    return plan.batches[0].slot_mapping[0].tolist()


def test_the_last_plans_block_table_lasts_until_the_next_result(planner):
    (batch,) = planner.plan(FIRST).batches
    pending = planner.submit(SECOND)
    assert copy.copy(batch).block_table[0][0, :2].tolist() == [3, 0]
    assert slots(pending.result()) == [28]
    assert pending.result() is pending.result()
    with pytest.raises(StalePlanError):
        _ = batch.block_table


def test_a_plans_arrays_outlive_later_steps_and_the_planner(planner):
    first = planner.plan(FIRST)
    planner.plan(SECOND)
    planner.close()
    for plan in (copy.copy(first), pickle.loads(pickle.dumps(first)), first):
        assert slots(plan) == [12, 13, 14, 15]


def test_a_pickled_plan_keeps_its_own_block_table(planner):
    unpickled = pickle.loads(pickle.dumps(planner.plan(FIRST)))
    planner.plan(SECOND)
    assert unpickled.batches[0].block_table[0][0, :2].tolist() == [3, 0]


def test_the_next_step_waits_for_a_pending_one(planner):
    first, second = planner.submit(FIRST), planner.submit(SECOND)
    assert slots(planner.plan(step(known("a", 5, 1)))) == [29]
    assert planner.submit(step(new("b", 1, 0, 1, [9]))).result().batches[0].idx_mapping == planner.fixed_row("b")
    assert (slots(first.result()), slots(second.result())) == ([12, 13, 14, 15], [28])


def test_a_refusal_cannot_be_missed_and_changes_nothing(planner):
    planner.plan(FIRST)
    pending = planner.submit(step(known("a", 4, 1, [99])))
    for call in (lambda: planner.plan(SECOND), pending.result):
        with pytest.raises(StepError, match="block 99"):
            call()
    assert slots(planner.plan(SECOND)) == [28]


def test_a_result_after_closing_is_an_error(planner):
    pending = planner.submit(FIRST)
    planner.close()
    with pytest.raises(UnavailableError, match="closed"):
        pending.result()


def test_the_sidecar_plans_before_the_result_is_asked_for():
    with local_sidecar() as running:
        for count, transport in enumerate(("shm", "grpc"), 1):
            with connect(running.target, config(), transport=transport, fallback=False) as planner:
                planner.submit(FIRST)
                eventually(lambda: running.scrape()["slotwise_steps_total", "prefill_only"] == count)  # noqa: B023


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_step_in_flight_survives_the_sidecar(transport, fault):
    with local_sidecar() as running, connect(running.target, config(), transport=transport, timeout_s=1) as planner:
        planner.plan(FIRST)
        freeze(running.process)
        pending = planner.submit(SECOND)
        running.process.send_signal(fault)
        assert (slots(pending.result()), planner.transport) == ([28], "embedded")
        running.process.kill()
