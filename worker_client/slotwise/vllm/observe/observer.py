"""Observing one worker from inside its own thread. Nothing here waits, and nothing raises."""

import atexit
import os
from contextlib import suppress
from typing import Any

from slotwise.client.call import Endpoint, endpoint_at
from slotwise.client.timer import microseconds
from slotwise.planner.errors import ConfigError
from slotwise.vllm.adapter.hooks import rank_and_model, worker_runner
from slotwise.vllm.adapter.outputs import block_copies, by_request
from slotwise.vllm.adapter.releases import explain
from slotwise.vllm.adapter.results import has_async_drafts, is_output_rank
from slotwise.vllm.adapter.runners import UnknownEngineError, is_first_rank
from slotwise.vllm.adapter.warm_up import measured_warm_up
from slotwise.vllm.observe.drafts import AsyncDrafts
from slotwise.vllm.observe.engines import Engine, recognise
from slotwise.vllm.observe.log import logger
from slotwise.vllm.observe.notice import Notice, unobserved
from slotwise.vllm.observe.probes import Probe
from slotwise.vllm.observe.reporter import Report, Reporter
from slotwise.vllm.observe.requests import Requests
from slotwise.vllm.observe.restarts import with_own_copies
from slotwise.vllm.observe.sampler import NOT_COMPARING, Sampler, read_interval
from slotwise.vllm.observe.timing import timer_for
from slotwise.wire.observed import Note

_ARRIVALS = Note._fields.index("arrivals") - 1  # Among the fields that `Requests` gives.


class Observer:
    def __init__(self, target: str, worker: Any) -> None:
        self._session: _Session | None = None
        self._notice: Notice | None = None
        try:
            self._endpoint = endpoint_at(target)
        except ConfigError as error:
            logger.warning("Slotwise is not observing this engine: %s", error)
            return
        rank, self._model = rank_and_model(worker)
        is_reporting = rank == 0  # Until the ranks are understood.
        try:
            # Under async drafts the counts need each step's result, which an earlier pipeline stage never has.
            needs_results = has_async_drafts(worker)
            is_reporting = is_output_rank(worker) if needs_results else is_first_rank(worker)
            if is_reporting:
                self._session = _Session(self._endpoint, worker)
                atexit.register(self._session.stop, wait=True)
            else:
                rank_name = "first rank of the last pipeline stage" if needs_results else "first rank"
                logger.info("Slotwise observes this engine through its %s, which has the same steps", rank_name)
        except UnknownEngineError as error:
            logger.warning("Slotwise is not observing this engine: %s", explain(error))
            self._tell("unsupported", error)
        except Exception as error:
            logger.exception("Slotwise is not observing this engine, as it cannot read its config: %s", explain(error))
            if is_reporting:
                self._tell("config", error)

    def before_step(self, scheduler_output: Any) -> None:
        """Before, because runners change the output's lists."""
        if session := self._session:
            try:
                session.before_step(scheduler_output)
            except Exception as error:
                logger.exception("Slotwise has stopped observing this engine: %s", explain(error))
                self.close(wait=False)
                self._tell("step", error)

    def after_step(self) -> None:
        """Once all of the step's work is queued."""
        if session := self._session:
            session.after_step()

    def close(self, wait: bool = True) -> None:
        session, self._session = self._session, None
        if session:
            session.stop(wait)
        if self._notice:
            self._notice.stop()

    def _tell(self, reason: str, error: Exception) -> None:
        with suppress(RuntimeError):  # No thread could be started.
            self._notice = Notice(self._endpoint, unobserved(reason, explain(error), self._model))


class _Session:
    def __init__(self, endpoint: Endpoint, worker: Any) -> None:
        engine = recognise(worker)
        self._config, self._is_ours = engine.config, engine.name.startswith("slotwise.")
        self._requests = Requests(engine.kept_groups)
        self._number = self._epoch = 0
        # A step is held until the next, since an engine may pick its shapes after `execute_model`.
        self._running: tuple[int, bytes, tuple[Any, ...], Any, dict[int, Any]] | None = None
        self._pid = os.getpid()
        self._probe = Probe() if engine.probe is None else engine.probe()
        self._sampler, self._timer = _sampler_for(engine), timer_for(worker)
        warm_up = measured_warm_up(worker_runner(worker))
        self._warm_up, self._warm_up_epoch = warm_up and (microseconds(warm_up[0]), warm_up[1]), -1
        # The reporter comes last, so that a failure here leaves no thread behind.
        self._drafts = AsyncDrafts(worker, self._report) if has_async_drafts(worker) else None
        self._reporter: Reporter = Reporter(endpoint, engine.config)
        self._send = self._drafts.finish_step if self._drafts else self._report
        logger.info("Slotwise is observing %s, and reports to %s", engine.name, endpoint.target)
        for gap in engine.gaps:
            logger.warning("Slotwise does not model %s", gap)
        if engine.unguarded:
            logger.warning("Slotwise does not check the blocks of KV groups %s across steps", engine.unguarded)

    def before_step(self, output: Any) -> None:
        self._finish_step()
        number, reporter, drafts = self._number, self._reporter, self._drafts
        self._number, is_away = number + 1, reporter.is_away
        if not is_away and self._epoch <= reporter.broken_epoch:
            self._epoch += 1
            self._requests.forget_what_was_sent()
        int32s, fields = self._requests.take(output)
        if drafts:
            drafts.start_step(output)
        if is_away:
            reporter.drop(self._epoch)
            if drafts:
                drafts.finish_step(None)
            return
        copies = [(int(source), int(destination)) for source, destination in block_copies(output)]
        self._running = self._epoch, int32s, (number, *fields), copies, self._requests.brought_back
        if by_request(output)[0]:
            self._probe.start(output)
            if self._sampler:
                self._sampler.start(number, output, int32s, bool(fields[_ARRIVALS]))
            self._timer.start()
        else:  # The last step before an engine idles.
            self._finish_step()

    def after_step(self) -> None:
        self._timer.stop(self._number - 1)

    def stop(self, wait: bool) -> None:
        if os.getpid() == self._pid:  # A forked child has the locks, but not the threads that may hold them.
            self._finish_step()
            if self._drafts:
                self._drafts.close()
            self._reporter.stop(wait)

    def _finish_step(self) -> None:
        if self._running:
            (epoch, int32s, fields, copies, brought_back), self._running = self._running, None
            executed, prefills, is_planned = self._probe.finish()
            is_sampled, samples, arrays = self._sampler.finish() if self._sampler else (False, [], b"")
            times = [(at, microseconds(device), microseconds(host)) for at, device, host in self._timer.finished()]
            warm_up, self._warm_up_epoch = self._warm_up if epoch != self._warm_up_epoch else None, epoch
            rest = times, copies, prefills, is_sampled, samples, is_planned or self._is_ours, warm_up
            note = Note._make((*fields, executed, *rest))
            self._send(Report(epoch, int32s + arrays, note, brought_back))

    def _report(self, report: Report) -> None:
        """By now the step's counts are the true ones."""
        self._reporter.add(with_own_copies(report, self._config) if report.brought_back else report)


def _sampler_for(engine: Engine) -> Sampler | None:
    if engine.sampling is None:
        logger.warning("%s: it cannot tell what they should hold in this runner or setup", NOT_COMPARING)
        return None
    if not (interval := read_interval()):
        return None
    if engine.uncompared:
        logger.warning("Slotwise does not compare the slots and tables of KV groups %s", engine.uncompared)
    return Sampler(engine.config, engine.sampling, interval)
