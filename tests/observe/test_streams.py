"""Observing recorded streams through a real sidecar, which may be away, stopped or restarted."""

import signal
import subprocess
import sys
import threading

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.replay import require_agreement
from slotwise.client import Config
from slotwise.vllm.observe import reporter
from slotwise.vllm.observe.observer import Observer
from tests.commands import ROOT, eventually
from tests.faults.freezing import freeze
from tests.observe.engines import observe, settled, totals, worker
from tests.streams import load_stream


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(reporter, "BATCH_S", 0.02)
    monkeypatch.setattr(reporter, "_RETRY_S", 0.02)


def as_vllm_sends(name):
    """The scheduler knows nothing of rejected drafts. Its last step only finishes requests."""
    recorded, steps = load_stream(name)
    for request in (request for fields, _ in steps for request in fields["requests"]):
        request.pop("num_rejected_tokens", None)
    return Config(**recorded.to_dict() | {"async_spec": False}), [*(fields for fields, _ in steps), {"requests": []}]


def tokens(samples):
    return {phase: samples["slotwise_tokens_total", phase] for phase in ("decode", "extend", "prefill")}


def dropped(samples):
    return int(samples["slotwise_observed_steps_total", "dropped"])


def await_answer(link):
    """A batch whose answer a kill cut off would also be reported as dropped. The next one shows that it came."""
    send, has_sent = link._send, threading.Event()
    link._send = lambda *arguments: (has_sent.set(), send(*arguments))
    assert has_sent.wait(60)


@pytest.mark.parametrize("name", ["preempt", "hybrid", "async_spec"])
def test_observing_counts_what_driving_would(name):
    config, steps = as_vllm_sends(name)
    with local_sidecar() as sidecar:
        observer = Observer(sidecar.target, worker(config))
        observe(observer, steps)
        samples = settled(sidecar, len(steps))
        observer.close()
    require_agreement(totals(config, steps), samples)
    assert (samples["slotwise_planning_seconds_count",], samples["slotwise_resyncs_total",]) == (0, 0)


def test_steps_are_dropped_and_counted_until_a_sidecar_comes_and_again_when_it_is_replaced(tmp_path, caplog):
    address, (config, steps) = f"unix://{tmp_path}/s", as_vllm_sends("hybrid")
    steps.insert(200, {"requests": []})
    observer = Observer(address, worker(config))
    link = observer._session._reporter
    for first, back, end in ((0, 100, 201), (201, 300, len(steps))):
        eventually(lambda: link.is_away)
        observe(observer, steps[first:back])
        with local_sidecar("--grpc", address) as sidecar:
            eventually(lambda: not link.is_away)
            observe(observer, steps[back:end])
            samples = settled(sidecar, end - first)
            await_answer(link)
            sidecar.process.kill()
        expected = totals(config, steps[:end], skipped=range(back))
        assert (dropped(samples), tokens(samples)) == (back - first, expected.tokens)
        assert samples["slotwise_kv_blocks_total", "decode"] == expected.kv_blocks["decode"]
    observer.close()
    assert (caplog.text.count("drops steps until") in (2, 3), caplog.text.count("again")) == (True, 2)


def test_a_stopped_sidecar_holds_up_no_step_and_what_overflows_is_dropped(monkeypatch):
    monkeypatch.setattr(reporter, "MAX_OBSERVED_STEPS", 50)
    monkeypatch.setattr(reporter, "_TIMEOUT_S", 600)  # A step that waited would now hang the test.
    config, steps = as_vllm_sends("preempt")
    with local_sidecar() as sidecar:
        observer = Observer(sidecar.target, worker(config))
        eventually(lambda: sidecar.scrape()["slotwise_workers",])
        freeze(sidecar.process)
        observe(observer, steps[:560])
        sidecar.process.send_signal(signal.SIGCONT)
        before = settled(sidecar, 560)
        eventually(lambda: not observer._session._reporter.is_away)
        observe(observer, steps[560:])
        after = settled(sidecar, len(steps))
        observer.close()
    assert dropped(after) == dropped(before) >= 460
    since = {phase: count - tokens(before)[phase] for phase, count in tokens(after).items()}
    assert since == totals(config, steps, skipped=range(560)).tokens


def test_observing_loads_neither_numba_nor_the_server_and_the_engine_exits(sidecar):
    code = f"""
import sys
from slotwise.client import Config
from slotwise.vllm.observe.observer import Observer
from tests.observe.engines import observe, worker
observe(Observer({sidecar.target!r}, worker(Config(num_blocks=8))), [{{"requests": []}}])
print({{"numba", "torch", "fastapi", "slotwise.server"}} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("set()\n", "")
