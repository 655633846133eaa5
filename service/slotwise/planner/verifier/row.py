"""A scheduled request, as the verifier sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

PHASES = ("decode", "extend", "prefill")


class Row:
    """One scheduled request, and what follows from its counts."""

    def __init__(self, listed_at: int, request: Mapping[str, Any]) -> None:
        self.listed_at = listed_at
        self.id: str = request["id"]
        self.tables: Sequence[Sequence[int]] = request["block_ids"]
        self.scheduled: int = request["num_scheduled_tokens"]
        self.drafts: int = request.get("num_draft_tokens") or 0
        self.prompt: int = request["num_prompt_tokens"]
        self.sent: int = request["num_computed_tokens"]
        first = self.sent - (request.get("num_rejected_tokens") or 0)
        self.positions = range(first, first + self.scheduled)
        known = self.prompt + (request.get("num_output_tokens") or 0)
        self.discard = self.sent + self.scheduled < known
        caught_up = self.sent >= self.prompt and self.sent + 1 >= known
        self.phase = "decode" if caught_up else "extend" if self.sent else "prefill"
        self.fits_decode_pass: bool = first >= self.prompt and self.scheduled == 1 + self.drafts
