"""A sidecar's report of cache faults: the log, the counter, the page and the evidence."""

import json
import logging
import re
from typing import NamedTuple

import httpx
import pytest

from slotwise.analysis.checking import faults_by_line
from slotwise.analysis.files import Lines
from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.recording import Recording
from slotwise.client import CacheFault, CacheFaultError, connect
from slotwise.planner.cache_faults import FAULT_KINDS
from slotwise.planner.core import Pipeline
from slotwise.server import evidence
from slotwise.server.debug import Debug
from slotwise.server.fault_log import KINDS, LOG_BURST, LOG_INTERVAL_S, NUM_FIRST_KEPT, FaultLog
from slotwise.server.groups import Fleet
from slotwise.server.memory import Memory
from slotwise.vllm.observe.observer import Observer
from tests.cases import config, known, new, step
from tests.commands import eventually, slotwise, total
from tests.observe.engines import observe, settled, worker
from tests.views.pages import HOSTILE, Worker, part

FAULT = CacheFault("overwritten", "a", "b", 0, 3, 0, 2, 1)
BYSTANDER, RECURRENT = new("bystander", 3, 0, 3, [40]), {"recurrent": True, "block_size": 128}
# Settings, and steps of which the last has one fault.
CASES = {
    "overwritten earlier": (
        {},
        [
            [new("a", 5, 0, 5, [3, 4]), BYSTANDER],
            [new("b", 2, 0, 2, [3])],
            [known("bystander", 3, 1), known("a", 5, 1)],
        ],
    ),
    "overwritten now": (
        {},
        [[BYSTANDER, new("a", 5, 0, 5, [3, 4])], [new("b", 2, 0, 2, [3]), known("bystander", 3, 1), known("a", 5, 1)]],
    ),
    "own_context": ({}, [[BYSTANDER, new("a", 4, 0, 4, [3])], [known("a", 4, 1, [3])]]),
    "two_writers": ({}, [[new("a", 2, 0, 2, [3]), BYSTANDER, new("b", 2, 0, 2, [3])]]),
    "null_block": ({}, [[BYSTANDER, new("a", 6, 4, 2, [0, 4])]]),
    "missing_copy": ({"prefix_match_unit": 2}, [[BYSTANDER, new("a", 4, 2, 2, [3])]]),
    "shared_state": (
        {"kv_groups": [{"block_size": 4}, RECURRENT]},
        [[new("a", 2, 0, 2, [3], [9])], [new("b", 2, 0, 2, [4], [9])], [known("a", 2, 1)]],
    ),
}


def faults_in(data):
    return [fault for _, faults in faults_by_line(Recording(Lines(data))) for fault in faults]


def faults_and_evidence(settings, *steps):
    pipeline = Pipeline(config(**settings))
    for each in steps[:-1]:
        pipeline.plan(pipeline.resolve(each))
    with pytest.raises(CacheFaultError) as raised:
        pipeline.plan(delta := pipeline.resolve(steps[-1]))
    return [
        (fault, evidence.evidence_of(fault, delta, pipeline.config, pipeline.state, Memory(2**40)))
        for fault in raised.value.faults
    ]


def test_the_cases_have_every_kind():
    assert {name.split()[0] for name in CASES} == set(FAULT_KINDS)


@pytest.mark.parametrize("name", CASES)
def test_evidence_has_the_same_fault_and_no_bystander(name):
    settings, steps = CASES[name]
    ((fault, data),) = faults_and_evidence(settings, *(step(*each) for each in steps))
    assert (fault.kind, faults_in(data), b"bystander" in data) == (name.split()[0], [fault], False)


def test_evidence_keeps_only_the_copies_that_matter():
    arrivals = step(new("a", 5, 0, 5, [3, 4]))
    last = step(known("a", 5, 1), block_copies=[(20, 21), (22, 3)])
    ((fault, data),) = faults_and_evidence({}, arrivals, last)
    assert (fault.writer, faults_in(data)) == (None, [fault])
    assert json.loads(data.splitlines()[1])["block_copies"] == [[22, 3]]


def test_each_fault_of_a_step_has_evidence_of_its_own():
    arrivals = step(new("a", 5, 0, 5, [3, 4]), new("b", 4, 0, 4, [5]))
    last = step(known("b", 4, 1, [3]), known("a", 5, 1))
    found = faults_and_evidence({}, arrivals, step(new("c", 1, 0, 1, [5])), last)
    assert [(fault.victim, fault.writer) for fault, _ in found] == [("b", "c"), ("a", "b")]
    assert [faults_in(data) for _, data in found] == [[fault] for fault, _ in found]


def test_evidence_that_is_too_large_is_not_kept(monkeypatch):
    monkeypatch.setattr(evidence, "MAX_EVIDENCE_BYTES", 100)
    assert faults_and_evidence({}, step(new("a", 8, 0, 8, [3, 3])))[0][1] is None


def test_ranks_and_repeats_count_a_fault_once_but_another_write_or_engine_counts_again():
    log = FaultLog()

    def count_after(fault, worker_id, **identity):
        log.add(fault, worker_id, "drive", config(**identity), None)
        return log.totals()["overwritten"]

    assert count_after(FAULT, 1, engine_id="e") == 1
    assert count_after(FAULT._replace(step=5), 1, engine_id="e") == 1
    assert count_after(FAULT._replace(step=1, write_step=0), 2, engine_id="e", rank=1) == 1  # It lost a step.
    assert count_after(FAULT._replace(step=9, write_step=8), 2, engine_id="e", rank=1) == 2
    assert count_after(FAULT._replace(step=10, write_step=9), 1, engine_id="e") == 2
    assert [count_after(FAULT, 3, engine_id="f"), count_after(FAULT, 4), count_after(FAULT, 5)] == [3, 4, 5]


