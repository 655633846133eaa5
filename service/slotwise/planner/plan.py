"""What a worker gets back: the row order, and the batches to launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from slotwise.planner.errors import StalePlanError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from slotwise.planner.arrays import Bools, Int32s, Int64s, UInt8s
    from slotwise.planner.block_table import BlockTables
    from slotwise.planner.step import GraphMode

PHASES = ("decode", "extend", "prefill")
DECODE, EXTEND, PREFILL = range(len(PHASES))
COMPOSITIONS = ("decode_only", "prefill_only", "mixed")
PADDING_CAUSES = ("graph", "data_parallel")

# Why a batch runs without a graph.
Reason = Literal["graphs_disabled", "above_max_capture_size", "not_uniform_decode", "no_decode_graph", "data_parallel"]
REASONS: tuple[Reason, ...] = get_args(Reason)


class Counts(NamedTuple):
    """What was real in a step, and what was padding."""

    tokens: tuple[int, ...]  # In the order of PHASES.
    kv_blocks: tuple[int, ...]  # Blocks that attention reads, over all KV groups, in the order of PHASES.
    padding_tokens: tuple[int, ...]  # In the order of PADDING_CAUSES.

    @property
    def composition(self) -> str | None:
        """None for a step without requests."""
        decodes, prefills = self.tokens[DECODE], self.tokens[EXTEND] + self.tokens[PREFILL]
        if decodes:
            return "mixed" if prefills else "decode_only"
        return "prefill_only" if prefills else None

    def to_dict(self) -> dict[str, dict[str, int]]:
        return {
            "tokens": dict(zip(PHASES, self.tokens, strict=True)),
            "kv_blocks": dict(zip(PHASES, self.kv_blocks, strict=True)),
            "padding_tokens": dict(zip(PADDING_CAUSES, self.padding_tokens, strict=True)),
        }


@dataclass(eq=False)
class FlatBatch:
    """One forward pass with its tokens end to end. Treat the arrays as read-only.

    `T` is `num_tokens_after_padding`, `R` is `num_reqs_after_padding` and `n` is `num_reqs`.
    """

    _listed_ids: Sequence[str] = field(repr=False)
    _tables: BlockTables | None = field(repr=False)
    graph_mode: GraphMode
    reason: Reason | None  # Set exactly when `graph_mode` is NONE.
    num_tokens: int
    step_indices: Int32s  # [n] Each row's index in the step's list of requests.
    idx_mapping: Int32s  # [n] Each row's fixed row.
    phases: UInt8s  # [n] Indices into PHASES.
    discard_mask: Bools  # [n] The row is in mid-prefill or mid-replay, so its sample is thrown away.
    query_start_loc: Int32s  # [R + 1], padded with `num_tokens`.
    seq_lens: Int32s  # [R], padded with 0.
    positions: Int64s  # [T], padded with 0.
    token_indices: Int64s  # [T] fixed row * max_model_len + position, padded with 0.
    slot_mapping: NDArray[np.signedinteger[Any]]  # [num_kv_groups, T] of `slot_dtype`, padded with -1.
    logits_indices: Int64s  # [n + drafts] Each row's last 1 + drafts tokens.
    target_logits_indices: Int64s  # [drafts] Into `logits_indices`: the entries that judge the drafts.
    bonus_logits_indices: Int64s  # [n] Into `logits_indices`: each row's last entry.

    @cached_property
    def req_ids(self) -> list[str]:
        return [self._listed_ids[index] for index in self.step_indices.tolist()]

    @property
    def num_reqs(self) -> int:
        return len(self.idx_mapping)

    @property
    def num_reqs_after_padding(self) -> int:
        return len(self.seq_lens)

    @property
    def num_tokens_after_padding(self) -> int:
        return len(self.positions)

    @cached_property
    def block_table(self) -> tuple[Int32s, ...]:
        """[R, width] of kernel block ids per KV group, padded with the null block. Ask before the next step."""
        return self._block_tables().gather(self)

    def _block_tables(self) -> BlockTables:
        if self._tables is None:
            raise StalePlanError("this plan is not attached to the blocks of a planner")
        return self._tables

    def to_dict(self) -> dict[str, Any]:
        return {
            "req_ids": self.req_ids,
            "graph_mode": self.graph_mode,
            "reason": self.reason,
            "num_reqs": self.num_reqs,
            "num_reqs_after_padding": self.num_reqs_after_padding,
            "num_tokens": self.num_tokens,
            "num_tokens_after_padding": self.num_tokens_after_padding,
            "step_indices": self.step_indices.tolist(),
            "idx_mapping": self.idx_mapping.tolist(),
            "phases": [PHASES[phase] for phase in self.phases.tolist()],
            "positions": self.positions.tolist(),
            "token_indices": self.token_indices.tolist(),
            "slot_mapping": self.slot_mapping.tolist(),
            "query_start_loc": self.query_start_loc.tolist(),
            "seq_lens": self.seq_lens.tolist(),
            "logits_indices": self.logits_indices.tolist(),
            "target_logits_indices": self.target_logits_indices.tolist(),
            "bonus_logits_indices": self.bonus_logits_indices.tolist(),
            "discard_mask": self.discard_mask.tolist(),
        }


# Any layout's batch.
Batch = FlatBatch


@dataclass(eq=False)
class Plan:
    """The answer to one step."""

    step_indices: Int32s  # [num_reqs] Each row's index in the step's list of requests.
    swaps: Int32s  # [num_swaps, 2] Row exchanges, in turn, that take the condensed batch to `req_ids`.
    region_sizes: Int32s  # [3] or [4] Rows in each region; empty for the orders that have no regions.
    batches: list[Batch]  # In launch order.
    counts: Counts
    _listed_ids: Sequence[str] = field(repr=False)

    @cached_property
    def req_ids(self) -> list[str]:
        """The row order."""
        return [self._listed_ids[index] for index in self.step_indices.tolist()]

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return {
            "req_ids": self.req_ids,
            "swaps": self.swaps.tolist(),
            "region_sizes": self.region_sizes.tolist(),
            "batches": [batch.to_dict() for batch in self.batches],
            "counts": self.counts.to_dict(),
        }
