"""True computed and output counts under async scheduling with drafts.

The scheduler makes a step while earlier ones still run, and counts all their drafts as accepted. A request really
goes on from where its last step ended, less the drafts that this step rejected. That holds for any number of steps
in flight. So a step's report waits here until the engine has fetched its result, and that of each step before it.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slotwise.vllm.adapter.outputs import by_request, listed_columns
from slotwise.vllm.adapter.releases import explain
from slotwise.vllm.adapter.results import rejected_drafts, watch_results, when_fetched
from slotwise.vllm.observe.log import logger
from slotwise.vllm.observe.reporter import Report

# Far more than an engine has in flight. With this many waiting, their results are not coming.
MAX_WAITING_STEPS = 256


@dataclass
class _WaitingStep:
    computed: dict[str, int]  # The scheduler's counts, in its order.
    scheduled: dict[str, int]
    num_drafts: dict[str, int]
    forgotten: list[str]  # Requests that finished, or that start afresh in this step.
    rejected: dict[str, int] | None  # None until the result is fetched.
    is_over: bool = False
    report: Report | None = None  # Stays None if the step is dropped. Later steps still build on its counts.


class AsyncDrafts:
    """Steps come from the worker's thread. Results may come from another, so a lock guards the brief bookkeeping."""

    def __init__(self, worker: Any, send: Callable[[Report], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._waiting: deque[_WaitingStep] = deque()
        self._latest: _WaitingStep | None = None
        self._true_ends: dict[str, int] = {}  # Only of requests for which the scheduler's count may be too high.
        self._is_watching = True
        self._unwatch = watch_results(worker, self._take_result)

    def start_step(self, scheduler_output: Any) -> None:
        if len(self._waiting) >= MAX_WAITING_STEPS:
            self._give_up(LookupError(f"the result of a step was not fetched within {MAX_WAITING_STEPS} steps"))
        listed, _, computed, _, arrivals = listed_columns(scheduler_output)
        scheduled, drafts, finished = by_request(scheduler_output)
        num_drafts = dict(zip(drafts, map(len, drafts.values()), strict=True))
        forgotten = [*finished, *map(listed.__getitem__, arrivals)]
        step = _WaitingStep(dict(zip(listed, computed, strict=True)), dict(scheduled), num_drafts, forgotten, None)
        if not num_drafts:
            step.rejected = {}
        with self._lock:
            self._latest = step
            self._waiting.append(step)

    def finish_step(self, report: Report | None) -> None:
        """Ends the step that was started last."""
        if step := self._latest:
            step.report, step.is_over = report, True
            self._send_ready()

    def close(self) -> None:
        """Steps that still wait are sent as if their unknown drafts had been accepted."""
        if self._is_watching:
            self._is_watching = False
            self._unwatch()
        self._send_ready()

    def _take_result(self, result: Any) -> None:
        if (step := self._latest) and step.rejected is None:
            try:
                when_fetched(result, partial(self._take_output, step))
            except Exception as error:
                self._give_up(error)

    def _take_output(self, step: _WaitingStep, output: Any) -> None:
        try:
            step.rejected = rejected_drafts(output, step.num_drafts)
            self._send_ready()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if self._is_watching:
            logger.warning("Slotwise counts rejected drafts in context lengths from now on. %s", explain(error))
            self.close()

    def _send_ready(self) -> None:
        with self._lock:
            waiting = self._waiting
            while waiting and waiting[0].is_over and (waiting[0].rejected is not None or not self._is_watching):
                step = waiting.popleft()
                excess = self._follow(step)
                if step.report:
                    self._send(_lowered(step.report, excess) if any(excess) else step.report)

    def _follow(self, step: _WaitingStep) -> list[int]:
        """By how much each of the step's counts is too high. Notes where its requests truly end."""
        true_ends, rejected, excess = self._true_ends, step.rejected or {}, []
        for req_id in step.forgotten:
            true_ends.pop(req_id, None)
        for req_id, computed in step.computed.items():
            # The scheduler's count is the lower one if it has set the request back, as after a failed KV load.
            start = min(true_ends.pop(req_id, computed), computed)
            excess.append(computed - start)
            if (num_rejected := rejected.get(req_id, 0)) or start < computed:
                true_ends[req_id] = start + step.scheduled[req_id] - num_rejected
        return excess


def _lowered(report: Report, excess: list[int]) -> Report:
    int32s = np.frombuffer(report.int32s, np.int32).copy()
    outputs_and_computed = int32s[: 2 * len(excess)].reshape(2, -1)
    outputs_and_computed -= np.array(excess, np.int32)
    return report._replace(int32s=int32s.tobytes())
