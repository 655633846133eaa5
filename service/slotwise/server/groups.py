"""Workers that share a config share what is remembered of their steps."""

import itertools
import threading
import time
import weakref

from slotwise.planner.config import Config
from slotwise.planner.counts import StepStats
from slotwise.stats.shapes import IDENTITY, ShapeHistogram
from slotwise.stats.tally import Tally
from slotwise.views.activity import Activity

MAX_RETIRED = 16
WINDOW_S = 15 * 60


class Group:
    """The workers whose configs differ only in which worker they are."""

    def __init__(self, number: int, config: Config) -> None:
        self.number = number
        self.config = config
        self.shapes = ShapeHistogram(config)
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

    def activity(self) -> Activity:
        with self._lock:
            return self._activity.copy()

    def waste(self) -> float:
        with self._lock:
            return self._activity.tally.waste(self.config)["tokens"]

    def add_totals_to(self, tally: Tally) -> None:
        with self._lock:
            tally.merge(self._activity.tally)


class Fleet:
    """A group lasts while any of its members exists. Of the others, those that ran last are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._groups: dict[tuple[object, ...], Group] = {}
        self._forgotten = Tally()  # The steps of groups that are gone, so that no counter ever falls.

    def join(self, config: Config, member: object) -> Group:
        settings = tuple(value for name, value in vars(config).items() if name not in IDENTITY)
        with self._lock:
            group = self._groups.get(settings)
            if group is None:
                group = self._groups[settings] = Group(next(self._numbers), config)
            group.members.add(member)
            self._forget()
        return group

    def groups(self) -> list[Group]:
        with self._lock:
            self._forget()
            return list(self._groups.values())

    def totals(self) -> Tally:
        """Of every step that any group has ever counted."""
        tally = Tally()
        with self._lock:
            tally.merge(self._forgotten)
            for group in self._groups.values():
                group.add_totals_to(tally)
        return tally

    def _forget(self) -> None:
        retired = [(settings, group) for settings, group in self._groups.items() if not group.members]
        for settings, _ in sorted(retired, key=lambda each: each[1].last_step_s)[:-MAX_RETIRED]:
            self._groups.pop(settings).add_totals_to(self._forgotten)
