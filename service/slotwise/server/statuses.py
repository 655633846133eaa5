"""The one place where errors become gRPC and HTTP statuses."""

from http import HTTPStatus

import grpc
from fastapi.responses import JSONResponse
from google.protobuf.any_pb2 import Any as AnyMessage
from google.rpc import code_pb2, status_pb2
from grpc_status import rpc_status

from slotwise.planner.cache_faults import CacheFaultError
from slotwise.planner.errors import InputError, SlotwiseError, StepError, WireError
from slotwise.wire.refusals import to_refusal


class BodyTooLargeError(WireError):
    """An HTTP body is past the limit."""


def grpc_status(error: SlotwiseError) -> grpc.Status:
    if isinstance(error, InputError):
        refusal = AnyMessage()
        refusal.Pack(to_refusal(error))
        status = status_pb2.Status(code=code_pb2.INVALID_ARGUMENT, message=str(error), details=[refusal])
    else:
        status = status_pb2.Status(code=code_pb2.UNAVAILABLE, message=str(error))
    rich_status: grpc.Status = rpc_status.to_status(status)
    return rich_status


def http_response(error: SlotwiseError) -> JSONResponse:
    body: dict[str, object] = {"type": type(error).__name__, "message": str(error)}
    status = HTTPStatus.SERVICE_UNAVAILABLE
    if isinstance(error, InputError):
        body |= {"req_id": error.req_id, "field": error.field}
        status = HTTPStatus(413 if isinstance(error, BodyTooLargeError) else 400)
    if isinstance(error, CacheFaultError):  # Callers that know only StepError must still recognise it.
        body |= {"type": StepError.__name__, "faults": [fault._asdict() for fault in error.faults]}
    return JSONResponse({"error": body}, status)
