"""One engine that is observed: its steps are planned as any worker's are, and counted by what it really ran."""

import logging
from typing import Any

from pydantic import ValidationError

from slotwise.planner.arrays import Int32s
from slotwise.planner.cache_faults import CacheFaultError
from slotwise.planner.config import Config
from slotwise.planner.errors import InputError, WireError, first_problem
from slotwise.planner.plan import Plan
from slotwise.planner.requests.delta import Delta
from slotwise.planner.step import Step
from slotwise.server.bounded_json import parse_bounded
from slotwise.server.claims import PARSING, UNPACKING
from slotwise.server.launch_order import early_readers
from slotwise.server.sampled_arrays import RESULTS, PlannedStep, Result
from slotwise.server.side_process import Feed
from slotwise.server.workers import Sinks, Worker
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.observed import MAX_SAMPLES_IN_FLIGHT, Note, StepFollower, read_int32s, read_notes, read_sample

logger = logging.getLogger(__name__)


class Observation(Worker):
    mode = "observe"

    def __init__(self, worker_id: int, peer: str, config: Config, sinks: Sinks) -> None:
        super().__init__(worker_id, peer, config, sinks)
        self._steps = StepFollower(len(config.kv_groups))
        self._has_mismatched = False
        self._must_restart = False
        self._verifying = Feed(sinks.verifier, worker_id, config) if sinks.verifier else None
        self._awaiting_samples: dict[int, PlannedStep] = {}  # By the engine's number of the step, oldest first.
        self._samples = dict.fromkeys(RESULTS, 0)

    def respond(self, message: pb.ObservedSteps) -> pb.ObserveResponse:
        metrics, num_steps, num_counted = self._sinks.metrics, 0, 0
        metrics.add_observed("dropped", message.num_dropped)
        self.claims.for_message(len(message.int32s) + PARSING // UNPACKING * len(message.notes_json))
        try:
            notes = read_notes(parse_bounded(message.notes_json, "notes_json"))
            num_steps = len(notes)
            int32s = read_int32s(message.int32s)
            if message.restart:
                self._restart()
            if self._must_restart and notes:
                raise WireError("must be set after a refusal", "restart")
            for note in notes:
                step, int32s = self._steps.read(note, int32s)
                self._take(note, step)
                num_counted += 1
                self._sinks.memory.require_room()
                if note.samples:
                    int32s = self._compare_samples(note, int32s)
        except InputError as error:
            if self.last_refusal is None:
                logger.warning("worker %d: an observed step was refused: %s", self.worker_id, error)
            self._must_restart = True
            return pb.ObserveResponse(refusal=self.refuse(error))
        finally:
            metrics.add_observed("counted", num_counted)
            metrics.add_observed("refused", num_steps - num_counted)
        return pb.ObserveResponse(counted=pb.Counted())

    def close(self) -> None:
        if self._verifying:
            self._verifying.close()
        super().close()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"samples": dict(self._samples)}

    def _restart(self) -> None:
        self._awaiting_samples.clear()
        self.pipeline.forget_requests()
        self._steps, self._must_restart = StepFollower(len(self.config.kv_groups)), False
        if self.num_steps:
            self._sinks.metrics.add_resync(0)
            if self._recording:
                self._recording.restart(self.pipeline.state)
            if self._verifying:
                self._verifying.restart(self.pipeline.state)

    def _take(self, note: Note, step: Step) -> None:
        layout = self.pipeline.layout
        try:
            executed = layout.executed_passes.validate_python(note.executed)
        except ValidationError as error:
            raise WireError(first_problem(error)[0], "notes_json") from None
        delta = self.pipeline.resolve(step)
        plan, state = self.claims.planning(lambda: self._plan(delta)), self.pipeline.state
        if note.prefills:
            self.report_faults(early_readers(delta, state, note.prefills))
        if note.is_sampled:
            tables = len(self.config.kv_groups) * delta.num_reqs * int(state.arrays.num_blocks.max())
            with self._sinks.memory.claim(4 * tables, "the tables of a sampled step"):
                self._awaiting_samples[note.number] = PlannedStep(delta, plan, state)
            if len(self._awaiting_samples) > MAX_SAMPLES_IN_FLIGHT:
                del self._awaiting_samples[next(iter(self._awaiting_samples))]
                self._count_sample("skipped")
        expected = plan.stats()
        stats, is_match = layout.as_executed(expected, executed)
        self._count(note.number, stats, None)
        self._timing.take(note.times, note.warm_up)
        self._end_step(note.number, delta, executed)
        if stats.passes:
            self._sinks.metrics.add_prepared(note.is_planned, not note.is_planned)
        if not is_match:
            self._sinks.metrics.add_mismatch()
            if not self._has_mismatched:
                self._has_mismatched = True
                message = "worker %d: step %d ran %s, where %s was expected; later mismatches are only counted"
                logger.warning(message, self.worker_id, note.number, executed[:4], expected.passes[:4])

    def _plan(self, delta: Delta) -> Plan:
        """The engine has run this step whatever is wrong with it, so a fault is reported and the step taken in."""
        try:
            plan = self.pipeline.plan(delta)
        except CacheFaultError as error:
            self.report_faults(error.faults, delta)
            plan = self.pipeline.plan(delta, despite_faults=True)
            if self._verifying:  # The verifier would rightly refuse the step, so it goes on from the state after it.
                self._verifying.restart(self.pipeline.state)
            return plan
        if self._verifying:
            self._verifying.offer(bytes(delta), bytes(plan), self.pipeline.state)
        return plan

    def _compare_samples(self, note: Note, int32s: Int32s) -> Int32s:
        """Returns the int32s that follow the samples' own."""
        for sample in note.samples:
            values, int32s = read_sample(sample, int32s, self.config)
            if planned := self._awaiting_samples.get(sample.number):
                result, faults = planned.compare(sample, values)
                self.report_faults(faults)
                self._count_sample(result)
            else:  # Its step came before a restart.
                self._count_sample("skipped")
        for sample in note.samples:  # The passes of a step come together.
            self._awaiting_samples.pop(sample.number, None)
        return int32s

    def _count_sample(self, result: Result) -> None:
        self._samples[result] += 1
        self._sinks.metrics.add_sample(result)
