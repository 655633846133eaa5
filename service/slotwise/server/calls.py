"""The gRPC calls: `Plan`, `Attach` and `Observe`."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import chain
from typing import Any

import grpc

from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError, InputError, SlotwiseError, UnavailableError, WireError
from slotwise.server.attachment import Attachment
from slotwise.server.claims import RECEIVING
from slotwise.server.observation import Observation
from slotwise.server.service import Service
from slotwise.server.shared_memory import make_offer
from slotwise.server.stateless import CALLS_AT_ONCE
from slotwise.server.statuses import grpc_status
from slotwise.server.unobserved import read_unobserved
from slotwise.v1 import planner_pb2 as pb
from slotwise.wire import PROTOCOL_VERSION
from slotwise.wire.refusals import Response, to_refusal

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["PlannerService"].full_name
# A stream that has sent no config by then gives up its place.
OPENING_S = 10
_NOT_OPEN = "must be open at the start of the stream"


class Calls:
    def __init__(self, service: Service, socket_path: str | None) -> None:
        self._service = service
        self._socket_path = socket_path
        self._stateless_calls = threading.Semaphore(CALLS_AT_ONCE)

    def handler(self) -> grpc.GenericRpcHandler:
        """Not the generated one, which would read and parse a `Plan` call before it could be refused."""
        attach = partial(self._stream, pb.AttachResponse, self._attach)
        observe = partial(self._stream, pb.ObserveResponse, self._observe)
        stream = grpc.stream_stream_rpc_method_handler
        methods: dict[str, Any] = {
            "Plan": grpc.stream_unary_rpc_method_handler(self._plan),
            "Attach": stream(attach, pb.AttachRequest.FromString, pb.AttachResponse.SerializeToString),
            "Observe": stream(observe, pb.ObserveRequest.FromString, pb.ObserveResponse.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def _receiving(self, is_standing: bool = False) -> AbstractContextManager[None]:
        return self._service.memory.claim(RECEIVING * self._service.message_limit, "a gRPC message", is_standing)

    def _plan(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        try:
            with self._stateless_calls:
                with self._receiving():
                    request = _first_request(requests, context)
                return self._service.stateless.plan(request, "protobuf")
        except SlotwiseError as error:
            self._service.metrics.add_refusal()
            context.abort_with_status(grpc_status(error))

    def _stream(
        self,
        response: type[Response],
        serve: Callable[[Any, Iterator[Any], grpc.ServicerContext], Iterator[Response]],
        requests: Iterator[Any],
        context: grpc.ServicerContext,
    ) -> Iterator[Response]:
        try:
            with self._service.place():
                with self._receiving(is_standing=True):
                    first = _first_request(requests, context)
                with closing(self._later_requests(requests)) as later:
                    yield from serve(first, later, context)
        except InputError as error:
            self._service.metrics.add_refusal()
            yield response(refusal=to_refusal(error))
        except UnavailableError as error:
            self._service.metrics.add_refusal()
            context.abort_with_status(grpc_status(error))
        except grpc.RpcError:
            return  # The worker has gone.

    def _later_requests(self, requests: Iterator[Any]) -> Generator[Any, None, None]:
        """A worker on shared memory sends none, and so claims nothing."""
        with self._receiving(is_standing=True):
            yield from requests

    def _read_config(self, request: pb.AttachRequest | pb.ObserveRequest) -> Config:
        if not request.HasField("open"):
            raise WireError(_NOT_OPEN, "message")
        opening = request.open
        if opening.protocol_version != PROTOCOL_VERSION:
            problem = f"the worker speaks {opening.protocol_version}, and this sidecar {PROTOCOL_VERSION}"
            raise ConfigError(problem, "protocol_version")
        return self._service.read_config(opening.config_json)

    def _attach(
        self, first: pb.AttachRequest, requests: Iterator[pb.AttachRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.AttachResponse]:
        with self._service.attach(Attachment, self._read_config(first), context.peer()) as attachment:
            yield from self._drive(attachment, first.open, requests, context)

    def _drive(
        self,
        attachment: Attachment,
        opening: pb.Open,
        requests: Iterator[pb.AttachRequest],
        context: grpc.ServicerContext,
    ) -> Iterator[pb.AttachResponse]:
        """One thread serves a worker, on one transport, so no two kernels ever work on its state at once."""
        attachment.alone_since = opening.alone_since if opening.HasField("alone_since") else None
        opened = pb.Opened(warnings=attachment.warnings, protocol_version=PROTOCOL_VERSION)
        offer = make_offer(self._socket_path, attachment) if opening.wants_shared_memory else None
        if offer is None:
            yield pb.AttachResponse(opened=opened)
            for request in requests:
                yield _answer(attachment, request)
                attachment.count_waits((request.waited_us, request.num_late))
                attachment.after_reply()
                attachment.end_message()
            return
        with closing(offer):
            if context.add_callback(offer.interrupt):
                opened.shared_memory.CopyFrom(offer.terms)
                yield pb.AttachResponse(opened=opened)
                if refusal := offer.serve():
                    yield refusal

    def _observe(
        self, first: pb.ObserveRequest, requests: Iterator[pb.ObserveRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.ObserveResponse]:
        if first.HasField("unobserved"):
            with self._service.list_unobserved(read_unobserved(first.unobserved, context.peer())):
                for request in chain([first], requests):
                    if not request.HasField("unobserved"):
                        raise WireError("must be unobserved, as at the start of the stream", "message")
                    yield pb.ObserveResponse(counted=pb.Counted())
            return
        with self._service.attach(Observation, self._read_config(first), context.peer()) as observation:
            yield pb.ObserveResponse(opened=pb.Opened(warnings=observation.warnings, protocol_version=PROTOCOL_VERSION))
            for request in requests:
                if not request.HasField("steps"):
                    raise WireError("must be steps once the stream is open", "message")
                yield observation.respond(request.steps)
                observation.end_message()


def _first_request(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
    deadline = threading.Timer(OPENING_S, context.cancel)
    deadline.start()
    try:
        request = next(requests, None)
    finally:
        deadline.cancel()
    if request is None:
        raise WireError(_NOT_OPEN, "message")
    return request


def _answer(attachment: Attachment, request: pb.AttachRequest) -> pb.AttachResponse:
    kind = request.WhichOneof("message")
    try:
        if kind not in ("step", "snapshot", "feedback"):
            raise WireError("must be a step, a snapshot or feedback once the stream is open", "message")
        payload = getattr(request, kind)  # `ByteSize` would encode the whole message again.
        attachment.claims.for_message(len(payload))
        if kind == "step":
            payload = bytearray(payload)  # Rebound, so that the first copy is freed before planning.
            return attachment.plan(payload)
        return attachment.restore(payload) if kind == "snapshot" else attachment.take_feedback(payload)
    except WireError as error:
        return pb.AttachResponse(refusal=attachment.refuse(error))
