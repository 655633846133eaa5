"""The JSON form: read from text, and converted to and from the plain protobuf fields of `Plan`."""

from typing import Any

from google.protobuf.json_format import MessageToDict
from pydantic_core import from_json

from slotwise.planner.errors import StepError, WireError
from slotwise.planner.limits import MAX_BLOCK_COPIES, MAX_NUM_SEQS
from slotwise.planner.plan import Plan
from slotwise.v1 import planner_pb2 as pb


def parse_json(text: str | bytes, field: str | None = None, allow_inf_nan: bool = False) -> Any:
    """Unlike the standard library's, this parser bounds nesting and refuses lone surrogates."""
    try:
        return from_json(text, allow_inf_nan=allow_inf_nan)
    except ValueError as error:
        raise WireError(f"is not valid JSON: {error}", field) from None


def request_to_dict(request: pb.PlanRequest) -> dict[str, Any]:
    """The body that `POST /v1/plan` takes for the same call."""
    if len(request.requests) > MAX_NUM_SEQS:
        raise StepError(f"has {len(request.requests)} entries, above the limit of {MAX_NUM_SEQS}", "requests")
    if len(request.block_copies) > MAX_BLOCK_COPIES:
        problem = f"has {len(request.block_copies)} entries, above the limit of {MAX_BLOCK_COPIES}"
        raise StepError(problem, "block_copies")
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise WireError("has fields that this sidecar does not know", "PlanRequest")
    body = MessageToDict(request, preserving_proto_field_name=True)
    if request.config.null_block == -1:
        body["config"]["null_block"] = None
    for name in ("prompt_buckets", "decode_buckets"):
        if buckets := getattr(request.config, name):
            body["config"][name] = [list(bucket.shape) for bucket in buckets]
    if request.config.HasField("prefill_memory_budget"):  # MessageToDict makes a string of a 64-bit number.
        body["config"]["prefill_memory_budget"] = request.config.prefill_memory_budget
    for each in body.get("requests", ()):
        each.setdefault("id", "")
        each["block_ids"] = [group.get("ids", []) for group in each.get("block_ids", ())]
    if request.block_copies:
        body["block_copies"] = [[each.source, each.destination] for each in request.block_copies]
    return body


def to_response(plan: Plan) -> pb.PlanResponse:
    fields = plan.to_dict()
    fields["swaps"] = [{"rows": rows} for rows in fields["swaps"]]
    for batch in fields["batches"]:
        batch["slot_mapping"] = [{"slots": slots} for slots in batch["slot_mapping"]]
    return pb.PlanResponse(**fields)
