"""What was real in a step, and what was padding."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from slotwise.planner.config import Config

PHASES = ("decode", "extend", "prefill")
DECODE, EXTEND, PREFILL = range(len(PHASES))
COMPOSITIONS = ("decode_only", "prefill_only", "mixed")
FLAT_CAUSES = ("graph", "data_parallel")
ASCEND_CAUSES = (*FLAT_CAUSES, "prefill_alignment", "decode_duplication")
PADDED_CAUSES = ("query_length", "prefill_pad_rows", "decode_pad_rows")
PADDING_CAUSES = ASCEND_CAUSES + PADDED_CAUSES


class FlatCounts(NamedTuple):
    """Under PCP, these are for all its ranks together."""

    tokens: tuple[int, ...]  # In the order of PHASES.
    kv_blocks: tuple[int, ...]  # Blocks that attention reads, over all KV groups, in the order of PHASES.
    padding_tokens: tuple[int, ...]  # In the order of `causes`.

    @property
    def causes(self) -> tuple[str, ...]:
        return ASCEND_CAUSES[: len(self.padding_tokens)]

    @property
    def composition(self) -> str | None:
        return _composition(self)

    def to_dict(self) -> dict[str, dict[str, int]]:
        return _named(self)


class PaddedCounts(NamedTuple):
    """Blocks count as decode in a decode batch, as extend in a prefill batch with context, and else as prefill."""

    tokens: tuple[int, ...]  # In the order of PHASES.
    kv_blocks: tuple[int, ...]  # Real entries of block lists, in the order of PHASES.
    padding_tokens: tuple[int, ...]  # In the order of `causes`.
    padding_kv_blocks: tuple[int, ...]  # In the order of PHASES.

    @property
    def causes(self) -> tuple[str, ...]:
        return PADDED_CAUSES

    @property
    def composition(self) -> str | None:
        return _composition(self)

    def to_dict(self) -> dict[str, dict[str, int]]:
        return _named(self)


Counts = FlatCounts | PaddedCounts


def causes_of(config: Config) -> tuple[str, ...]:
    return PADDED_CAUSES if config.layout == "padded" else ASCEND_CAUSES if config.uses_acl else FLAT_CAUSES


def _composition(counts: Counts) -> str | None:
    """None for a step without requests."""
    decodes, extends, prefills = counts.tokens
    if decodes:
        return "mixed" if extends or prefills else "decode_only"
    return "prefill_only" if extends or prefills else None


def _named(counts: Counts) -> dict[str, dict[str, int]]:
    return {
        field: dict(zip(counts.causes if field == "padding_tokens" else PHASES, values, strict=True))
        for field, values in zip(counts._fields, counts, strict=True)
    }
