"""`serve --verify`."""

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Step, connect
from slotwise.planner.core import Pipeline
from slotwise.server.live_verifier import MAX_BACKLOG, LiveVerifier
from slotwise.server.memory import Memory
from slotwise.server.side_process import Feed
from tests.commands import eventually
from tests.streams import load_stream


@pytest.fixture
def verifier():
    verifier = LiveVerifier(Memory(2**40))
    yield verifier
    verifier.stop()


def results(verifier):
    return {sample.labels["result"]: sample.value for sample in next(verifier.collect()).samples}


def offer_each(verifier, name):
    """Yields each plan before it is offered."""
    config, steps = load_stream(name)
    pipeline, feed = Pipeline(config), Feed(verifier, 1, config)
    for number, (fields, _) in enumerate(steps):
        delta = pipeline.resolve(Step.from_dict(fields))
        plan = pipeline.plan(delta)
        yield number, plan
        feed.offer(bytes(delta), bytes(plan), pipeline.state)


def test_live_steps_are_verified():
    config, steps = load_stream("async_spec")
    with local_sidecar("--verify") as sidecar, connect(sidecar.target, config, fallback=False) as planner:
        for fields, _ in steps:
            planner.plan(Step.from_dict(fields))
        eventually(lambda: sidecar.scrape()["slotwise_verified_steps_total", "passed"] == len(steps))


def test_a_wrong_plan_is_counted_and_logged(verifier, capfd):
    verifier.start()
    for number, plan in offer_each(verifier, "hybrid"):
        plan.batches[0].slot_mapping[1, 0] += number == 7
    eventually(lambda: verifier.backlog == 0)
    assert results(verifier) == {"passed": 499, "failed": 1, "skipped": 0}
    assert "slot_mapping[1]" in eventually(lambda: capfd.readouterr().err)


def test_a_worker_that_cannot_be_followed_costs_no_other_its_steps(verifier, capfd):
    verifier.start()
    verifier.send(2, "start", 0, "no config", None)
    verifier.send(2, "step", 0, b"", b"")
    for number, _ in offer_each(verifier, "hybrid"):
        if number == 3:
            break
    eventually(lambda: verifier.backlog == 0)
    assert results(verifier) == {"passed": 3, "failed": 0, "skipped": 1}
    assert "worker 2: the verifier cannot follow it" in capfd.readouterr().err


def test_a_verifier_that_falls_behind_skips_steps_and_catches_up(verifier):
    for number, _ in offer_each(verifier, "preempt"):
        if number == MAX_BACKLOG + 20:
            verifier.start()
            eventually(lambda: verifier.backlog == 0)
    eventually(lambda: verifier.backlog == 0)
    assert results(verifier) == {"passed": 600 - 21, "failed": 0, "skipped": 21}
