"""Work on live steps that must never hold up a reply runs in a process of its own, and skips steps if it lags."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from slotwise.planner.config import Config
from slotwise.planner.delta import Snapshot
from slotwise.server.logs import LogFormat, configure_logging

if TYPE_CHECKING:
    from slotwise.planner.state import RequestState

MAX_BACKLOG_BYTES = 2**26
_PASSED, _FAILED, _BYTES = range(3)


class Follower(Protocol):
    """One worker's steps from a snapshot on, as the side process sees them."""

    def take(self, step: bytes, outcome: bytes) -> bool:
        """Whether it succeeded."""
        ...

    def close(self) -> None: ...


MakeFollower = Callable[[int, Config, Snapshot | None], Follower]


class SideProcess:
    def __init__(self, make_follower: MakeFollower, max_backlog: int, log_format: LogFormat) -> None:
        context = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork.
        self._max_backlog = max_backlog
        self._inbox: Any = context.Queue()
        self._inbox.cancel_join_thread()
        self._done: Any = context.RawArray("q", 3)  # Only the side process writes these.
        self._lock = threading.Lock()
        self._num_sent = self._bytes_sent = self._num_skipped = 0
        arguments = make_follower, self._inbox, self._done, log_format
        self._process = context.Process(target=_follow, args=arguments, daemon=True)

    def start(self) -> None:
        # The child inherits these, so a signal to the whole group reaches only the sidecar, which then drains it.
        handlers = {each: signal.signal(each, signal.SIG_IGN) for each in (signal.SIGINT, signal.SIGTERM)}
        self._process.start()
        for each, handler in handlers.items():
            signal.signal(each, handler)

    def stop(self, drain_s: float = 0) -> None:
        deadline = time.monotonic() + drain_s
        while self.backlog and self._process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._process.kill()
        self._process.join()

    @property
    def backlog(self) -> int:
        return int(self._num_sent - self._done[_PASSED] - self._done[_FAILED])

    @property
    def load(self) -> float:
        """At 1, steps are skipped."""
        return max(self.backlog / self._max_backlog, int(self._bytes_sent - self._done[_BYTES]) / MAX_BACKLOG_BYTES)

    @property
    def results(self) -> tuple[int, int, int]:
        """Steps passed, failed and skipped."""
        return self._done[_PASSED], self._done[_FAILED], self._num_skipped

    def send(self, worker_id: int, kind: str, num_bytes: int, *payload: object) -> None:
        with self._lock:
            self._num_sent += kind == "step"
            self._bytes_sent += num_bytes
        self._inbox.put((worker_id, kind, num_bytes, payload))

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
        self.restart(None)

    def offer(self, step: bytes, outcome: bytes, state: RequestState) -> None:
        """`state` is as this step left it."""
        if self._in_step and self._process.load < 1:
            self._process.send(self._worker_id, "step", len(step) + len(outcome), step, outcome)
        else:
            self._process.skip()
            self.restart(state)

    def restart(self, state: RequestState | None) -> None:
        """After a gap the follower needs the whole state. That is costly, so wait until it has room to spare."""
        self._in_step = self._process.load < 0.5
        if self._in_step:
            snapshot, self._has_started = state and state.snapshot(), True
            num_bytes = 2**14 + (snapshot.block_ids.nbytes if snapshot else 0)
            self._process.send(self._worker_id, "start", num_bytes, self._config, snapshot)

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


def _follow(make_follower: MakeFollower, inbox: Any, done: Any, log_format: LogFormat) -> None:
    exit_with_parent()
    configure_logging(log_format)
    followers: dict[int, Follower] = {}
    while True:
        worker_id, kind, num_bytes, payload = inbox.get()
        done[_BYTES] += num_bytes
        if kind == "step":
            done[_PASSED if followers[worker_id].take(*payload) else _FAILED] += 1
            continue
        if ended := followers.pop(worker_id, None):
            ended.close()
        if kind == "start":
            followers[worker_id] = make_follower(worker_id, *payload)
