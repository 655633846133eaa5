"""Workers that share a config share what is remembered of their steps."""

import itertools
import threading
import time
import weakref

from slotwise.planner.config import Config
from slotwise.planner.counts import StepStats
from slotwise.stats.shapes import IDENTITY, ShapeHistogram
from slotwise.views.activity import Activity

MAX_RETIRED = 16
WINDOW_S = 15 * 60


class Group:
    """The workers whose configs differ only in which worker they are."""

    def __init__(self, number: int, config: Config) -> None:
        self.number = number
        self.config = config
        self.shapes = ShapeHistogram(config)
        self.last_step_s = 0.0
        self.last_stats_id = 0  # Not the stats, which would keep its worker's state alive.
        self._activity = Activity(config, WINDOW_S)
        self._lock = threading.Lock()

    def add(self, stats: StepStats) -> None:
        with self._lock:
            self.last_step_s, self.last_stats_id = time.monotonic(), id(stats)
            self._activity.add(stats, self.last_step_s)
            self.shapes.add(stats)

    def activity(self) -> Activity:
        with self._lock:
            return self._activity.copy()

    def waste(self) -> float:
        with self._lock:
            return self._activity.tally.waste(self.config)["tokens"]


class Fleet:
    """A group lasts while a worker holds one of its Config objects. Of the others, the latest to run are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._by_settings: dict[tuple[object, ...], Group] = {}
        # A config may have 2^19 buckets, which is too many to hash at every step.
        self._by_object: dict[int, tuple[weakref.ref[Config], Group]] = {}

    def group_of(self, config: Config) -> Group:
        known = self._by_object.get(id(config))
        return known[1] if known and known[0]() is config else self._join(config)

    def groups(self) -> list[Group]:
        with self._lock:
            self._forget()
            return list(self._by_settings.values())

    def _join(self, config: Config) -> Group:
        settings = tuple(value for name, value in vars(config).items() if name not in IDENTITY)
        with self._lock:
            group = self._by_settings.get(settings)
            if group is None:  # With a copy, since the worker's own object must go when the worker does.
                group = self._by_settings[settings] = Group(next(self._numbers), config.model_copy())
            self._by_object[id(config)] = weakref.ref(config), group
            self._forget()
        return group

    def _forget(self) -> None:
        self._by_object = {key: known for key, known in self._by_object.items() if known[0]() is not None}
        in_use = {group for _, group in self._by_object.values()}
        retired = [(settings, group) for settings, group in self._by_settings.items() if group not in in_use]
        for settings, _ in sorted(retired, key=lambda each: each[1].last_step_s)[:-MAX_RETIRED]:
            del self._by_settings[settings]
