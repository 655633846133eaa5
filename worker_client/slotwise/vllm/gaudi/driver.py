"""One step of a driven runner: plan it, move the rows, and hand over the inputs. No error here reaches the engine.

    execute_model              the runner takes the step in; then it is planned, and the rows are put in order
    sample_tokens
      _ensure_decodes_first      nothing is left to do
      _get_prompts_and_decodes   the plan's phases
      _prepare_inputs            the plan's arrays

Without a plan each of these is the runner's own, and `order.py` mends its launch order.
"""

from typing import Any

from slotwise.client.planner import EMBEDDED, Planner, connect
from slotwise.client.timer import StepTimer
from slotwise.planner.errors import StepError
from slotwise.planner.plan import Plan
from slotwise.vllm.adapter.gaudi_inputs import GaudiInputs, read_windows
from slotwise.vllm.adapter.gaudi_rows import GaudiRows
from slotwise.vllm.adapter.gaudi_seam import require_known_seam, uncovered_features, wrap_seam
from slotwise.vllm.adapter.hooks import worker_runner
from slotwise.vllm.adapter.outputs import by_request
from slotwise.vllm.adapter.releases import explain
from slotwise.vllm.adapter.shapes import PlannedInputs
from slotwise.vllm.adapter.warm_up import measured_warm_up
from slotwise.vllm.gaudi.order import make_safe, writers_and_readers
from slotwise.vllm.gaudi.passes import Passes
from slotwise.vllm.gaudi.settings import driving_config
from slotwise.vllm.gaudi.steps import DeviceSteps
from slotwise.vllm.observe.log import logger
from slotwise.vllm.observe.timing import timer_for

_OWN = "The engine prepares %s, in a launch order that Slotwise keeps safe: %s"


