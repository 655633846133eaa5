"""Typed errors on the wire."""

from typing import TypeVar

from slotwise.planner.errors import ConfigError, InputError, StepError, WireError
from slotwise.v1 import planner_pb2 as pb

Response = TypeVar("Response", pb.AttachResponse, pb.ObserveResponse)

_KINDS: dict[type[InputError], pb.RefusalKind] = {
    ConfigError: pb.REFUSAL_KIND_CONFIG,
    StepError: pb.REFUSAL_KIND_STEP,
    WireError: pb.REFUSAL_KIND_WIRE,
}
_ERRORS = {kind: error for error, kind in _KINDS.items()}


def to_refusal(error: InputError) -> pb.Refusal:
    kind = next(kind for base, kind in _KINDS.items() if isinstance(error, base))
    return pb.Refusal(kind=kind, problem=error.problem, field=error.field, req_id=error.req_id)


def from_refusal(refusal: pb.Refusal) -> InputError:
    req_id = refusal.req_id if refusal.HasField("req_id") else None
    return _ERRORS.get(refusal.kind, InputError)(refusal.problem, refusal.field or None, req_id)


def unless_refused(response: Response) -> Response:
    if response.HasField("refusal"):
        raise from_refusal(response.refusal)
    return response
