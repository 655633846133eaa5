"""`serve --verify`: the verifier follows live steps in a process of its own, so it never holds up a reply."""

from __future__ import annotations

import logging
import multiprocessing
import queue
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from slotwise.planner.config import Config
from slotwise.planner.delta import Snapshot
from slotwise.planner.verifier import Verifier
from slotwise.server.logs import configure_logging
from slotwise.server.metrics import counter
from slotwise.wire.packed import unpack_plan, unpack_step
from slotwise.wire.unresolved import step_to_dict, tables_by_id

if TYPE_CHECKING:
    from slotwise.planner.state import RequestState

logger = logging.getLogger(__name__)

# Steps that may wait for the verifier. Past this they are skipped, and counted.
MAX_BACKLOG = 512
_PASSED, _FAILED = range(2)


class LiveVerifier(Collector):
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork.
        self._inbox: Any = context.Queue()
        self._inbox.cancel_join_thread()
        self._results: Any = context.RawArray("q", 2)  # Only the verifier's process writes these.
        self._lock = threading.Lock()
        self._num_sent = 0
        self._num_skipped = 0
        self._process = context.Process(target=_follow, args=(self._inbox, self._results), daemon=True)

    def start(self) -> None:
        # The child inherits this, so Ctrl-C reaches only the sidecar, which decides when it stops.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._process.start()
        signal.signal(signal.SIGINT, handler)

    def stop(self) -> None:
        self._process.terminate()
        self._process.join()

    def feed(self, worker_id: int, config: Config) -> VerifierFeed:
        return VerifierFeed(self, worker_id, config)

    @property
    def backlog(self) -> int:
        return int(self._num_sent - self._results[_PASSED] - self._results[_FAILED])

    def send(self, worker_id: int, kind: str, *payload: object) -> None:
        with self._lock:
            self._num_sent += kind == "step"
        self._inbox.put((worker_id, kind, payload))

    def skip(self) -> None:
        with self._lock:
            self._num_skipped += 1

    def collect(self) -> Iterator[Metric]:
        totals = {"passed": self._results[_PASSED], "failed": self._results[_FAILED], "skipped": self._num_skipped}
        yield counter("verified_steps", "Live steps, by the verifier's result.", "result", totals)


class VerifierFeed:
    """One worker's steps on their way to the verifier."""

    def __init__(self, verifier: LiveVerifier, worker_id: int, config: Config) -> None:
        self._verifier = verifier
        self._worker_id = worker_id
        self._config = config
        self._in_step = True
        verifier.send(worker_id, "start", config, None)

    def offer(self, step: bytes, plan: bytes, state: RequestState) -> None:
        """`state` is as this step left it."""
        if self._in_step and self._verifier.backlog < MAX_BACKLOG:
            self._verifier.send(self._worker_id, "step", step, plan)
        else:
            self._verifier.skip()
            self.restart(state)

    def restart(self, state: RequestState) -> None:
        """After a gap the verifier needs the whole state. That is costly, so wait until it has room to spare."""
        self._in_step = self._verifier.backlog < MAX_BACKLOG // 2
        if self._in_step:
            self._verifier.send(self._worker_id, "start", self._config, state.snapshot())

    def close(self) -> None:
        self._verifier.send(self._worker_id, "end")


class _Follower:
    """The verifier's view of one worker, built only from the bytes that crossed the wire."""

    def __init__(self, config: Config, snapshot: Snapshot | None) -> None:
        self._config = config
        self._verifier = Verifier(config)
        self._ids_by_row = np.full(config.max_tracked_requests, "", object)
        if snapshot is not None:
            self._ids_by_row[snapshot.rows] = snapshot.req_ids
            fixed_rows = dict(zip(snapshot.req_ids, snapshot.rows.tolist(), strict=True))
            self._verifier._resume(tables_by_id(snapshot), fixed_rows, self._ids_by_row[snapshot.row_order].tolist())

    def check(self, step: bytes, plan: bytes) -> None:
        number, delta = unpack_step(step, self._config, self._ids_by_row)
        fields = step_to_dict(delta, self._ids_by_row)
        for row, req_id in delta.new_req_ids.items():
            self._ids_by_row[row] = req_id
        self._verifier.check(fields, unpack_plan(plan, self._config, number, delta, None))


def _follow(inbox: Any, results: Any) -> None:
    configure_logging()
    sidecar = multiprocessing.parent_process()
    followers: dict[int, _Follower] = {}
    while sidecar and sidecar.is_alive():
        try:
            worker_id, kind, payload = inbox.get(timeout=1)
        except queue.Empty:
            continue
        if kind == "start":
            followers[worker_id] = _Follower(*payload)
        elif kind == "end":
            del followers[worker_id]
        else:
            try:
                followers[worker_id].check(*payload)
            except Exception as error:  # A plan that cannot even be read has failed too.
                results[_FAILED] += 1
                logger.error("worker %d: a plan failed verification: %r", worker_id, error)
            else:
                results[_PASSED] += 1