def test_a_flood_is_counted_in_full_but_fills_neither_the_log_nor_the_memory(caplog):
    now, settings = [0], config()
    log = FaultLog(lambda: now[0])
    with caplog.at_level(logging.ERROR):
        for block in range(5000):
            log.add(FAULT._replace(block=block), 1, "observe", settings, lambda: b"evidence")
        assert len(caplog.messages) == LOG_BURST
        now[0] += LOG_INTERVAL_S
        log.add(FAULT._replace(victim="late\n"), 1, "observe", settings, None)
    assert caplog.messages[-1].startswith(r"worker 1: cache fault 5001, overwritten: step 2: request 'late\n'")
    assert [entry.number for entry in log.entries()] == [*range(1, 9), *range(4994, 5002)]
    assert sum(bool(entry.evidence) for entry in log.entries()) == NUM_FIRST_KEPT


class ArrayFault(NamedTuple):
    kind: str

    def __str__(self):
        return HOSTILE[0]


def test_the_page_shows_ids_as_text_and_the_groups_that_are_not_guarded():
    log, fleet = FaultLog(), Fleet()
    settings = config(kv_groups=[{"block_size": 4}, {"block_size": 4, "guarded": False}])
    workers = [Worker(fleet, settings)]
    assert 'id="faults"' not in "".join(Debug(fleet, log).page(workers))
    log.add(FAULT._replace(victim=HOSTILE[0], writer=HOSTILE[1]), 1, "drive", settings, None)
    log.add(ArrayFault("wrong_slot"), 1, "observe", settings, None)
    html = "".join(Debug(fleet, log).page(workers))
    assert (html.count("&lt;img src"), "<img" in html, html.count("<script")) == (2, False, 1)
    assert part(html, "faults").startswith("2 KV cache faults 1 overwritten · 1 wrong_slot")
    assert "KV group 1 of this config" in html


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_refused_step_is_reported_once_and_its_evidence_replays_after_the_worker_has_gone(tmp_path, transport):
    *steps, last = (step(*each) for each in CASES["overwritten earlier"][1])
    with local_sidecar("--verify", SLOTWISE_HTTP_TOKEN="t" * 32) as sidecar, httpx.Client(trust_env=False) as http:
        assert [sidecar.scrape()["slotwise_cache_faults_total", kind] for kind in KINDS] == [0] * 11
        with connect(sidecar.target, config(), transport=transport, fallback=False, timeout_s=60) as planner:
            for each in steps:
                planner.plan(each)
            for _ in range(3):
                with pytest.raises(CacheFaultError) as raised:
                    planner.plan(last)
                assert total(sidecar, "cache_faults") == total(sidecar, "cache_faults", "overwritten") == 1
            planner.plan(step(new("a", 5, 0, 6, [7, 8], output=1)))
        eventually(lambda: total(sidecar, "verified_steps", "passed") == 3)
        assert sidecar.log.read_text().count(str(FAULT)) == 1

        assert http.get(f"{sidecar.url}/debug/faults/1").status_code == 401
        http.headers["Authorization"] = "Bearer " + "t" * 32
        html = http.get(f"{sidecar.url}/debug").text
        assert part(html, "fault-1").startswith("1. overwritten Evidence a b in step 1 3 group 0 2 1 refused")
        link = re.search(r'id="evidence-1" href="(.*?)"', html)[1]
        (tmp_path / "fault.jsonl").write_bytes(http.get(f"{sidecar.url}/{link}").content)
        assert http.get(f"{sidecar.url}/debug/faults/2").status_code == 404
    result = slotwise("plan", tmp_path / "fault.jsonl")
    assert (result.returncode, result.stderr) == (2, f"slotwise: {tmp_path}/fault.jsonl: line 2: {raised.value}\n")


def test_an_observed_engines_fault_is_found_again_in_a_file_that_begins_after_the_write(tmp_path):
    steps = [[new("a", 5, 0, 5, [3, 4])], [new("b", 2, 0, 2, [3, *range(10, 40)])]]
    steps += [[known("b", context, 1, output=context - 1)] for context in range(2, 100)]
    steps += [[known("a", context, 1, output=context - 4)] for context in (5, 6)]
    steps += [[]]  # An observer holds a step until the next, unless it is empty.
    with local_sidecar("--record", str(tmp_path), "--record-bytes", "100000") as sidecar:
        observer = Observer(sidecar.target, worker(config()))
        observe(observer, [{"requests": each} for each in steps])
        assert settled(sidecar, len(steps))["slotwise_cache_faults_total", "overwritten"] == 1
        eventually(lambda: total(sidecar, "recorded_steps", "written") == len(steps))
        observer.close()
        kept = httpx.get(f"{sidecar.url}/debug/faults/1", trust_env=False).content
    first, *later = (faults_in(path.read_bytes()) for path in sorted(tmp_path.glob("*.jsonl")))
    assert (first, [fault for faults in later for fault in faults]) == ([], [FAULT._replace(step=100)])
    assert faults_in(kept) == [FAULT._replace(step=100)]
