"""Workers that share a config share what is remembered of their steps."""

import hashlib
import json
import threading
import time
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

from slotwise.planner.config import Config
from slotwise.planner.counts import StepStats
from slotwise.planner.layouts import layout_of
from slotwise.stats.lost_time import LostTime
from slotwise.stats.shapes import ShapeHistogram, shape_settings
from slotwise.stats.tally import Tally
from slotwise.stats.timed_steps import Untimed, is_plausible
from slotwise.views.activity import Activity

KEY_LENGTH = 24
MAX_RETIRED = 16
WINDOW_S = 15 * 60
MAX_MODELS = 32  # Each is a label on a hundred series. Those that come later share one.
OTHER_MODELS = "(other)"


@dataclass
class ModelTotals:
    tally: Tally = field(default_factory=Tally)
    # Under "device", "host", and the names of an Estimate.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class Group:
    """The workers whose configs differ only in which worker they are."""

    def __init__(self, key: str, config: Config, model: str) -> None:
        self.key = key  # It follows from the config, so an address with it means the same after a restart.
        self.model = model  # As a label.
        self.config = config
        self.shapes = ShapeHistogram(config)
        self.lost = LostTime(layout_of(config), self.shapes.times)
        self.host_us = 0
        self.members: weakref.WeakSet[object] = weakref.WeakSet()
        self.last_step_s = 0.0
        self.last_stats_id = 0  # Holding the stats themselves would keep their worker's state alive.
        self._activity = Activity(config, WINDOW_S)
        self._lock = threading.Lock()

    def add(self, stats: StepStats) -> None:
        with self._lock:
            self.last_step_s, self.last_stats_id = time.monotonic(), id(stats)
            self._activity.add(stats, self.last_step_s)
            self.shapes.add(stats)
            now = time.time()
            self.shapes.span = self.shapes.span[0] if self.shapes.span else now, now

    def add_time(self, step: Untimed, device_us: int | None, host_us: int | None) -> None:
        with self._lock:
            if host_us and is_plausible(host_us):
                self.host_us += host_us
            if device_us:
                self.shapes.times.add(step, device_us)
                self.lost.add(step, device_us)

    def activity(self) -> Activity:
        with self._lock:
            return self._activity.copy()

    def waste(self) -> float:
        with self._lock:
            return self._activity.tally.waste(self.config)["tokens"]

    def add_totals_to(self, totals: ModelTotals) -> None:
        with self._lock:
            totals.tally.merge(self._activity.tally)
            measured = {"device": self.shapes.times.microseconds / 1e6, "host": self.host_us / 1e6}
            for name, seconds in (measured | self.lost.last.seconds).items():
                totals.seconds[name] += seconds


class Fleet:
    """A group lasts while any of its members exists. Of the others, those that ran last are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: dict[str, Group] = {}
        # For each model ever seen, the steps of its groups that are gone, so that no counter ever falls.
        self._forgotten: dict[str, ModelTotals] = {}

    def join(self, config: Config, member: object) -> Group:
        key = hashlib.sha256(json.dumps(shape_settings(config), sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]
        with self._lock:
            group = self._groups.get(key)
            if group is None:
                has_room = config.model in self._forgotten or len(self._forgotten) < MAX_MODELS
                group = self._groups[key] = Group(key, config, config.model if has_room else OTHER_MODELS)
                self._forgotten.setdefault(group.model, ModelTotals())
            group.members.add(member)
            self._forget()
        return group

    def groups(self) -> list[Group]:
        with self._lock:
            self._forget()
            return list(self._groups.values())

    def totals(self) -> dict[str, ModelTotals]:
        """By model, of every step that any group has ever counted."""
        for group in self.groups():
            group.lost.read()  # It may fit a model, so not under the lock.
        with self._lock:
            totals = {model: ModelTotals(seconds=gone.seconds.copy()) for model, gone in self._forgotten.items()}
            for model, gone in self._forgotten.items():
                totals[model].tally.merge(gone.tally)
            for group in self._groups.values():
                group.add_totals_to(totals[group.model])
        return totals

    def _forget(self) -> None:
        retired = [(key, group) for key, group in self._groups.items() if not group.members]
        for key, group in sorted(retired, key=lambda each: each[1].last_step_s)[:-MAX_RETIRED]:
            self._groups.pop(key).add_totals_to(self._forgotten[group.model])
