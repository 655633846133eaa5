"""Observing one worker from inside its own thread. Nothing here waits, and nothing raises."""

import atexit
import os
from typing import Any

from slotwise.client.call import endpoint_at
from slotwise.planner.errors import SlotwiseError, StepError
from slotwise.planner.roster import Roster
from slotwise.vllm.observe import logger
from slotwise.vllm.observe.engines import UnknownEngineError, is_first_rank, recognise
from slotwise.vllm.observe.probes import Probe
from slotwise.vllm.observe.reporter import Report, Reporter
from slotwise.vllm.observe.requests import Requests
from slotwise.wire.packed import pack_step


class Observer:
    def __init__(self, target: str, worker: Any) -> None:
        self._session: _Session | None = None
        try:
            if is_first_rank(worker):
                self._session = _Session(target, worker)
                atexit.register(self._session.stop, wait=True)
            else:
                logger.info("Slotwise observes this engine through its first rank, which has the same steps")
        except (UnknownEngineError, SlotwiseError) as error:
            logger.warning("Slotwise is not observing this engine: %s", error)
        except Exception:
            logger.exception("Slotwise is not observing this engine, since it cannot read its config")

    def before_step(self, scheduler_output: Any) -> None:
        """Before, because runners change the output's lists."""
        if session := self._session:
            try:
                session.before_step(scheduler_output)
            except Exception:
                logger.exception("Slotwise has stopped observing this engine, since it cannot read its steps")
                self.close(wait=False)

    def close(self, wait: bool = True) -> None:
        session, self._session = self._session, None
        if session:
            session.stop(wait)


class _Session:
    def __init__(self, target: str, worker: Any) -> None:
        endpoint, engine = endpoint_at(target), recognise(worker)
        self._config = engine.config
        self._requests = Requests(engine.kept_groups)
        self._roster = Roster(engine.config)
        self._number = self._epoch = 0
        self._running: tuple[int, bytes] | None = None  # An engine may pick a step's shapes after `execute_model`.
        self._has_refused = False
        self._pid = os.getpid()
        self._probe = Probe() if engine.probe is None else engine.probe()
        self._reporter = Reporter(endpoint, engine.config)
        logger.info("Slotwise is observing %s, and reports to %s", engine.name, target)
        for gap in engine.gaps:
            logger.warning("Slotwise does not model %s", gap)

    def before_step(self, output: Any) -> None:
        self._finish_step()
        number, reporter, requests = self._number, self._reporter, self._requests
        self._number += 1
        requests.update(output)
        if reporter.is_away:
            reporter.drop(self._epoch)
            return
        if self._epoch <= reporter.broken_epoch:
            self._epoch, self._roster = self._epoch + 1, Roster(self._config)
            requests.forget_what_was_sent()
        try:
            delta = self._roster.resolve(requests.to_step(output))
        except StepError as error:
            if not self._has_refused:
                logger.warning("Slotwise drops the steps that it cannot follow, such as this one: %s", error)
            self._has_refused = True
            reporter.drop(self._epoch)
            return
        self._roster.commit(delta)
        self._running = self._epoch, pack_step(number, delta)
        if output.num_scheduled_tokens:
            self._probe.start(output)
        else:  # The last step before an engine idles.
            self._finish_step()

    def stop(self, wait: bool) -> None:
        if os.getpid() == self._pid:  # A forked child has the locks, but not the threads that may hold them.
            self._finish_step()
            self._reporter.stop(wait)

    def _finish_step(self) -> None:
        if self._running:
            (epoch, step), self._running = self._running, None
            self._reporter.add(Report(epoch, step, self._probe.finish()))
