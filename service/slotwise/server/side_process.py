"""Work on live steps that must never hold up a reply runs in a process of its own, and skips steps if it lags."""

from __future__ import annotations

import logging
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Protocol

from slotwise.planner.config import Config
from slotwise.planner.requests.snapshot import Snapshot, take_snapshot
from slotwise.server.claims import PARSING, UNPACKING, standing_bytes
from slotwise.server.logs import LogFormat, configure_logging
from slotwise.server.memory import Memory, OutOfMemoryError
from slotwise.server.shared_counters import SharedCounters

if TYPE_CHECKING:
    from slotwise.planner.requests.state import RequestState

logger = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 2**26
_PASSED, _FAILED, _SKIPPED, _BYTES = range(4)
# Starting one takes a second of CPU, so a process that keeps dying is not replaced at once.
_REVIVAL_INTERVAL_S = 30
_SPAWN = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork.


class Follower(Protocol):
    """One worker's steps from a snapshot on, as the side process sees them."""

    def take(self, step: bytes, outcome: bytes) -> bool:
        """Whether it succeeded."""
        ...

    def close(self) -> None: ...


MakeFollower = Callable[[int, Config, Snapshot | None], Follower]


class SideProcess:
    def __init__(
        self, name: str, make_follower: MakeFollower, max_backlog: int, memory: Memory, log_format: LogFormat
    ) -> None:
        self._name, self.memory = name, memory
        self._max_backlog = max_backlog
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        counters = SharedCounters(4)
        self._done = counters.values  # Only the side process writes these.
        self._lock = threading.Lock()
        self._num_sent = self._bytes_sent = self._num_skipped = 0
        self._arguments = name, make_follower, counters, memory, log_format
        self._revive_at = 0.0
        self.generation = 0  # A new process knows no worker.

    def start(self) -> None:
        inbox, pipe = _SPAWN.Pipe(duplex=False)
        threading.Thread(target=_pass_on, args=(self._outbox, pipe), daemon=True).start()
        process = _SPAWN.Process(target=_follow, args=(inbox, *self._arguments), daemon=True)
        resource_tracker.ensure_running()  # Starting it would unblock the signals.
        # The child inherits this, so a signal to the whole group reaches only the sidecar, which then drains it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            inbox.close()
        self._process = process

    def revive(self) -> None:
        """Replace a process that has died. The steps that waited for it count as skipped."""
        if self._process.is_alive() or time.monotonic() < self._revive_at:
            return
        self._revive_at = time.monotonic() + _REVIVAL_INTERVAL_S
        logger.error("the %s has died with status %s; starting another", self._name, self._process.exitcode)
        with self._lock:
            self.generation += 1
            self._outbox.put(None)
            self._outbox, num_lost = queue.SimpleQueue(), self.backlog
            self._num_sent -= num_lost
            self._num_skipped += num_lost
            self._bytes_sent = self._done[_BYTES]
        try:
            self.start()
        except (OSError, RuntimeError) as error:
            logger.error("the %s cannot be started: %s", self._name, error)

    def stop(self, drain_s: float = 0) -> None:
        deadline = time.monotonic() + drain_s
        while self.backlog and self._process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._process.kill()
        self._process.join()
        if self.backlog:
            logger.warning("the %s is stopped with %d steps still to do", self._name, self.backlog)
        self._outbox.put(None)

    @property
    def backlog(self) -> int:
        return int(self._num_sent - self._done[_PASSED] - self._done[_FAILED] - self._done[_SKIPPED])

    @property
    def load(self) -> float:
        """At 1, steps are skipped."""
        return max(self.backlog / self._max_backlog, int(self._bytes_sent - self._done[_BYTES]) / MAX_BACKLOG_BYTES)

    @property
    def results(self) -> tuple[int, int, int]:
        """Steps passed, failed and skipped."""
        return self._done[_PASSED], self._done[_FAILED], self._done[_SKIPPED] + self._num_skipped

    def send(self, worker_id: int, kind: str, num_bytes: int, *payload: object) -> None:
        with self._lock:
            self._num_sent += kind == "step"
            self._bytes_sent += num_bytes
            self._outbox.put((worker_id, kind, num_bytes, payload))

    def skip(self) -> None:
        with self._lock:
            self._num_skipped += 1


class Feed:
    """One worker's steps on their way to a side process."""

    def __init__(self, process: SideProcess, worker_id: int, config: Config) -> None:
        self._process = process
        self._worker_id = worker_id
        self._config = config
        self._has_started = False
        self._in_step_with: int | None = None  # The generation of the process that has its state.
        self.restart(None)

    def offer(self, step: bytes, outcome: bytes, state: RequestState) -> None:
        """`state` is as this step left it."""
        if self._in_step_with == self._process.generation and self._process.load < 1:
            self._process.send(self._worker_id, "step", len(step) + len(outcome), step, outcome)
        else:
            self._process.skip()
            self.restart(state)

    def restart(self, state: RequestState | None) -> None:
        """After a gap the follower needs the whole state. That is costly, so wait until it has room to spare."""
        process, self._in_step_with = self._process, None
        if process.load >= 0.5:
            return
        num_block_ids = int(state.arrays.num_blocks.sum(where=state.arrays.tracked)) if state else 0
        with suppress(OutOfMemoryError), process.memory.claim(UNPACKING * 4 * num_block_ids, "a snapshot"):
            generation, snapshot, self._has_started = process.generation, state and take_snapshot(state), True
            process.send(self._worker_id, "start", 2**14 + len(snapshot or b""), self._config, snapshot)
            self._in_step_with = generation

    def close(self) -> None:
        if self._has_started:
            self._process.send(self._worker_id, "end", 0)


def exit_with_parent() -> None:
    """For a child, which must not outlive even a killed sidecar."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _pass_on(outbox: queue.SimpleQueue[object], pipe: Connection) -> None:
    """A full pipe holds up only this thread."""
    with pipe, suppress(OSError):
        for message in iter(outbox.get, None):
            pipe.send(message)


def _follow(
    inbox: Connection,
    name: str,
    make_follower: MakeFollower,
    counters: SharedCounters,
    memory: Memory,
    log_format: LogFormat,
) -> None:
    exit_with_parent()
    memory.join(name)
    configure_logging(log_format)
    followers: dict[int, Follower] = {}
    done = counters.values
    while True:
        try:
            worker_id, kind, num_bytes, payload = inbox.recv()
        except (EOFError, OSError):  # The sidecar has gone.
            return
        done[_BYTES] += num_bytes
        follower, result = followers.pop(worker_id, None), _SKIPPED
        try:
            if follower and kind == "step":
                with memory.claim(PARSING * num_bytes, "a step"):
                    result = _PASSED if follower.take(*payload) else _FAILED
                followers[worker_id] = follower
            elif kind == "start":
                config, snapshot = payload
                with memory.claim(standing_bytes(config) + PARSING * num_bytes, "a worker's state"):
                    followers[worker_id] = make_follower(worker_id, config, snapshot and Snapshot(config, snapshot))
        except OutOfMemoryError as error:
            logger.warning("worker %d: the %s skips its steps: %s", worker_id, name, error)
        except Exception:  # One worker's steps must not cost the others theirs.
            logger.exception("worker %d: the %s cannot follow it, and skips its steps", worker_id, name)
        if follower and followers.get(worker_id) is not follower:
            follower.close()
        done[result] += kind == "step"
