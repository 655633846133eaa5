"""A second opinion on any plan, in plain loops that share no code with the kernels."""

from slotwise.planner.verifier.history import Verifier
from slotwise.planner.verifier.rules import verify

__all__ = ["Verifier", "verify"]
