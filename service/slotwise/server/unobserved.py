"""Engines that serve but cannot be observed, as their plugins report them."""

from typing import NamedTuple

from slotwise.v1 import planner_pb2 as pb

# The values of the metric's label. A reason from a newer plugin counts as the last.
REASONS = ("load", "unsupported", "config", "step", "unspecified")
_MAX_DETAIL_LENGTH, _MAX_MODEL_LENGTH = 600, 200
_REASON_NAMES = {pb.UnobservedReason.Value(f"UNOBSERVED_REASON_{name.upper()}"): name for name in REASONS}


class UnobservedEngine(NamedTuple):
    peer: str
    model: str
    reason: str
    detail: str


def read_unobserved(message: pb.Unobserved, peer: str) -> UnobservedEngine:
    reason = _REASON_NAMES.get(message.reason, REASONS[-1])
    return UnobservedEngine(peer, message.model[:_MAX_MODEL_LENGTH], reason, message.detail[:_MAX_DETAIL_LENGTH])
