"""`Plan` and `POST /v1/plan`. They run in a process of their own, so that no worker waits for the interpreter."""

import multiprocessing
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Literal

from google.protobuf.message import DecodeError
from prometheus_client.core import CounterMetricFamily, Metric
from pydantic_core import to_json

from slotwise.planner.core import Pipeline
from slotwise.planner.errors import NoRoomError, StepError, UnavailableError, WireError, brief
from slotwise.planner.plan import Plan
from slotwise.planner.step import Step
from slotwise.server.bounded_json import check_size, parse_bounded
from slotwise.server.claims import PARSING, UNPACKING, first_touch_bytes
from slotwise.server.configs import read_config
from slotwise.server.memory import Memory
from slotwise.server.side_process import exit_with_parent
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire.plain import request_to_dict, to_response

Encoding = Literal["json", "protobuf"]

MAX_PLAN_BYTES = 2**23  # Packed. The server's own process has to copy the answer.
CALLS_AT_ONCE = 4  # On each listener. The others wait before their bodies are read.
_STARTING_BYTES = 2**27
_ENCODING = 24  # Bytes of memory for each byte of a plan that is encoded.
_IDLE_S = 60


class StatelessPlanner:
    """The process starts at the first call, and gives its memory back once calls have stopped."""

    def __init__(self, memory: Memory, max_worker_bytes: int) -> None:
        self._memory, self._max_worker_bytes = memory, max_worker_bytes
        self._turn, self._num_planned = threading.Lock(), 0
        self._pool: ProcessPoolExecutor | None = None
        self._idling = threading.Timer(_IDLE_S, self.stop)

    def plan(self, request: bytes, encoding: Encoding) -> bytes:
        check_size(request, "body" if encoding == "json" else "PlanRequest")
        with self._turn:
            self._idling.cancel()
            try:
                answer = (self._pool or self._start()).submit(_answer, request, encoding).result()
                self._num_planned += 1
                return answer
            except BrokenExecutor:
                self._pool = None
                raise UnavailableError("the process that plans stateless calls has died; call again") from None
            finally:
                self._idling = threading.Timer(_IDLE_S, self.stop)
                self._idling.daemon = True
                self._idling.start()

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("slotwise_stateless_plans", "Stateless calls that got a plan.", self._num_planned)

    def stop(self) -> None:
        with self._turn:
            if self._pool:
                self._pool.shutdown()
            self._pool = None

    def _start(self) -> ProcessPoolExecutor:
        with self._memory.claim(_STARTING_BYTES, "the process for stateless calls"):
            arguments = self._memory, self._max_worker_bytes
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin, arguments)
            self._pool.submit(_answer, b'{"config": {"num_blocks": 1, "max_num_seqs": 1}}', "json").exception()
        return self._pool


class _Child:
    """What the process was started with."""

    memory: Memory
    max_worker_bytes: int


def _begin(memory: Memory, max_worker_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()
    memory.join("stateless planner")
    _Child.memory, _Child.max_worker_bytes = memory, max_worker_bytes


def _answer(request: bytes, encoding: Encoding) -> bytes:
    memory = _Child.memory
    with memory.claim(PARSING * len(request), f"a call of {len(request)} bytes"):
        body = parse_bounded(request, "body") if encoding == "json" else request_to_dict(_parse(request))
        if not isinstance(body, dict):
            raise StepError(f"must be an object with config and requests, not {brief(body)}", "body")
        config = read_config(body.pop("config", None), memory, _Child.max_worker_bytes)
        step = Step.from_dict(body)
    planning = first_touch_bytes(config, len(step.req_ids)) + UNPACKING * len(request) + 3 * MAX_PLAN_BYTES
    with memory.claim(planning, "planning a call"):
        plan = _plan(Pipeline(config), step)
    with memory.claim(_ENCODING * len(plan._data), f"a plan of {len(plan._data)} bytes"):
        return to_json(plan.to_dict()) if encoding == "json" else to_response(plan).SerializeToString()


def _plan(pipeline: Pipeline, step: Step) -> Plan:
    pipeline.set_room(MAX_PLAN_BYTES)
    try:
        return pipeline.plan(pipeline.resolve(step))
    except NoRoomError as error:
        raise StepError(f"{error.problem}, above the limit of {MAX_PLAN_BYTES} for one call", error.field) from None


def _parse(request: bytes) -> pb.PlanRequest:
    try:
        return pb.PlanRequest.FromString(request)
    except DecodeError:
        raise WireError("is garbled", "PlanRequest") from None
