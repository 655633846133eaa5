"""`serve --verify`: the verifier follows live steps."""

import logging
from collections.abc import Iterator

from prometheus_client.core import Metric

from slotwise.planner.config import Config
from slotwise.planner.core import read_plan
from slotwise.planner.layouts import layout_of
from slotwise.planner.requests.snapshot import Snapshot
from slotwise.planner.requests.snapshot_json import state_to_dict
from slotwise.planner.verifier import Verifier
from slotwise.server.logs import LogFormat
from slotwise.server.memory import Memory
from slotwise.server.metrics import counter
from slotwise.server.side_process import SideProcess
from slotwise.wire.json_steps import StepReader

logger = logging.getLogger(__name__)

# Steps that may wait for the verifier. Past this they are skipped, and counted.
MAX_BACKLOG = 512


class LiveVerifier(SideProcess):
    """A step's outcome is its packed plan."""

    def __init__(self, memory: Memory, log_format: LogFormat = "text") -> None:
        super().__init__("verifier", _Follower, MAX_BACKLOG, memory, log_format)

    def collect(self) -> Iterator[Metric]:
        totals = dict(zip(("passed", "failed", "skipped"), self.results, strict=True))
        yield counter("verified_steps", "Live steps, by the verifier's result.", "result", totals)


class _Follower:
    """The verifier's view of one worker, built only from the bytes that crossed the wire."""

    def __init__(self, worker_id: int, config: Config, snapshot: Snapshot | None) -> None:
        self._worker_id = worker_id
        self._layout = layout_of(config)
        self._verifier = Verifier(config)
        self._steps = StepReader(self._layout, snapshot)
        if snapshot is not None:
            self._verifier._resume(state_to_dict(snapshot))

    def take(self, step: bytes, outcome: bytes) -> bool:
        try:
            delta, fields = self._steps.read(step)
            self._verifier.check(fields, read_plan(self._layout, delta, bytearray(outcome)))
        except Exception as error:  # A plan that cannot even be read has failed too.
            logger.error("worker %d: a plan failed verification: %r", self._worker_id, error)
            return False
        return True

    def close(self) -> None:
        pass
