"""What gRPC and HTTP share: the attached workers, stateless planning and readiness."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from slotwise.planner.config import Config
from slotwise.planner.errors import StepError, UnavailableError, brief
from slotwise.planner.outline import outline_of
from slotwise.planner.plan import Plan
from slotwise.planner.stateless import plan_once
from slotwise.planner.step import Step
from slotwise.server.attachment import Attachment
from slotwise.server.debug import Debug
from slotwise.server.live_verifier import LiveVerifier
from slotwise.server.metrics import Metrics

logger = logging.getLogger(__name__)

_SETTLE_S = 1


class Service:
    def __init__(self, max_workers: int, verifier: LiveVerifier | None) -> None:
        self.max_workers = max_workers
        self.verifier = verifier
        self.metrics = Metrics()
        self.debug = Debug()
        self.ready = False
        self._lock = threading.Lock()
        self._places = threading.Semaphore(max_workers)
        self._worker_ids = itertools.count(1)
        self._attachments: dict[int, Attachment] = {}

    def require_ready(self) -> None:
        if not self.ready:
            raise UnavailableError("not ready: compiling kernels, or shutting down")

    def plan_once(self, body: object) -> Plan:
        """Plan a step in its JSON form that also carries `config`."""
        started = time.perf_counter()
        if not isinstance(body, dict):
            raise StepError(f"must be an object with config and requests, not {brief(body)}", "body")
        config = Config.from_dict(body.get("config"))
        plan = plan_once(config, Step.from_dict({key: value for key, value in body.items() if key != "config"}))
        self.metrics.add_step(config, None, outline_of(plan, config), time.perf_counter() - started)
        return plan

    @contextmanager
    def place(self) -> Iterator[None]:
        """A stream holds a thread from its start, so it takes a worker's place even before it sends its config."""
        if not self._places.acquire(blocking=False):
            raise UnavailableError(f"full: {self.max_workers} workers are attached; raise --max-workers")
        try:
            yield
        finally:
            self._places.release()

    @contextmanager
    def attach(self, config: Config, peer: str) -> Iterator[Attachment]:
        with self._lock:
            worker_id = next(self._worker_ids)
            feed = self.verifier.feed(worker_id, config) if self.verifier else None
            attachment = self._attachments[worker_id] = Attachment(
                worker_id, peer, config, self.metrics, self.debug, feed
            )
            self.metrics.num_workers = len(self._attachments)
        logger.info("worker %d attached: profile %s, model %r", worker_id, config.profile, config.model)
        for warning in attachment.warnings:
            logger.warning("worker %d: %s", worker_id, warning)
        try:
            yield attachment
        finally:
            attachment.close()
            with self._lock:
                del self._attachments[worker_id]
                self.metrics.num_workers = len(self._attachments)
            logger.info("worker %d left after %d steps", worker_id, attachment.num_steps)

    def settled_workers(self) -> list[Attachment]:
        """The attached workers, once every plan that they have been sent so far is counted."""
        with self._lock:
            answered = {attachment: attachment.num_answered[0] for attachment in self._attachments.values()}
        deadline = time.monotonic() + _SETTLE_S
        while any(each.num_counted < count for each, count in answered.items()) and time.monotonic() < deadline:
            time.sleep(0.001)
        return list(answered)
