"""What gRPC and HTTP share: the attached workers, memory and readiness."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from slotwise.planner.config import Config
from slotwise.planner.errors import UnavailableError
from slotwise.server.bounded_json import parse_bounded
from slotwise.server.claims import PARSING, message_limit, standing_bytes
from slotwise.server.configs import read_config
from slotwise.server.debug import Debug
from slotwise.server.live_verifier import LiveVerifier
from slotwise.server.memory import Memory, OutOfMemoryError, available_bytes
from slotwise.server.metrics import Metrics
from slotwise.server.options import Options
from slotwise.server.recorder import Recorder
from slotwise.server.stateless import StatelessPlanner
from slotwise.server.unobserved import UnobservedEngine
from slotwise.server.workers import Sinks, Worker

logger = logging.getLogger(__name__)

AnyWorker = TypeVar("AnyWorker", bound=Worker)
_SETTLE_S = 1
# Each attached worker holds one of gRPC's threads. These serve the other calls.
_SPARE_THREADS = 16


class Service:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.metrics = Metrics()
        self.memory = memory = Memory(options.max_memory_bytes or available_bytes())
        self.num_threads = options.max_workers + _SPARE_THREADS
        self.message_limit = message_limit(memory, self.num_threads)
        self.stateless = StatelessPlanner(memory, options.max_worker_bytes)
        self.debug = Debug(self.metrics.fleet, self.metrics.faults)
        verifier = LiveVerifier(memory, options.log_format) if options.verify else None
        recorder = (
            Recorder(options.record, options.record_bytes, memory, options.log_format) if options.record else None
        )
        self.side_processes: list[LiveVerifier | Recorder] = [each for each in (verifier, recorder) if each]
        self.ready = False
        self._reading_config = threading.Lock()  # Ranks that attach together then need the memory of one.
        self._sinks = Sinks(self.metrics, memory, verifier, recorder)
        self._lock = threading.Lock()
        self._places = threading.Semaphore(options.max_workers)
        self._worker_ids = itertools.count(1)
        self._workers: dict[int, Worker] = {}
        self._unobserved: list[UnobservedEngine] = []

    def require_ready(self) -> None:
        if not self.ready:
            raise UnavailableError("not ready: compiling kernels, or shutting down")

    def read_config(self, text: str) -> Config:
        with self._reading_config, self.memory.claim(PARSING * len(text), f"a config of {len(text)} bytes"):
            return read_config(parse_bounded(text, "config_json"), self.memory, self.options.max_worker_bytes)

    @contextmanager
    def place(self) -> Iterator[None]:
        """A stream holds a thread from its start, so it takes a worker's place even before it sends its config."""
        if not self._places.acquire(blocking=False):
            raise UnavailableError(f"full: {self.options.max_workers} workers are attached; raise --max-workers")
        try:
            yield
        finally:
            self._places.release()

    @contextmanager
    def attach(self, kind: type[AnyWorker], config: Config, peer: str) -> Iterator[AnyWorker]:
        with (
            self.memory.claim(standing_bytes(config), "one more worker", is_standing=True),
            self._listed(kind, config, peer) as worker,
        ):
            yield worker

    @contextmanager
    def _listed(self, kind: type[AnyWorker], config: Config, peer: str) -> Iterator[AnyWorker]:
        worker_id = next(self._worker_ids)
        worker = kind(worker_id, peer, config, self._sinks)
        with self._changing_workers():
            self._workers[worker_id] = worker
        logger.info(
            "worker %d attached to %s: profile %s, model %r", worker_id, kind.mode, config.profile, config.model
        )
        for warning in worker.warnings:
            logger.warning("worker %d: %s", worker_id, warning)
        try:
            yield worker
        except OutOfMemoryError as error:
            logger.warning("worker %d is cut off: %s", worker_id, error)
            raise
        finally:
            worker.close()
            with self._changing_workers():
                del self._workers[worker_id]
            logger.info("worker %d left after %d steps", worker_id, worker.num_steps)

    @contextmanager
    def list_unobserved(self, engine: UnobservedEngine) -> Iterator[None]:
        with self._changing_workers():
            self._unobserved.append(engine)
        logger.warning("an engine is not observed: reason %s, model %r: %r", engine.reason, engine.model, engine.detail)
        try:
            yield
        finally:
            with self._changing_workers():
                self._unobserved.remove(engine)

    def settled_workers(self) -> list[Worker]:
        """The attached workers, once every plan and fault that they have been sent so far is counted."""
        with self._lock:
            workers = list(self._workers.values())
        answered = {each: each.num_steps for each in workers}
        deadline = time.monotonic() + _SETTLE_S
        while time.monotonic() < deadline and any(
            each.num_counted < count or each.unreported for each, count in answered.items()
        ):
            time.sleep(0.001)
        return workers

    @contextmanager
    def _changing_workers(self) -> Iterator[None]:
        with self._lock:
            yield
            self.metrics.bucket_sets = [
                (each.shapes_hash, each.pipeline.layout.name, each.group.model) for each in self._workers.values()
            ]
            self.metrics.unobserved_reasons = [each.reason for each in self._unobserved]
            self.debug.unobserved = tuple(self._unobserved)
