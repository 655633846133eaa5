"""A second opinion on any plan, in plain loops that share no code with the kernels."""

from slotwise.planner.verifier.ledger import Ledger
from slotwise.planner.verifier.rules import verify

__all__ = ["Ledger", "verify"]
