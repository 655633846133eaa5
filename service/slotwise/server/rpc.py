"""The gRPC server: `Plan`, `Attach`, health and reflection."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from slotwise.planner.config import Config
from slotwise.planner.errors import ConfigError, InputError, SlotwiseError, UnavailableError, WireError
from slotwise.server.address import split_host_port
from slotwise.server.attachment import Attachment
from slotwise.server.service import Service
from slotwise.server.shared_memory import make_offer, remove_stale_offers
from slotwise.server.statuses import grpc_status
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1 import planner_pb2_grpc
from slotwise.wire import MESSAGE_SIZE_OPTIONS, PROTOCOL_VERSION
from slotwise.wire.plain import parse_json, request_to_dict, to_response
from slotwise.wire.refusals import to_refusal
from slotwise.wire.shared_memory import socket_path

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["PlannerService"].full_name
# Each attached worker holds a thread. These serve the other calls.
_SPARE_THREADS = 16
_GRACE_S = 0.5


class RpcServer:
    def __init__(self, address: str, service: Service) -> None:
        # Without SO_REUSEPORT, a second sidecar on the same port fails instead of taking half the workers.
        options = [*MESSAGE_SIZE_OPTIONS, ("grpc.so_reuseport", 0)]
        self._server = grpc.server(ThreadPoolExecutor(service.max_workers + _SPARE_THREADS), options=options)
        planner_pb2_grpc.add_PlannerServiceServicer_to_server(_Servicer(service, socket_path(address)), self._server)
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server)
        self.address = self._bind(address)

    def start(self) -> None:
        self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(_GRACE_S).wait()

    def _bind(self, address: str) -> str:
        is_unix = address.startswith(("unix:", "unix-abstract:"))
        tcp = None if is_unix else split_host_port(address)
        if not is_unix and not tcp:
            raise ConfigError(f"{address!r} is neither unix:///path nor host:port", "--grpc")
        if path := socket_path(address):
            if _is_listening(path):
                raise UnavailableError(f"cannot listen on {address}: another process is listening there")
            remove_stale_offers(path)
        try:
            bound_port = self._server.add_insecure_port(address)
        except RuntimeError:
            cause = "is its folder missing, or the path too long?" if is_unix else "is the port in use?"
            raise UnavailableError(f"cannot listen on {address}: {cause}") from None
        return f"{tcp[0]}:{bound_port}" if tcp else address


def _is_listening(path: str) -> bool:
    """gRPC would silently replace the socket of a running sidecar."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except OSError:
            return False
    return True


class _Servicer(planner_pb2_grpc.PlannerServiceServicer):
    def __init__(self, service: Service, socket_path: str | None) -> None:
        self._service = service
        self._socket_path = socket_path

    def Plan(self, request: pb.PlanRequest, context: grpc.ServicerContext) -> pb.PlanResponse:
        try:
            return to_response(self._service.plan_once(request_to_dict(request)))
        except SlotwiseError as error:
            self._service.metrics.add_refusal()
            context.abort_with_status(grpc_status(error))

    def Attach(
        self, requests: Iterator[pb.AttachRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.AttachResponse]:
        try:
            with self._service.place():
                opening, config = _read_opening(requests)
                with self._service.attach(config, context.peer()) as attachment:
                    yield from self._serve(attachment, opening, requests, context)
        except InputError as error:
            yield self._refuse(error)
        except UnavailableError as error:
            self._service.metrics.add_refusal()
            context.abort_with_status(grpc_status(error))
        except grpc.RpcError:
            return  # The worker has gone.

    def _serve(
        self,
        attachment: Attachment,
        opening: pb.Open,
        requests: Iterator[pb.AttachRequest],
        context: grpc.ServicerContext,
    ) -> Iterator[pb.AttachResponse]:
        """One thread serves a worker, on one transport, so no two kernels ever work on its state at once."""
        offer = make_offer(self._socket_path, attachment) if opening.wants_shared_memory else None
        if offer is None:
            yield pb.AttachResponse(opened=pb.Opened(warnings=attachment.warnings))
            for request in requests:
                yield self._answer(attachment, request)
                attachment.after_reply()
            return
        with closing(offer):
            if context.add_callback(offer.interrupt):
                yield pb.AttachResponse(opened=pb.Opened(warnings=attachment.warnings, shared_memory=offer.terms))
                if refusal := offer.serve():
                    yield refusal

    def _answer(self, attachment: Attachment, request: pb.AttachRequest) -> pb.AttachResponse:
        kind = request.WhichOneof("message")
        try:
            if kind not in ("step", "snapshot"):
                raise WireError("must be a step or a snapshot once the stream is open", "message")
            answer = attachment.respond(kind == "step", getattr(request, kind))
        except WireError as error:
            return attachment.refuse(error)
        return answer if isinstance(answer, pb.AttachResponse) else pb.AttachResponse(plan=answer.tobytes())

    def _refuse(self, error: InputError) -> pb.AttachResponse:
        self._service.metrics.add_refusal()
        return pb.AttachResponse(refusal=to_refusal(error))


def _read_opening(requests: Iterator[pb.AttachRequest]) -> tuple[pb.Open, Config]:
    request = next(requests, pb.AttachRequest())
    if not request.HasField("open"):
        raise WireError("must be open at the start of the stream", "message")
    if request.open.protocol_version != PROTOCOL_VERSION:
        problem = f"the worker speaks {request.open.protocol_version}, and this sidecar {PROTOCOL_VERSION}"
        raise ConfigError(problem, "protocol_version")
    return request.open, Config.from_dict(parse_json(request.open.config_json, "config_json"))
