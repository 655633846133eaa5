"""The faults that workers have had: counted, logged, and kept for the debug page. All three are bounded."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from datetime import datetime, timezone
from typing import NamedTuple, Protocol

from slotwise.planner.cache_faults import FAULT_KINDS, CacheFault
from slotwise.planner.config import Config

logger = logging.getLogger(__name__)

# The guard's kinds, and then those found in an observed engine's own arrays.
KINDS = (*FAULT_KINDS, "wrong_slot", "wrong_position", "wrong_table", "live_padding", "launch_order")
NUM_FIRST_KEPT = NUM_LATEST_KEPT = 8
LOG_BURST, LOG_INTERVAL_S = 20, 60
_MAX_REMEMBERED = 4096
_MAX_TEXT = 600


class Fault(Protocol):
    """Its `str` is one sentence."""

    @property
    def kind(self) -> str: ...


class Entry(NamedTuple):
    number: int  # From 1, in the order counted.
    time: datetime
    worker_id: int
    mode: str
    model: str
    kind: str
    text: str
    cache_fault: CacheFault | None  # None for a fault in an engine's arrays.
    evidence: bytes | None


class _Sightings:
    """Tells a fault that happens again from one that is only reported again, by the same rank or by another."""

    def __init__(self) -> None:
        self._by_rank: dict[Hashable, tuple[int | None, int]] = {}  # The step of the last write, and how many so far.
        self._num_counted = 0

    def is_new(self, rank: Hashable, write_step: int | None) -> bool:
        # Ranks that are observed may number their steps differently, so only their counts are compared.
        last_step, count = self._by_rank.get(rank, (-1, 0))
        count += write_step != last_step
        self._by_rank[rank] = write_step, count
        is_new, self._num_counted = count > self._num_counted, max(count, self._num_counted)
        return is_new


class FaultLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._totals = dict.fromkeys(KINDS, 0)
        self._seen: OrderedDict[Hashable, _Sightings] = OrderedDict()
        self._first: list[Entry] = []
        self._latest: deque[Entry] = deque(maxlen=NUM_LATEST_KEPT)
        self._evidence_left = NUM_FIRST_KEPT
        self._lines_left, self._lines_counted_s = float(LOG_BURST), clock()

    def add(
        self, fault: Fault, worker_id: int, mode: str, config: Config, make_evidence: Callable[[], bytes | None] | None
    ) -> None:
        """`make_evidence` is called only for the first few faults that have one."""
        cache_fault, text = fault if isinstance(fault, CacheFault) else None, str(fault)[:_MAX_TEXT]
        what = cache_fault._replace(step=0, write_step=0) if cache_fault else text
        key, write_step = (config.engine_id or worker_id, fault.kind, what), cache_fault and cache_fault.write_step
        with self._lock:
            self._seen[key] = sightings = self._seen.pop(key, None) or _Sightings()
            if len(self._seen) > _MAX_REMEMBERED:
                self._seen.popitem(last=False)
            if not sightings.is_new((config.rank, config.cp_rank), write_step):
                return
            self._totals[fault.kind] += 1
            number, is_logged = sum(self._totals.values()), self._take_log_line()
            make_evidence = make_evidence if self._evidence_left else None
            self._evidence_left -= make_evidence is not None
        if is_logged:
            logger.error("worker %d: cache fault %d, %s: %s", worker_id, number, fault.kind, text)
        evidence, now = make_evidence() if make_evidence else None, datetime.now(timezone.utc)
        entry = Entry(number, now, worker_id, mode, config.model, fault.kind, text, cache_fault, evidence)
        with self._lock:
            (self._first if evidence or number <= NUM_FIRST_KEPT else self._latest).append(entry)

    def totals(self) -> dict[str, int]:
        with self._lock:
            return dict(self._totals)

    def entries(self) -> list[Entry]:
        """The first, those with evidence and the latest, in order."""
        with self._lock:
            return sorted([*self._first, *self._latest], key=lambda entry: entry.number)

    def _take_log_line(self) -> bool:
        """After a burst, one line is earned in each interval. The faults' numbers show how many were left out."""
        now = self._clock()
        earned, self._lines_counted_s = (now - self._lines_counted_s) / LOG_INTERVAL_S, now
        self._lines_left = min(self._lines_left + earned, LOG_BURST)
        has_line = self._lines_left >= 1
        self._lines_left -= has_line
        return has_line
