"""`serve --verify`: the verifier follows live steps."""

import logging
from collections.abc import Iterator

from prometheus_client.core import Metric

from slotwise.planner.config import Config
from slotwise.planner.delta import Snapshot
from slotwise.planner.verifier import Verifier
from slotwise.server.logs import LogFormat
from slotwise.server.metrics import counter
from slotwise.server.side_process import SideProcess
from slotwise.wire.packed import unpack_plan
from slotwise.wire.unresolved import StepReader, tables_by_id

logger = logging.getLogger(__name__)

# Steps that may wait for the verifier. Past this they are skipped, and counted.
MAX_BACKLOG = 512


class LiveVerifier(SideProcess):
    """A step's outcome is its packed plan."""

    def __init__(self, log_format: LogFormat = "text") -> None:
        super().__init__("verifier", _Follower, MAX_BACKLOG, log_format)

    def collect(self) -> Iterator[Metric]:
        totals = dict(zip(("passed", "failed", "skipped"), self.results, strict=True))
        yield counter("verified_steps", "Live steps, by the verifier's result.", "result", totals)


class _Follower:
    """The verifier's view of one worker, built only from the bytes that crossed the wire."""

    def __init__(self, worker_id: int, config: Config, snapshot: Snapshot | None) -> None:
        self._worker_id = worker_id
        self._config = config
        self._verifier = Verifier(config)
        self._steps = StepReader(config, snapshot)
        if snapshot is not None:
            fixed_rows = dict(zip(snapshot.req_ids, snapshot.rows.tolist(), strict=True))
            row_order = self._steps.ids_by_row[snapshot.row_order].tolist()
            self._verifier._resume(tables_by_id(snapshot), fixed_rows, row_order)

    def take(self, step: bytes, outcome: bytes) -> bool:
        try:
            number, delta, fields = self._steps.read(step)
            self._verifier.check(fields, unpack_plan(outcome, self._config, number, delta, None))
        except Exception as error:  # A plan that cannot even be read has failed too.
            logger.error("worker %d: a plan failed verification: %r", self._worker_id, error)
            return False
        return True

    def close(self) -> None:
        pass
