"""The planner's guard and the verifier's rule were written apart. On random workers they must give one verdict."""

import copy
import json
import random
from collections import Counter

import pytest

from slotwise.client import CacheFaultError, Step, StepError, VerificationError, Verifier
from slotwise.planner.cache_faults import FAULT_KINDS
from slotwise.planner.core import Pipeline
from slotwise.planner.requests.snapshot import Snapshot, take_snapshot
from slotwise.planner.requests.snapshot_json import snapshot_from_dict, state_to_dict
from slotwise.planner.verifier.ownership import Ownership
from tests.guard.random_worker import RandomWorker, random_config

NUM_SEEDS, NUM_STEPS = 150, 40


def state_of(pipeline):
    return json.loads(json.dumps(state_to_dict(Snapshot(pipeline.config, take_snapshot(pipeline.state)))))


def restored(pipeline):
    other = Pipeline(pipeline.config)
    other.restore(snapshot_from_dict(pipeline.config, state_of(pipeline)))
    return other


def run_worker(seed):
    """`rule` runs on through the random restores, so it notices whatever a snapshot loses."""
    draw, seen = random.Random(seed), Counter()
    config = random_config(draw)
    worker, pipeline = RandomWorker(config, draw), Pipeline(config)
    rule, verifier = Ownership(config), Verifier(config)
    for number in range(NUM_STEPS):
        if draw.random() < 0.1:
            pipeline, verifier = restored(pipeline), Verifier(config)
            verifier._resume(state_of(pipeline))
            seen["restored_marks"] += sum(len(request["marks"]) for request in state_of(pipeline)["requests"])
        fields, before = worker.propose(), state_of(pipeline)
        where = f"seed {seed}, step {number}: {fields} after {before}"
        step, faults = Step.from_dict(fields), ()
        try:
            plan = pipeline.plan(pipeline.resolve(step))
        except CacheFaultError as error:
            faults = error.faults
        except StepError:  # It breaks a rule within the step, which comes before the guard.
            assert state_of(pipeline) == before, where
            seen["malformed"] += 1
            continue

        rule_after = copy.deepcopy(rule, {id(config): config})
        victims = {fault.victim for fault in rule_after.take(fields)}
        assert bool(faults) == bool(victims), where
        # Two writers of one block are both victims, but the planner reports the pair once.
        assert {fault.victim for fault in faults} <= victims, where
        seen.update({fault.kind for fault in faults} or ["accepted"])
        if faults:
            assert state_of(pipeline) == before, where
            if draw.random() < 0.7:
                continue
            # A stock engine runs the step all the same.
            plan = pipeline.plan(pipeline.resolve(step), despite_faults=True)
            with pytest.raises(VerificationError, match=r"block_ids|slot_mapping"):
                verifier.check(fields, plan)
            # The planner takes a lost block from its victim for good, so both start again from the planner's state.
            pipeline, verifier, rule_after = restored(pipeline), Verifier(config), Ownership(config)
            verifier._resume(state_of(pipeline))
            for request in state_of(pipeline)["requests"]:
                rule_after.resume(request)
            seen["taken_despite_faults"] += 1
        else:
            verifier.check(fields, plan)
        rule = rule_after
        # The planner reports a lasting fault only once, and the verifier at every step, so the victims end here.
        worker.accept(doomed=victims)
    return seen


def test_planner_and_verifier_give_the_same_verdict_and_a_refusal_changes_nothing():
    seen = sum(map(run_worker, range(NUM_SEEDS)), Counter())
    print(dict(seen))
    assert seen["accepted"] > NUM_SEEDS * NUM_STEPS // 3
    for case in (*FAULT_KINDS, "restored_marks", "taken_despite_faults"):
        assert seen[case] >= 30, case
