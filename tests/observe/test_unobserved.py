"""An engine that cannot be read keeps serving, and its log and any sidecar say why."""

import os
import subprocess
import sys
from types import SimpleNamespace

import grpc
import httpx
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from slotwise.vllm.adapter.releases import NEWEST, OLDEST
from slotwise.vllm.observe import notice, reporter
from slotwise.vllm.observe.observer import Observer
from tests.cases import config, new
from tests.commands import ROOT, eventually
from tests.observe.engines import settled, worker
from tests.scheduler_outputs import scheduler_output

RANGE = f"{OLDEST} to {NEWEST}"


@pytest.fixture(autouse=True)
def future_release(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.99.0"))
    for module, name in ((notice, "_REPEAT_S"), (reporter, "BATCH_S"), (reporter, "_RETRY_S")):
        monkeypatch.setattr(module, name, 0.02)


@pytest.fixture(scope="module")
def own_sidecar():
    with local_sidecar() as sidecar:
        yield sidecar


def gauge(sidecar):
    samples = sidecar.scrape().items()
    return {key[1]: value for key, value in samples if key[0] == "slotwise_unobserved_engines" and value}


def get(sidecar, path):
    return httpx.get(sidecar.url + path, trust_env=False, timeout=60)


def await_on_page(sidecar, *words):
    return eventually(lambda: all(map((page := get(sidecar, "/debug").text).__contains__, words)) and page)


def without_config():
    engine = worker(config())
    del engine.vllm_config.scheduler_config.max_num_seqs
    return engine


def with_unknown_runner():
    engine = worker(config())
    engine.model_runner = SimpleNamespace()
    return engine


@pytest.mark.parametrize(
    ("engine", "reason", "missing"),
    [(without_config, "config", "max_num_seqs"), (with_unknown_runner, "unsupported", "SimpleNamespace")],
)
def test_an_engine_that_cannot_be_read_at_its_first_step_is_listed_until_it_stops(
    own_sidecar, caplog, engine, reason, missing
):
    observer = Observer(own_sidecar.target, engine())
    observer.before_step(scheduler_output({"requests": []}))
    assert eventually(lambda: gauge(own_sidecar)) == {reason: 1}
    await_on_page(own_sidecar, "not observed", "0.99.0", missing, RANGE)
    (line,) = (each for each in caplog.messages if "is not observing" in each)
    assert [word for word in ("0.99.0", missing, RANGE) if word not in line] == []
    observer.close()
    eventually(lambda: not gauge(own_sidecar))


def test_only_one_rank_speaks_for_an_engine_whose_ranks_cannot_be_read(own_sidecar):
    engines = [worker(config(), rank=rank) for rank in (0, 1)]
    for engine in engines:
        del engine.vllm_config.parallel_config.tensor_parallel_size
    first, second = (Observer(own_sidecar.target, engine) for engine in engines)
    assert (eventually(lambda: gauge(own_sidecar)), second._notice) == ({"config": 1}, None)
    first.close()
    eventually(lambda: not gauge(own_sidecar))


def test_a_later_step_that_cannot_be_read_is_told_to_this_sidecar_and_the_next(tmp_path, caplog):
    address, changed = f"unix://{tmp_path}/s", scheduler_output({"requests": []})
    del changed.scheduled_cached_reqs.num_output_tokens
    with local_sidecar("--grpc", address) as sidecar:
        observer = Observer(address, worker(config()))
        observer.before_step(scheduler_output({"requests": [new("a", 3, 0, 3, [1])]}))
        observer.before_step(changed)
        observer.before_step(changed)
        assert settled(sidecar, 1)["slotwise_tokens_total", "prefill"] == 3
        assert eventually(lambda: gauge(sidecar)) == {"step": 1}
        eventually(lambda: sidecar.scrape()["slotwise_workers",] == 0)
        sidecar.process.kill()
    with local_sidecar("--grpc", address) as sidecar:
        assert eventually(lambda: gauge(sidecar)) == {"step": 1}
        (listed,) = get(sidecar, "/debug/workers").json()["unobserved"]
        observer.close()
    (line,) = (each for each in caplog.messages if "has stopped observing" in each)
    assert (listed["model"], line.endswith(listed["detail"])) == ("m", True)
    assert [word for word in ("0.99.0", "num_output_tokens", RANGE) if word not in line] == []


def test_a_config_that_one_sidecar_refuses_is_listed_there_and_observed_by_the_next(tmp_path, caplog):
    address = f"unix://{tmp_path}/s"
    observer = Observer(address, worker(config(max_model_len=2**17, max_num_seqs=64, max_num_batched_tokens=256)))
    with local_sidecar("--grpc", address, "--max-worker-bytes", str(2**20)) as sidecar:
        assert eventually(lambda: gauge(sidecar)) == {"config": 1}
        await_on_page(sidecar, "--max-worker-bytes")
    with local_sidecar("--grpc", address) as sidecar:
        eventually(lambda: sidecar.scrape()["slotwise_workers",])
        assert gauge(sidecar) == {}
        observer.close()
    assert caplog.text.count("since the sidecar refuses") == 1


def test_a_release_that_cannot_be_hooked_starts_and_is_listed_once_by_a_later_sidecar_until_it_exits(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text('__version__ = "0.99.0"')
    load = "from slotwise.vllm.plugin import register; register()"
    # As in vLLM, a process that the first one starts loads the plugin again.
    code = f"{load}; import subprocess, sys; subprocess.run([sys.executable, '-c', {load!r}]); print(); input()"
    address, log = f"unix://{tmp_path}/s", tmp_path / "log"
    variables = os.environ | {"SLOTWISE_OBSERVE": address, "PYTHONPATH": str(tmp_path)}
    variables.pop("SLOTWISE_OBSERVE_TOLD", None)  # Another test may have failed to load the plugin in this process.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        log.open("w") as stderr,
        subprocess.Popen([sys.executable, "-uc", code], cwd=ROOT, env=variables, stderr=stderr, **pipes) as engine,
    ):
        assert engine.stdout.readline() == b"\n"
        with local_sidecar("--grpc", address) as sidecar:
            await_on_page(sidecar, "0.99.0", "vllm.v1", RANGE)
            assert gauge(sidecar) == {"load": 1}
            engine.kill()
            eventually(lambda: not gauge(sidecar))
            assert sidecar.log.read_text().count("an engine is not observed") == 1
    assert f"{RANGE}, and cannot read vLLM 0.99.0: No module named 'vllm.v1'" in log.read_text()


def test_an_engines_text_is_bounded_and_stays_text(own_sidecar):
    message = notice.unobserved("step", "<script>alert(1)</script>\n\udcff", "<b>m</b>")
    message.detail, message.reason = message.detail + "x" * 10**5, 99
    holder = notice.Notice(notice.endpoint_at(own_sidecar.target), message)
    page = await_on_page(own_sidecar, "&lt;script&gt;alert(1)", "&lt;b&gt;m")
    (listed,) = get(own_sidecar, "/debug/workers").json()["unobserved"]
    assert ("<script>alert" in page, len(listed["detail"]), gauge(own_sidecar)) == (False, 600, {"unspecified": 1})
    assert "</script>\\n" in own_sidecar.log.read_text()
    holder.stop()
    eventually(lambda: not gauge(own_sidecar))


def test_steps_are_refused_on_a_stream_that_began_as_unobserved(own_sidecar):
    requests = [pb.ObserveRequest(unobserved=notice.unobserved("step", "")), pb.ObserveRequest(steps={})]
    with grpc.insecure_channel(own_sidecar.target) as channel:
        first, second = PlannerServiceStub(channel).Observe(iter(requests))
    assert (first.WhichOneof("message"), second.refusal.field, gauge(own_sidecar)) == ("counted", "message", {})
