"""Prometheus series. A step only adds to plain totals; series are made when they are scraped."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from slotwise.planner.config import Config
from slotwise.planner.counts import StepStats
from slotwise.server.fault_log import FaultLog
from slotwise.server.groups import Fleet, Group
from slotwise.server.load_series import add_histogram, load_series
from slotwise.server.unobserved import REASONS
from slotwise.stats.tally import Histogram
from slotwise.stats.timed_steps import Result

_PLANNING_BOUNDS_S = (10e-6, 20e-6, 35e-6, 50e-6, 75e-6, 100e-6, 150e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 10e-3, 0.1)
_MAX_ENGINES = 1024


class _Engine:
    """Tells which rank of an engine is the first to report each step."""

    def __init__(self) -> None:
        self._last_by_rank: dict[tuple[int, int], int] = {}
        self._highest = -1

    def is_first(self, rank: tuple[int, int], number: int) -> bool:
        last = self._last_by_rank.get(rank, -1)
        if number < last or number == last == 0:  # The engine has started again.
            self._last_by_rank.clear()
            self._highest = -1
        self._last_by_rank[rank] = number
        if number <= self._highest:
            return False
        self._highest = number
        return True


class Metrics(Collector):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.fleet = Fleet()  # Attached workers' steps are counted once, in their groups, and summed at a scrape.
        self.faults = FaultLog()
        self._planning = Histogram(_PLANNING_BOUNDS_S)
        self._engines: OrderedDict[str, _Engine] = OrderedDict()
        self._refusals = 0
        self._resyncs = 0
        self._fallback_steps = self._late_steps = 0
        self._waited_s = 0.0
        self._observed = dict.fromkeys(("counted", "dropped", "refused"), 0)
        self._samples = dict.fromkeys(("matched", "differed", "faulty", "skipped"), 0)
        self._timed = dict.fromkeys(get_args(Result), 0)
        self._mismatches = 0
        self._prepared = {"slotwise": 0, "engine": 0}
        self.bucket_sets: list[tuple[str, str, str]] = []  # Each attached worker's hash, layout and model.
        self.unobserved_reasons: list[str] = []  # One for each engine that is not observed.

    def add_step(self, config: Config, number: int, stats: StepStats, seconds: float | None, group: Group) -> None:
        """A step that another rank has reported is only timed."""
        with self._lock:
            if seconds is not None:
                self._planning.add(seconds)
            if config.engine_id and not self._is_first(config, number):
                return
        group.add(stats)

    def add_refusal(self) -> None:
        with self._lock:
            self._refusals += 1

    def add_resync(self, num_planned_alone: int) -> None:
        with self._lock:
            self._resyncs += 1
            self._fallback_steps += num_planned_alone

    def add_waits(self, seconds: float, num_late: int) -> None:
        with self._lock:
            self._waited_s += seconds
            self._late_steps += num_late

    def add_observed(self, result: str, num_steps: int) -> None:
        with self._lock:
            self._observed[result] += num_steps

    def add_prepared(self, by_slotwise: int, by_engine: int) -> None:
        with self._lock:
            self._prepared["slotwise"] += by_slotwise
            self._prepared["engine"] += by_engine

    def add_timed(self, result: Result) -> None:
        with self._lock:
            self._timed[result] += 1

    def add_sample(self, result: str) -> None:
        with self._lock:
            self._samples[result] += 1

    def add_mismatch(self) -> None:
        with self._lock:
            self._mismatches += 1

    def collect(self) -> Iterator[Metric]:
        with self._lock:  # First, so that a step that a scrape calls counted is in that scrape's totals.
            planning, observed, samples = copy.deepcopy((self._planning, self._observed, self._samples))
        yield from load_series(self.fleet)
        family = HistogramMetricFamily("slotwise_planning_seconds", "Time to plan a step, without the transport.")
        add_histogram(family, [], planning)
        yield family
        yield counter("step_times", "Times that workers reported.", "result", dict(self._timed))
        yield counter("cache_faults", "Faults that would corrupt the KV cache, or have.", "kind", self.faults.totals())
        yield CounterMetricFamily("slotwise_refusals", "Configs, steps and messages refused.", self._refusals)
        yield CounterMetricFamily("slotwise_resyncs", "Times that a worker sent its whole state.", self._resyncs)
        yield CounterMetricFamily("slotwise_fallback_steps", "Steps that workers planned alone.", self._fallback_steps)
        yield CounterMetricFamily("slotwise_late_steps", "Steps that workers did not wait for.", self._late_steps)
        yield CounterMetricFamily("slotwise_worker_wait_seconds", "Time that workers waited for plans.", self._waited_s)
        yield counter("prepared_steps", "Steps of stock engines, by who made their arrays.", "by", dict(self._prepared))
        yield counter("observed_steps", "Steps of observed engines.", "result", observed)
        yield counter(
            "observed_samples", "Sampled passes, by how their arrays compare with the plan.", "result", samples
        )
        yield CounterMetricFamily(
            "slotwise_observed_mismatches", "Observed steps that ran other shapes than expected.", self._mismatches
        )
        yield GaugeMetricFamily("slotwise_workers", "Attached workers.", len(self.bucket_sets))
        unobserved = GaugeMetricFamily(
            "slotwise_unobserved_engines", "Engines that serve, but whose steps cannot be reported.", labels=["reason"]
        )
        for cause in REASONS:
            unobserved.add_metric([cause], self.unobserved_reasons.count(cause))
        yield unobserved
        info = GaugeMetricFamily(
            "slotwise_bucket_set_info", "Shapes that workers warm.", labels=["hash", "layout", "model"]
        )
        for labels in sorted(set(self.bucket_sets)):
            info.add_metric(labels, 1)
        yield info

    def _is_first(self, config: Config, number: int) -> bool:
        if config.engine_id not in self._engines:
            self._engines[config.engine_id] = _Engine()
            if len(self._engines) > _MAX_ENGINES:
                self._engines.popitem(last=False)
        self._engines.move_to_end(config.engine_id)
        return self._engines[config.engine_id].is_first((config.rank, config.cp_rank), number)


def counter(name: str, description: str, label: str, totals: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"slotwise_{name}", description, labels=[label])
    for value, total in totals.items():
        family.add_metric([value], total)
    return family
