"""Observing one worker from inside its own thread. Nothing here waits, and nothing raises."""

import atexit
import os
from typing import Any

from slotwise.client.call import endpoint_at
from slotwise.planner.errors import SlotwiseError
from slotwise.vllm.observe import logger
from slotwise.vllm.observe.engines import UnknownEngineError, is_first_rank, recognise
from slotwise.vllm.observe.probes import Probe
from slotwise.vllm.observe.reporter import Report, Reporter
from slotwise.vllm.observe.requests import Requests
from slotwise.wire.observed import Note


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
        self._number = self._epoch = 0
        # A step is held until the next, since an engine may pick its shapes after `execute_model`.
        self._running: tuple[int, bytes, tuple[Any, ...]] | None = None
        self._pid = os.getpid()
        self._probe = Probe() if engine.probe is None else engine.probe()
        self._reporter = Reporter(endpoint, engine.config)
        logger.info("Slotwise is observing %s, and reports to %s", engine.name, target)
        for gap in engine.gaps:
            logger.warning("Slotwise does not model %s", gap)

    def before_step(self, output: Any) -> None:
        self._finish_step()
        number, reporter = self._number, self._reporter
        self._number, is_away = number + 1, reporter.is_away
        if not is_away and self._epoch <= reporter.broken_epoch:
            self._epoch += 1
            self._requests.forget_what_was_sent()
        int32s, fields = self._requests.take(output)
        if is_away:
            reporter.drop(self._epoch)
            return
        self._running = self._epoch, int32s, (number, *fields)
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
            (epoch, int32s, fields), self._running = self._running, None
            self._reporter.add(Report(epoch, int32s, Note._make((*fields, self._probe.finish()))))
