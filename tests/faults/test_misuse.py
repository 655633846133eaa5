"""Interrupts, threads and forks never lead to a wrong plan."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from slotwise.client import MisuseError, connect
from slotwise.planner.core import Pipeline
from tests.cases import config, known, new, step
from tests.faults.interrupts import interrupt_at

# Without the guard, which would refuse a block that is appended twice, and so hide a wrong retry.
CONFIG = config(kv_groups=[{"block_size": 4, "guarded": False}])
BEFORE = step(new("a", 4, 0, 4, [3]), new("old", 1, 0, 1, [4]), finished=["a", "young"])
DISTURBED = step(known("a", 4, 4, [7]), new("young", 2, 0, 2, [5]), finished=["old"])
AFTER = step(known("young", 2, 1), known("a", 8, 1, [9]))


@pytest.fixture(params=["embedded", "grpc", "shm", "shm with fallback"])
def planner(request, sidecar):
    transport = request.param.split()[0]
    target, transport = ("embedded", "auto") if transport == "embedded" else (sidecar.target, transport)
    with connect(target, CONFIG, transport=transport, fallback="fallback" in request.param, timeout_s=60) as planner:
        yield planner


def seen(plan):
    return plan.to_dict(), plan.batches[0].block_table[0].tolist()


@pytest.mark.parametrize("way", ["plan", "submit", "submit, and the next step waits"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])  # A watchdog's, which is also an OSError.
def test_after_an_interrupt_at_any_line_the_call_can_be_made_again(planner, way, error):
    twin = connect("embedded", CONFIG)
    for line in count():
        pending = plan = None
        assert seen(planner.plan(BEFORE)) == seen(twin.plan(BEFORE))
        last = DISTURBED if way != "submit, and the next step waits" else AFTER
        expected = [seen(twin.plan(each)) for each in (DISTURBED, AFTER)]
        try:
            with interrupt_at(line, error):
                pending = planner.submit(DISTURBED) if way != "plan" else None
                plan = pending.result() if way == "submit" else planner.plan(last)
            was_interrupted = False
        except error:
            was_interrupted = True
            if way != "plan":
                pending = pending or planner.submit(DISTURBED)
            plan = pending.result() if way == "submit" else planner.plan(last)
        assert seen(plan) == expected[last is AFTER], line
        if last is DISTURBED:
            assert seen(planner.plan(AFTER)) == expected[1], line
        if not was_interrupted:
            break
    assert line > 50


@pytest.mark.parametrize("is_submitted", [False, True])
def test_another_step_in_place_of_one_that_was_taken_in_is_refused_with_the_remedy(planner, monkeypatch, is_submitted):
    def interrupt(*_):
        raise KeyboardInterrupt

    planner.plan(BEFORE)
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "_plan_of", interrupt)
        with pytest.raises(KeyboardInterrupt):
            planner.submit(DISTURBED).result() if is_submitted else planner.plan(DISTURBED)
    with pytest.raises(MisuseError, match=r"step 1 was interrupted after it was taken in; .* again"):
        planner.plan(AFTER)
    assert planner.plan(DISTURBED).number == 1
    assert sorted(planner.plan(AFTER).batches[0].slot_mapping[0].tolist()) == [22, 36]


@pytest.mark.parametrize("intruder", ["thread", "signal handler"])
def test_a_call_during_another_is_refused_and_does_no_harm(planner, monkeypatch, intruder):
    plan_of, refusals = Pipeline._plan_of, []

    def intrude():
        with pytest.raises(MisuseError, match="one thread at a time") as refusal:
            planner.plan(AFTER)
        refusals.append(refusal)

    with ThreadPoolExecutor(1) as thread:

        def disturbed(*arguments):
            thread.submit(intrude).result() if intruder == "thread" else intrude()
            return plan_of(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Pipeline, "_plan_of", disturbed)
            planner.plan(BEFORE)
        assert (thread.submit(planner.plan, DISTURBED).result().number, len(refusals)) == (1, 1)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_forked_child_is_refused_and_exits_and_its_parent_goes_on(sidecar, transport):
    code = f"""
import os, signal, sys
from slotwise.client import Config, MisuseError, Step, connect
planner = connect({sidecar.target!r}, Config(num_blocks=64), transport={transport!r}, fallback=False, timeout_s=60)
planner.plan(Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[3]]]))
for closes in (False, True):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            planner.plan(Step(["a"], [5], [1]))
        except MisuseError as error:
            closes and planner.close()
            sys.exit(7 * ("connect after the fork" in str(error)))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
print(planner.plan(Step(["a"], [1], [1])).batches[0].slot_mapping[0], planner.transport)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.stdout == f"7\n7\n[49] {transport}\n", result.stderr
