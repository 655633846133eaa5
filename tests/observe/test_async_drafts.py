"""Counts under async scheduling with drafts. tests/benchmarks/peer has the same on the real scheduler."""

import gc
import json
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.replay import require_agreement
from slotwise.client import Config
from slotwise.vllm.observe import drafts, reporter
from slotwise.vllm.observe.observer import Observer
from tests.cases import config
from tests.commands import eventually, slotwise
from tests.observe.engines import settled, totals, worker
from tests.scheduler_outputs import scheduler_output
from tests.streams import load_stream

IDLE = {"requests": []}, {"scheduled": {}, "accepted": {}}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(reporter, "BATCH_S", 0.02)
    monkeypatch.setattr(reporter, "_RETRY_S", 0.02)


class PendingOutput:
    def __init__(self, record):
        self.record, self.num_fetches = record, 0

    def get_output(self):
        self.num_fetches += 1
        ids = [*reversed(self.record["scheduled"])]  # A runner's order is its own.
        sampled = [[0] * (1 + self.record["accepted"].get(req_id, 0)) for req_id in ids]
        return SimpleNamespace(req_ids=ids, sampled_token_ids=sampled)


def async_worker(settings, **fields):
    engine = worker(Config(**settings.to_dict() | {"async_spec": False}), **fields)
    engine.vllm_config.scheduler_config.async_scheduling = True
    engine.execute_model, engine.sample_tokens = lambda output: None, PendingOutput
    return engine


def run(observer, engine, steps, fetch=lambda pending: pending.get_output()):
    """As the engine does, it fetches a step's result after it has started the next step."""
    in_flight = deque()
    for fields, record in steps:
        output = scheduler_output(fields)
        observer.before_step(output)
        engine.execute_model(output)
        in_flight.append(engine.sample_tokens(record))
        if len(in_flight) == 2:
            fetch(in_flight.popleft())
    fetch(in_flight.pop())


@pytest.fixture
def stream():
    settings, steps = load_stream("async_spec")
    return settings, [*steps, IDLE]


def uncorrected(settings, steps):
    fields = [
        each | {"requests": [request | {"num_rejected_tokens": None} for request in each["requests"]]}
        for each, _ in steps
    ]
    return totals(Config(**settings.to_dict() | {"async_spec": False}), fields)


def test_counts_are_those_of_a_worker_that_knows_the_rejections_and_the_recording_replays_to_them(stream, tmp_path):
    (settings, steps), engine = stream, async_worker(stream[0])
    with local_sidecar("--record", str(tmp_path)) as sidecar, ThreadPoolExecutor(1) as thread:
        observer = Observer(sidecar.target, engine)
        run(observer, engine, steps, lambda pending: thread.submit(pending.get_output).result())
        samples = settled(sidecar, len(steps))
        observer.close()
    true = totals(settings, [fields for fields, _ in steps])
    require_agreement(true, samples)
    assert true.kv_blocks["decode"] < uncorrected(settings, steps).kv_blocks["decode"]
    (path,) = tmp_path.glob("*.jsonl")
    report = json.loads(slotwise("replay", path, "--target", "embedded", "--json").stdout)
    assert (report["kv_blocks"], report["tokens"]) == (true.kv_blocks, true.tokens)


def test_counts_are_true_from_the_first_step_that_a_late_sidecar_gets(stream, tmp_path):
    (settings, steps), engine, address = stream, async_worker(stream[0]), f"unix://{tmp_path}/s"
    observer = Observer(address, engine)
    link = observer._session._reporter
    eventually(lambda: link.is_away)
    run(observer, engine, steps[:100])
    with local_sidecar("--grpc", address) as sidecar:
        eventually(lambda: not link.is_away)
        run(observer, engine, steps[100:])
        samples = settled(sidecar, len(steps))
        observer.close()
    true = totals(settings, [fields for fields, _ in steps], skipped=range(100))
    assert samples["slotwise_kv_blocks_total", "decode"] == true.kv_blocks["decode"]


@pytest.mark.parametrize("fault", ["never fetched", "unreadable"])
def test_without_results_the_schedulers_counts_stand_and_the_log_says_so(stream, monkeypatch, caplog, fault):
    (settings, steps), engine = stream, async_worker(stream[0])
    monkeypatch.setattr(drafts, "MAX_WAITING_STEPS", 20)
    monkeypatch.setattr(PendingOutput, "get_output", lambda _: "something new")
    with local_sidecar() as sidecar:
        observer = Observer(sidecar.target, engine)
        run(observer, engine, steps, repr if fault == "never fetched" else lambda pending: pending.get_output())
        samples = settled(sidecar, len(steps))
        observer.close()
    require_agreement(uncorrected(settings, steps), samples)
    assert (caplog.text.count("counts rejected drafts"), engine.sample_tokens) == (1, PendingOutput)


def test_a_result_is_fetched_only_by_the_engine_and_is_freed_at_once(stream, tmp_path):
    (_, steps), engine, fetched = stream, async_worker(stream[0]), []

    def fetch(pending):
        assert pending.num_fetches == 0
        assert pending.get_output().req_ids == [*reversed(pending.record["scheduled"])]
        fetched.append(weakref.ref(pending))

    observer = Observer(f"unix://{tmp_path}/s", engine)
    gc.disable()
    try:
        run(observer, engine, steps[:20], fetch)
        assert [each() for each in fetched] == [None] * 20
    finally:
        gc.enable()
        observer.close()


def test_an_engine_without_async_drafts_is_not_watched(tmp_path):
    for num_spec_tokens, is_async in ((0, True), (2, False)):
        engine = async_worker(config(num_spec_tokens=num_spec_tokens))
        engine.vllm_config.scheduler_config.async_scheduling = is_async
        observer = Observer(f"unix://{tmp_path}/s", engine)
        assert (observer._session._drafts, engine.sample_tokens) == (None, PendingOutput)
        observer.close()


def test_the_rank_that_has_the_results_is_the_one_that_reports(tmp_path):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    engines = [async_worker(config(num_spec_tokens=2), rank=rank, **sizes) for rank in range(4)]
    observers = [Observer(f"unix://{tmp_path}/s", engine) for engine in engines]
    assert [bool(each._session) for each in observers] == [False, False, True, False]
    observers[2].close()
