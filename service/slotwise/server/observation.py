"""One engine that is observed: its steps are planned as any worker's are, and counted by what it really ran."""

import logging

from pydantic import ValidationError

from slotwise.planner.config import Config
from slotwise.planner.errors import InputError, WireError, first_problem
from slotwise.planner.step import Step
from slotwise.server.bounded_json import parse_bounded
from slotwise.server.workers import Sinks, Worker
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.observed import Note, StepFollower, read_int32s, read_notes

logger = logging.getLogger(__name__)


class Observation(Worker):
    mode = "observe"

    def __init__(self, worker_id: int, peer: str, config: Config, sinks: Sinks) -> None:
        super().__init__(worker_id, peer, config, sinks)
        self._steps = StepFollower(len(config.kv_groups))
        self._has_mismatched = False
        self._must_restart = False

    def respond(self, message: pb.ObservedSteps) -> pb.ObserveResponse:
        metrics, num_steps, num_counted = self._sinks.metrics, 0, 0
        metrics.add_observed("dropped", message.num_dropped)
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
        except InputError as error:
            if self.last_refusal is None:
                logger.warning("worker %d: an observed step was refused: %s", self.worker_id, error)
            self._must_restart = True
            return pb.ObserveResponse(refusal=self.refuse(error))
        finally:
            metrics.add_observed("counted", num_counted)
            metrics.add_observed("refused", num_steps - num_counted)
        return pb.ObserveResponse(counted=pb.Counted())

    def _restart(self) -> None:
        self.pipeline.forget_requests()
        self._steps, self._must_restart = StepFollower(len(self.config.kv_groups)), False
        if self.num_steps:
            self._sinks.metrics.add_resync(0)
            if self._recording:
                self._recording.restart(None)

    def _take(self, note: Note, step: Step) -> None:
        layout = self.pipeline.layout
        try:
            executed = layout.executed_passes.validate_python(note.executed)
        except ValidationError as error:
            raise WireError(first_problem(error)[0], "notes_json") from None
        delta = self.pipeline.resolve(step)
        expected = self.pipeline.plan(delta).stats()
        stats, is_match = layout.as_executed(expected, executed)
        executed_json = layout.executed_passes.dump_json(executed) if executed and self._recording else b""
        self._count(note.number, delta, stats, None, executed_json)
        if not is_match:
            self._sinks.metrics.add_mismatch()
            if not self._has_mismatched:
                self._has_mismatched = True
                message = "worker %d: step %d ran %s, where %s was expected; later mismatches are only counted"
                logger.warning(message, self.worker_id, note.number, executed[:4], expected.passes[:4])
