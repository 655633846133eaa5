"""Times on their way from a worker to the metrics, the page, a histogram and a recording."""

import math
import time
from types import SimpleNamespace

import httpx
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, Step, StepError, StepTimer, connect
from slotwise.server.groups import MAX_MODELS
from slotwise.vllm.adapter.warm_up import measure_warm_up
from slotwise.vllm.observe.observer import Observer
from tests.cases import config, known, new
from tests.commands import eventually, total
from tests.observe.engines import GaudiRunner, settled, worker
from tests.scheduler_outputs import scheduler_output
from tests.timing.devices import CURVES, FLAT, GAUDI, NO_GRAPH_MS, noisy_times, planned, requests
from tests.tuning.loads import tuned


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    with local_sidecar("--record", str(folder)) as running:
        yield SimpleNamespace(sidecar=running, folder=folder)


def serve(sidecar, settings, model, late_by=7):
    """Returns each step's stats."""
    steps, named = planned(settings, 0), Config(**settings.to_dict() | {"model": model})
    times = [*noisy_times("linear", steps, 0)]
    with connect(sidecar.target, named, fallback=False, timeout_s=60) as planner:
        planner.report_warm_up(12, 2**30)
        for fields in [*Simulator(settings, requests(0)).steps(), *[{"requests": []}] * (late_by + 2)]:
            number = planner.plan(Step.from_dict(fields)).number - late_by
            if 0 <= number < len(times):
                planner.report_time(number, times[number] / 1e6, 0.001)
    eventually(lambda: sidecar.scrape(model)["slotwise_step_seconds_total",] == pytest.approx(sum(times) / 1e6))
    return steps


def test_two_models_each_get_their_own_time_lost(own):
    for model, settings in ("flat", FLAT), ('padded "<b>"', GAUDI):
        passes = [each for stats in serve(own.sidecar, settings, model) for each in stats.passes]
        samples, curve = own.sidecar.scrape(model), CURVES["linear"]
        padding_s = sum(curve(each.num_tokens_after_padding) - curve(each.num_tokens) for each in passes) / 1000
        by_tokens = sum(value for key, value in samples.items() if "padding_sec" in key[0] and "blocks" not in key[1])

        assert by_tokens == pytest.approx(padding_s, rel=0.25)
        no_graph_s = NO_GRAPH_MS * sum(bool(each.reason) for each in passes) / 1000
        assert samples["slotwise_no_graph_seconds_total",] == pytest.approx(no_graph_s, rel=0.4)
        assert (samples["slotwise_warm_up_seconds",], samples["slotwise_warm_up_bytes",]) == (12, 2**30)
    page = httpx.get(f"{own.sidecar.url}/debug", trust_env=False).text
    assert page.index("of device time is lost, by estimate") < page.index("of the tokens run are padding")


def test_a_recording_and_a_histogram_carry_the_same_times(own):
    steps = serve(own.sidecar, FLAT, "recorded")
    eventually(lambda: total(own.sidecar, "recorded_steps") > total(own.sidecar, "steps") + 8)
    reports = [tuned(source, "--model", "recorded") for source in (own.folder, own.sidecar.url)]
    assert [(each["time"]["timed_steps"], each["before"]["warm_up_s"]) for each in reports] == [(len(steps), 12)] * 2
    assert reports[0]["time"]["step_ms"] == reports[1]["time"]["step_ms"]


def test_times_that_cannot_be_right_are_counted_and_change_nothing_else(tcp_sidecar):
    before = tcp_sidecar.scrape()
    with connect(tcp_sidecar.target, config(model="bad"), fallback=False) as planner:
        planner.plan(Step.from_dict({"requests": [new("a", 1, 0, 1, [1, 2, 3])]}))
        for position, seconds in enumerate([-1, 0, math.nan, math.inf, 1e300, 601, None, 0.25], 1):
            planner.report_time(planner.plan(Step(["a"], [position], [1])).number, seconds, 0.5)
        for number in 8, 99:  # It has had its time, and it has not run.
            planner.report_time(number, 1.0)
        with pytest.raises(StepError, match="seconds: must be a number or None"):
            planner.report_time(0, "1")
    samples = tcp_sidecar.scrape("bad")
    results = {key[1]: value - before[key] for key, value in samples.items() if key[0] == "slotwise_step_times_total"}

    assert results == {"timed": 1, "host_only": 1, "rejected": 6, "unmatched": 2}
    assert (samples["slotwise_step_seconds_total",], samples["slotwise_step_host_seconds_total",]) == (0.25, 1)
    assert samples["slotwise_tokens_total", "decode"] == 8


