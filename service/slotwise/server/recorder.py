"""`serve --record`: each worker's steps become recordings, of which any one replays alone."""

import io
import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client.core import Metric
from pydantic_core import to_json

from slotwise.planner.config import Config
from slotwise.planner.core import Pipeline
from slotwise.planner.errors import ConfigError
from slotwise.planner.requests.snapshot import Snapshot, take_snapshot
from slotwise.planner.requests.snapshot_json import state_to_dict
from slotwise.planner.step import Step
from slotwise.server.claims import PARSING, Claims
from slotwise.server.logs import LogFormat
from slotwise.server.memory import Memory
from slotwise.server.metrics import counter
from slotwise.server.record_folder import RecordFolder, lock_folder
from slotwise.server.side_process import SideProcess
from slotwise.wire.json_steps import StepReader, header_line
from slotwise.wire.plain import parse_json

logger = logging.getLogger(__name__)

MAX_BACKLOG = 8192
_RETRY_S = 1


class Recorder(SideProcess):
    """A step's outcome is the JSON of its further keys: what an engine says it ran, and any times."""

    def __init__(self, path: Path, max_bytes: int, memory: Memory, log_format: LogFormat) -> None:
        self._path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._held = lock_folder(path)
        except BlockingIOError:
            raise ConfigError(f"another sidecar records to {path}; give each its own folder", "--record") from None
        except OSError as error:
            raise ConfigError(f"cannot write to {path}: {error.strerror}", "--record") from None
        make_follower = partial(_Follower, RecordFolder(path, max_bytes), memory)
        super().__init__("recorder", make_follower, MAX_BACKLOG, memory, log_format)

    def revive(self) -> None:
        """Also lock the folder again, if it has been cleared away with its lock."""
        super().revive()
        if not os.fstat(self._held.fileno()).st_nlink:
            try:
                self._held = lock_folder(self._path)
            except BlockingIOError:
                logger.error("another sidecar now records to %s too, and each may delete the other's files", self._path)
                self._held = io.FileIO(os.devnull)
            except OSError as error:
                logger.debug("%s cannot be locked yet: %s", self._path, error)

    def collect(self) -> Iterator[Metric]:
        written, failed, skipped = self.results
        totals = {"written": written, "dropped": failed + skipped}
        yield counter("recorded_steps", "Steps, by whether a recording has them.", "result", totals)


class _Follower:
    """It plans every step again, so that it has the state with which each file must begin."""

    def __init__(
        self, folder: RecordFolder, memory: Memory, worker_id: int, config: Config, snapshot: Snapshot | None
    ) -> None:
        self._folder = folder
        self._worker_id = worker_id
        self._pipeline = Pipeline(config)
        self._claims = Claims(memory, self._pipeline)
        if snapshot is not None:
            self._pipeline.restore(bytes(snapshot))
        self._steps = StepReader(self._pipeline.layout, snapshot)
        self._file: Path | None = None
        self._prompts: dict[str, int] = {}  # As last given.
        self._warm_up: object = None
        self._failed_at: float | None = None

    def take(self, step: bytes, outcome: bytes) -> bool:
        _, fields = self._steps.read(step)
        for req_id in fields["finished"]:
            self._prompts.pop(req_id, None)
        for request in fields["requests"]:
            self._shorten(request)
        is_written = self._write(fields | parse_json(outcome or b"{}"))
        delta = self._pipeline.resolve(Step.from_dict(fields))
        self._claims.planning(lambda: self._pipeline.plan(delta, despite_faults=True))
        self._claims.release()
        return is_written

    def close(self) -> None:
        self._claims.release()
        if self._file:
            self._folder.close(self._file)

    def _write(self, fields: dict[str, Any]) -> bool:
        if self._failed_at is not None and time.monotonic() < self._failed_at + _RETRY_S:
            return False
        # A file needs the warm-up only once.
        is_known, self._warm_up = fields.get("warm_up") == self._warm_up, fields.get("warm_up")
        line = to_json(fields, exclude={"warm_up"} if is_known else None) + b"\n"
        try:
            if self._file is None or not self._folder.append(self._file, line):
                self._file = self._folder.create(self._worker_id, self._header() + to_json(fields) + b"\n")
        except OSError as error:
            if self._failed_at is None:
                logger.warning("worker %d: steps are not being recorded: %s", self._worker_id, error.strerror or error)
            self._file, self._failed_at = None, time.monotonic()
            return False
        if self._failed_at is not None:
            logger.info("worker %d: steps are being recorded again", self._worker_id)
            self._failed_at = None
        return True

    def _header(self) -> bytes:
        config, state = self._pipeline.config, self._pipeline.state
        self._claims.add(PARSING * 4 * int(state.arrays.num_blocks.sum(where=state.arrays.tracked)), "a header")
        return header_line(config, state_to_dict(Snapshot(config, take_snapshot(state))) if state.num_steps else None)

    def _shorten(self, request: dict[str, Any]) -> None:
        """Leave out what a reader would fill in."""
        if not any(request.get("new_block_ids", ())):
            request.pop("new_block_ids", None)
        if self._prompts.get(request["id"]) == request["num_prompt_tokens"]:
            del request["num_prompt_tokens"]
        else:
            self._prompts[request["id"]] = request["num_prompt_tokens"]
        if not request["num_draft_tokens"]:
            del request["num_draft_tokens"]