class Driver:
    def __init__(self, target: str, worker: Any) -> None:
        """Raises, and leaves the runner as it was, if its seam is not the known one."""
        runner = worker_runner(worker)
        require_known_seam(runner)
        self._rows = GaudiRows(runner)
        self._timer = StepTimer(None) if target == EMBEDDED else timer_for(worker)
        self._said: set[str] = set()
        self.planner: Planner | None = None  # None if the engine prepares every step.
        # Of the step that is running:
        self._output: Any = None
        self._plan: Plan | None = None
        self._phases: Any = None
        self._is_structured = False
        self._discarded: list[int] = []
        try:
            self._connect(target, worker, runner)
        except Exception as error:
            logger.exception(_OWN, "every step", explain(error))
        wrappers: dict[str, Any] = {
            "execute_model": self._execute_model,
            "sample_tokens": self._sample_tokens,
            "_ensure_decodes_first": self._ensure_decodes_first,
            "_get_prompts_and_decodes": self._get_prompts_and_decodes,
            "_prepare_inputs": self._prepare_inputs,
        }
        self._unwrap = wrap_seam(runner, wrappers, lambda: self._plan is not None)

    def close(self) -> None:
        self._unwrap()
        if self.planner:
            self.planner.close()

    def _connect(self, target: str, worker: Any, runner: Any) -> None:
        if features := [*uncovered_features(runner)]:
            logger.warning(_OWN, "every step", f"plans do not cover {', '.join(features)}")
            return
        config, self._steps = driving_config(worker), DeviceSteps(self._rows)
        self._passes = Passes(self._rows, GaudiInputs(runner), read_windows(runner), config.num_blocks)
        self.planner = connect(target, config)
        if warm_up := measured_warm_up(runner):
            self.planner.report_warm_up(*warm_up)
        logger.info("Slotwise drives vllm-gaudi's runner, with plans from %s", target)

    def _execute_model(self, own: Any, scheduler_output: Any, warmup_mode: bool = False) -> Any:
        self._output = self._plan = None
        result = own(scheduler_output, warmup_mode)
        if not warmup_mode:
            self._output = scheduler_output
            try:
                self._start_step()
            except Exception as error:
                self._note_failure(error)
        return result

    def _start_step(self) -> None:
        rows, (scheduled, drafts, _) = self._rows, by_request(self._output)
        # The runner cannot judge drafts in a prefill pass, and would return each as a token.
        if drafts and (early := drafts.keys() & {*rows.in_prompt(), *dict(writers_and_readers(rows, self._output))}):
            self._output = rows.drop_drafts(self._output, early)
            scheduled = by_request(self._output)[0]
        if self.planner is None:
            return
        for timed in self._timer.finished():
            self.planner.report_time(*timed)
        step = self._steps.make(self._output)
        plan = self.planner.plan(step)
        self._steps.commit(step)
        if batches := plan.batches:
            decodes = batches[-1].req_ids if batches[-1].phase == "decode" else []
            prefills = [req_id for batch in batches[: len(batches) - bool(decodes)] for req_id in batch.req_ids]
            for req_id in prefills:
                if scheduled[req_id] == 1:
                    rows.fetch_last_sample(req_id)
            rows.arrange(decodes + prefills)
            self._phases, self._plan = rows.phases(decodes, prefills, scheduled), plan

    def _sample_tokens(self, own: Any, grammar_output: Any) -> Any:
        self._is_structured, self._discarded = grammar_output is not None, []
        if self._plan is not None:  # The runner launches all of a step's passes from here.
            self._timer.start()
        result = own(grammar_output)
        if self._plan is not None:
            self._timer.stop(self._plan.number)
        if self._discarded and not self._rows.is_async:
            try:
                self._rows.take_back_samples(result, self._discarded)
            except Exception as error:
                self._note_failure(error)
        return result

    def _ensure_decodes_first(self, own: Any, scheduler_output: Any) -> None:
        if self._plan is None:
            own(scheduler_output)

    def _get_prompts_and_decodes(self, own: Any, scheduler_output: Any) -> Any:
        if self._plan is not None:
            return self._phases
        phases = own(scheduler_output)
        if scheduler_output is self._output:
            order = [*self._rows.req_ids]
            try:
                return make_safe(self._rows, scheduler_output, phases)
            except Exception as error:
                self._rows.arrange(order)
                self._say_once("order", "Slotwise cannot check a step's launch order: %s", explain(error))
        return phases

    def _prepare_inputs(self, own: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = None
        if self._plan is not None:
            try:
                inputs = self._planned_inputs(self._plan)
            except Exception as error:
                self._note_failure(error)
        if self.planner and scheduler_output is self._output:
            self.planner._count_step(is_prepared=inputs is not None)
        return own(scheduler_output, *args, **kwargs) if inputs is None else inputs

    def _planned_inputs(self, plan: Plan) -> PlannedInputs | None:
        if feature := self._uncovered_feature(plan):
            self._say_once(feature, _OWN, "some steps", f"plans do not cover {feature}")
            return None
        rows = self._rows
        inputs, discarded = self._passes.build(plan, self._output, rows.is_async or self._is_structured)
        if discarded and rows.is_async:
            rows.discard_later(discarded)
        planned = PlannedInputs(inputs)
        self._discarded, planned.plan = discarded, plan
        return planned

    def _uncovered_feature(self, plan: Plan) -> str | None:
        (_, prefills), drafts = self._rows.decodes_and_prefills(self._phases), by_request(self._output)[1]
        if any(map(self._rows.has_media, prefills)):
            return "prompts with images or other media"
        if drafts and self._is_structured:
            return "drafts beside structured output"
        if drafts and self.planner and self.planner.config.contiguous_pa:
            return "drafts under contiguous attention"
        return "drafts in a prefill" if drafts and not drafts.keys().isdisjoint(prefills) else None

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, StepError):
            self._say_once("refused", _OWN, "each step that is refused", f"the first is refused as {error}")
        else:
            self._say_once(type(error).__name__, _OWN, "each step that fails in the plugin", repr(error))
        if self.planner and self._plan is None:
            self._steps.start_afresh()

    def _say_once(self, topic: str, message: str, *args: object) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning(message, *args)
