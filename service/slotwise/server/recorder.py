"""`serve --record`: each worker's steps become recordings, of which any one replays alone."""

import logging
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client.core import Metric
from pydantic_core import to_json

from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError
from slotwise.planner.layouts import layout_of
from slotwise.planner.requests.snapshot import Snapshot
from slotwise.server.logs import LogFormat
from slotwise.server.metrics import counter
from slotwise.server.record_folder import RecordFolder
from slotwise.server.side_process import SideProcess
from slotwise.wire import RECORDING_VERSION
from slotwise.wire.json_steps import StepReader
from slotwise.wire.plain import parse_json

logger = logging.getLogger(__name__)

MAX_BACKLOG = 8192
_RETRY_S = 1


class Recorder(SideProcess):
    """A step's outcome is its row order as int32, then the JSON of any passes that an engine says it ran."""

    def __init__(self, path: Path, max_bytes: int, log_format: LogFormat) -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise ConfigError(f"cannot write to {path}: {error.strerror}", "--record") from None
        super().__init__("recorder", partial(_Follower, RecordFolder(path, max_bytes)), MAX_BACKLOG, log_format)

    def collect(self) -> Iterator[Metric]:
        written, failed, skipped = self.results
        totals = {"written": written, "dropped": failed + skipped}
        yield counter("recorded_steps", "Steps, by whether a recording has them.", "result", totals)


class _Follower:
    def __init__(self, folder: RecordFolder, worker_id: int, config: Config, snapshot: Snapshot | None) -> None:
        self._folder = folder
        self._worker_id = worker_id
        self._header = to_json({"version": RECORDING_VERSION, "config": config.to_dict()}) + b"\n"
        self._steps = StepReader(layout_of(config), snapshot)
        self._tables = snapshot.tables_by_id() if snapshot else {}
        self._file: Path | None = None
        self._prompts: dict[str, int] = {}  # Of the requests that this file has brought in.
        self._failed_at: float | None = None

    def take(self, step: bytes, outcome: bytes) -> bool:
        _, fields = self._steps.read(step)
        requests = fields["requests"]
        self._keep_tables(fields)
        order, executed = outcome[: 4 * len(requests)], outcome[4 * len(requests) :]
        fields |= {"ran": parse_json(executed)} if executed else {}
        if self._failed_at is not None and time.monotonic() < self._failed_at + _RETRY_S:
            return False
        try:
            if self._file is None or not self._folder.append(self._file, self._line(fields)):
                # New requests take rows in the order listed, so a file that starts in mid-run lists them as they sat.
                by_id = {request["id"]: request for request in requests}
                fields["requests"] = [
                    by_id[self._steps.ids_by_row[row]] for row in np.frombuffer(order, np.int32).tolist()
                ]
                self._file, self._prompts = None, {}
                self._file = self._folder.create(self._worker_id, self._header + self._line(fields))
        except OSError as error:
            if self._failed_at is None:
                logger.warning("worker %d: steps are not being recorded: %s", self._worker_id, error.strerror)
            self._file, self._failed_at = None, time.monotonic()
            return False
        if self._failed_at is not None:
            logger.info("worker %d: steps are being recorded again", self._worker_id)
            self._failed_at = None
        return True

    def close(self) -> None:
        if self._file:
            self._folder.close(self._file)

    def _keep_tables(self, fields: dict[str, Any]) -> None:
        for req_id in fields["finished"]:
            del self._tables[req_id]
            self._prompts.pop(req_id, None)
        for request in fields["requests"]:
            if "block_ids" in request:
                self._tables[request["id"]] = request["block_ids"]
            else:
                for table, added in zip(self._tables[request["id"]], request["new_block_ids"], strict=True):
                    table += added

    def _line(self, fields: dict[str, Any]) -> bytes:
        return to_json(fields | {"requests": [*map(self._entry, fields["requests"])]}) + b"\n"

    def _entry(self, request: dict[str, Any]) -> dict[str, Any]:
        """With its whole table if it is new to this file, and without what a reader would fill in."""
        entry, req_id = dict(request), request["id"]
        last_prompt, self._prompts[req_id] = self._prompts.get(req_id), request["num_prompt_tokens"]
        if last_prompt is None:
            entry["block_ids"] = self._tables[req_id]
        if "block_ids" in entry or not any(entry["new_block_ids"]):
            entry.pop("new_block_ids", None)
        if last_prompt == request["num_prompt_tokens"]:
            del entry["num_prompt_tokens"]
        if not entry["num_draft_tokens"]:
            del entry["num_draft_tokens"]
        return entry
