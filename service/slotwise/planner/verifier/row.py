"""A scheduled request, as the verifier sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.settings.kv_group import KVGroup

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
        self.write_floor: int | None = request.get("write_floor")  # Only a `Verifier` knows it.
        known = self.prompt + (request.get("num_output_tokens") or 0)
        self.discard = self.sent + self.scheduled < known
        caught_up = self.sent >= self.prompt and self.sent + 1 >= known
        self.phase = "decode" if caught_up else "extend" if self.sent else "prefill"
        self.fits_decode_pass: bool = first >= self.prompt and self.scheduled == 1 + self.drafts


def tokens_per_block(config: Config, group: int) -> int:
    """The positions that one column of a table stands for, on all ranks together."""
    kv_group = config.kv_groups[group]
    is_sharded = kv_group.sharded and not kv_group.recurrent
    return kv_group.block_size * (config.pcp_size * config.dcp_size if is_sharded else 1)


def oldest_position(group: KVGroup, position: int) -> int:
    """The first token to which the token at `position` attends."""
    if group.attention_chunk_size:
        return position - position % group.attention_chunk_size
    return max(position - group.sliding_window + 1, 0) if group.sliding_window else 0
