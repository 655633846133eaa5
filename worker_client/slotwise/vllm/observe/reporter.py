"""Sends an engine's steps to the sidecar in batches, from a thread of its own.

Steps are deltas, so one that is lost spoils those after it. A run of steps that build on each other is an epoch.
Once it is broken, its steps are dropped, and the observer starts the next one afresh.
"""

import json
import threading
from collections import deque
from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

from slotwise.client.call import Call, Endpoint
from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError
from slotwise.planner.limits import INT32_MAX
from slotwise.v1 import planner_pb2 as pb
from slotwise.vllm.adapter.releases import installed_release
from slotwise.vllm.observe.log import logger
from slotwise.vllm.observe.notice import repeat, unobserved
from slotwise.wire import MAX_OBSERVED_STEPS
from slotwise.wire.observed import Note
from slotwise.wire.refusals import from_refusal

BATCH_S = 0.5
_TIMEOUT_S = 5.0
_RETRY_S = 1.0
_LAST_BATCH_S = 1.0
_MAX_WAITING_BYTES = 2**23  # So that a batch's notes stay within the sidecar's limit.
_NUM_USUAL = Note._fields.index("times") + 1


class Report(NamedTuple):
    epoch: int
    int32s: bytes
    note: Note
    brought_back: dict[int, Any]  # As in `Requests`.


def _shortest(note: Note) -> tuple[Any, ...]:
    """Most steps need none of the fields after their times."""
    return note if any(note[_NUM_USUAL:]) else note[:_NUM_USUAL]


class Reporter:
    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        self._endpoint = endpoint
        self._config = config
        # Steps wait for the first attempt to attach. After it fails, none is even packed until one succeeds.
        self.is_away = False
        self.broken_epoch = -1
        self._lock = threading.Lock()
        self._waiting: deque[Report] = deque()
        self._waiting_bytes = self._num_dropped = 0
        self._last_epoch = -1
        self._stopping = threading.Event()
        self._call: Call | None = None
        self._said: set[str] = set()
        self._thread = threading.Thread(target=self._run, name="slotwise-observe", daemon=True)
        self._thread.start()

    def add(self, report: Report) -> None:
        with self._lock:
            has_room = len(self._waiting) < MAX_OBSERVED_STEPS and self._waiting_bytes < _MAX_WAITING_BYTES
            if has_room and report.epoch > self.broken_epoch:
                self._waiting.append(report)
                self._waiting_bytes += len(report.int32s) + sum(map(len, report.note.added))
                return
            self.is_away |= not has_room
        self.drop(report.epoch)

    def drop(self, epoch: int) -> None:
        """The steps that already wait are still good."""
        with self._lock:
            self._num_dropped += 1
            self.broken_epoch = max(self.broken_epoch, epoch)

    def stop(self, wait: bool) -> None:
        self._stopping.set()
        if wait:
            self._thread.join(_LAST_BATCH_S)
            if self._call:
                self._call.close()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._call = Call(self._endpoint, "Observe", _TIMEOUT_S, wait_for_ready=False)
                with closing(self._call) as call:
                    call.open(self._config, _TIMEOUT_S)
                    if "away" in self._said:
                        self._said.remove("away")
                        logger.warning("Slotwise is reporting to the sidecar at %s again", self._endpoint.target)
                    self._report(call)
            except ConfigError as error:
                self._give_up_waiting(self._last_epoch)
                self._say_once("config", "Slotwise is not observing this engine, since the sidecar refuses: %s", error)
                self._tell_of_refusal(error)
                self._stopping.wait(_RETRY_S)
            except Exception as error:
                self._give_up_waiting(self._last_epoch)
                if not self._stopping.is_set():
                    self._say_once("away", "Slotwise drops steps until the sidecar is back: %s", error)
                self._stopping.wait(_RETRY_S)

    def _tell_of_refusal(self, error: ConfigError) -> None:
        """For as long as this sidecar runs. The next one may take the config."""
        detail = f"This sidecar refuses the config of vLLM {installed_release()}: {error}"
        self._call = Call(self._endpoint, "Observe", _TIMEOUT_S, wait_for_ready=False)
        with closing(self._call) as call:
            repeat(call, unobserved("config", detail, self._config.model), self._stopping)

    def _report(self, call: Call) -> None:
        is_last = False
        while not is_last:
            self.is_away = False
            is_last = self._stopping.wait(BATCH_S)
            with self._lock:
                reports, self._waiting, self._waiting_bytes = self._waiting, deque(), 0
            # An idle engine sends empty batches, and so finds a new sidecar before its next step.
            epochs = [[*steps] for _, steps in groupby(reports, lambda report: report.epoch)] or [[]]
            for index, batch in enumerate(epochs):
                try:
                    self._send(call, batch)
                except Exception:
                    with self._lock:
                        self._num_dropped += sum(map(len, epochs[index:]))
                    self._last_epoch = reports[-1].epoch if reports else self._last_epoch
                    raise

    def _send(self, call: Call, batch: list[Report]) -> None:
        epoch, num_dropped = batch[0].epoch if batch else self._last_epoch, min(self._num_dropped, INT32_MAX)
        request = pb.ObserveRequest()  # Filled in place: a part that is passed in would be copied.
        request.steps.restart, request.steps.num_dropped = epoch != self._last_epoch, num_dropped
        request.steps.int32s = b"".join([report.int32s for report in batch])
        request.steps.notes_json = json.dumps([_shortest(report.note) for report in batch], separators=(",", ":"))
        self._last_epoch = epoch
        call.outbox.put(request)
        response = call.receive()
        with self._lock:
            self._num_dropped -= num_dropped
        if response.HasField("refusal"):
            message = "Slotwise's sidecar does not count the steps that it cannot follow, such as this one: %s"
            self._say_once("refused", message, from_refusal(response.refusal))
            self._give_up_waiting(epoch)

    def _give_up_waiting(self, epoch: int) -> None:
        with self._lock:
            self.is_away = True
            self.broken_epoch = max(self.broken_epoch, epoch, *(report.epoch for report in self._waiting))
            self._num_dropped += len(self._waiting)
            self._waiting, self._waiting_bytes = deque(), 0

    def _say_once(self, topic: str, message: str, error: Exception) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning(message, str(error))
