"""What was real in a step, and what was padding. All metrics, pages and tuning start from a step's `StepStats`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slotwise.planner.settings.bucketing import Bucket
from slotwise.planner.shape import BatchPhase, GraphMode, Reason

PHASES = ("decode", "extend", "prefill")
DECODE, EXTEND, PREFILL = range(len(PHASES))
COMPOSITIONS = ("decode_only", "prefill_only", "mixed")
# Where the parts of a plan's packed counts begin. Any counts of padding blocks follow those of the padding tokens.
TOKENS, KV_BLOCKS, PADDING_TOKENS = 0, 3, 6

Dimensions = tuple[int, ...]  # A bucket, or a capture size alone.
Listing = tuple[str, bool, Dimensions]  # The name of a list of warmed shapes, whether a pass missed it, and the shape.


class Counts(NamedTuple):
    """Under PCP, these are for all its ranks together."""

    tokens: tuple[int, ...]  # In the order of PHASES.
    kv_blocks: tuple[int, ...]  # Blocks that attention reads, over all KV groups, in the order of PHASES.
    padding_tokens: tuple[int, ...]  # In the order of `causes`.
    padding_kv_blocks: tuple[int, ...]  # In the order of PHASES. Empty unless the layout pads lists of blocks.
    causes: tuple[str, ...]

    @classmethod
    def unpack(cls, packed: tuple[int, ...], causes: tuple[str, ...]) -> "Counts":
        end = PADDING_TOKENS + len(causes)
        return cls(
            packed[:KV_BLOCKS], packed[KV_BLOCKS:PADDING_TOKENS], packed[PADDING_TOKENS:end], packed[end:], causes
        )

    @property
    def composition(self) -> str | None:
        """None for a step without requests."""
        decodes, extends, prefills = self.tokens
        if decodes:
            return "mixed" if extends or prefills else "decode_only"
        return "prefill_only" if extends or prefills else None

    def to_dict(self) -> dict[str, dict[str, int]]:
        return {
            field: dict(zip(self.causes if field == "padding_tokens" else PHASES, values, strict=True))
            for field, values in zip(self._fields[:-1], self[:-1], strict=True)
            if values
        }


class PassStats(NamedTuple):
    """One forward pass. A batch with its tokens end to end is one row, and under PCP those tokens are one rank's."""

    graph_mode: GraphMode
    reason: Reason | None
    num_reqs: int
    num_tokens: int
    need: Bucket  # The least shape that would do.
    shape: Bucket
    uniform_decode: bool = False
    phase: BatchPhase | None = None  # None for a pass that may hold both.
    num_blocks: int = 0  # Real entries of its block list.
    is_miss: bool = False
    over_budget: bool = False

    @property
    def num_tokens_after_padding(self) -> int:
        return self.shape[0] * self.shape[1]


class Row(NamedTuple):
    req_id: str
    phase: str
    num_tokens: int
    context_len: int


class StepStats(NamedTuple):
    counts: Counts
    passes: Sequence[PassStats]  # In launch order.
    num_swaps: int
    rows: Callable[[], list[list[Row]]]  # Each pass's requests. Few steps are ever asked for them.


def waste(real: int, padding: int) -> float:
    return padding / (real + padding) if padding else 0.0