def test_the_models_past_the_bound_share_a_label():
    with local_sidecar() as sidecar:
        for index in range(MAX_MODELS + 3):
            with connect(sidecar.target, config(model=f"m{index}"), fallback=False) as planner:
                planner.plan(Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]]))
        key = "slotwise_tokens_total", "prefill"
        assert [sidecar.scrape(model).get(key) for model in ("m0", f"m{MAX_MODELS}", "(other)")] == [1, None, 3]


@pytest.mark.parametrize(
    ("kind", "variable", "is_timed"), [(None, "", True), (GaudiRunner, "", False), (GaudiRunner, "on", True)]
)
def test_an_observed_engine_reports_its_steps_and_its_warm_up(monkeypatch, kind, variable, is_timed):
    monkeypatch.setenv("SLOTWISE_DEVICE_TIMER", variable)
    engine = worker(config(profile="gaudi"), kind) if kind else worker(config())
    runner, engine.device = engine.model_runner, "cpu"
    runner.capture_model, runner.warmup_graphs = lambda: 2**20, lambda: (2**19, 0, True)
    engine.compile_or_warm_up_model = lambda: [runner.warmup_graphs() for _ in "ab"] if kind else runner.capture_model()
    measure_warm_up(engine)
    engine.compile_or_warm_up_model()
    with local_sidecar() as sidecar:
        observer, started = Observer(sidecar.target, engine), time.perf_counter()
        for request in new("a", 2, 0, 2, [1]), known("a", 2, 1):
            observer.before_step(scheduler_output({"requests": [request]}))
            time.sleep(0.05)
            observer.after_step()
        elapsed = time.perf_counter() - started
        observer.close()
        samples = settled(sidecar, 2)

    assert 0.1 <= samples["slotwise_step_host_seconds_total",] <= elapsed
    assert samples["slotwise_step_seconds_total",] == samples["slotwise_step_host_seconds_total",] * is_timed
    assert samples["slotwise_warm_up_bytes",] == 2**20


class Event:
    """As a device's: it passes some time after it is recorded, and cannot be waited for here."""

    now = passed = 0

    def record(self):
        self.at = Event.now

    def query(self):
        return self.at <= Event.passed

    def elapsed_time(self, end):
        assert end.query()
        return end.at - self.at


def test_the_timer_gives_each_step_once_its_end_has_passed_and_stays_bounded(monkeypatch):
    monkeypatch.setattr(StepTimer, "_new_event", lambda _: Event())
    timer, Event.now, Event.passed = StepTimer("cuda:0"), 1, 0
    for number in range(100):
        timer.start()
        Event.now += 2 * (number + 1)
        timer.stop(number)

    assert [each[:2] for each in timer.finished()] == [(number, None) for number in range(64, 100)]
    Event.passed = 7
    assert [each[:2] for each in timer.finished()] == [(0, 0.002), (1, 0.004)]


@pytest.mark.parametrize("method", ["record", "query", "elapsed_time"])
def test_a_timer_that_fails_is_switched_off_and_logged_once(monkeypatch, caplog, method):
    monkeypatch.setattr(StepTimer, "_new_event", lambda _: Event())
    monkeypatch.setattr(Event, method, lambda *_: 1 / 0)
    timer, Event.passed = StepTimer("cuda"), math.inf
    for number in range(3):
        timer.start()
        timer.stop(number)
        last = timer.finished()
    assert [each[:2] for each in last] == [(2, None)]
    assert caplog.text.count("no longer times steps on the device") == 1
