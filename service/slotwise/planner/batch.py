"""One forward pass, in each layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from slotwise.planner.counts import PHASES
from slotwise.planner.errors import StalePlanError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from slotwise.planner.arrays import Bools, Int32s, Int64s, UInt8s
    from slotwise.planner.block_table import BlockTables
    from slotwise.planner.buckets.settings import Bucket
    from slotwise.planner.step import GraphMode

# Why a batch runs without a graph.
Reason = Literal[
    "graphs_disabled",
    "above_max_capture_size",
    "not_uniform_decode",
    "no_decode_graph",
    "data_parallel",
    "context_above_max_capture_size",
    "attention_state",
    "engine_choice",
]
REASONS: tuple[Reason, ...] = get_args(Reason)

# Why a padded batch's shape is not a warmed one.
BucketMiss = Literal["bucketing_disabled", "too_many_rows", "query_too_long", "too_many_blocks", "no_such_combination"]
BUCKET_MISSES: tuple[BucketMiss, ...] = get_args(BucketMiss)

BatchPhase = Literal["prefill", "decode"]
BATCH_PHASES: tuple[BatchPhase, ...] = get_args(BatchPhase)


@dataclass(eq=False)
class _Requests:
    """What a batch has in any layout. `n` is `num_reqs`."""

    _listed_ids: Sequence[str] = field(repr=False)
    graph_mode: GraphMode
    reason: Reason | None  # Set exactly when `graph_mode` is NONE.
    num_tokens: int
    step_indices: Int32s  # [n] Each request's index in the step's list of requests.
    idx_mapping: Int32s  # [n] Each request's fixed row.
    phases: UInt8s  # [n] Indices into PHASES.
    discard_mask: Bools  # [n] The request is in mid-prefill or mid-replay, so its sample is thrown away.

    @cached_property
    def req_ids(self) -> list[str]:
        return [self._listed_ids[index] for index in self.step_indices.tolist()]

    @property
    def num_reqs(self) -> int:
        return len(self.step_indices)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: every array is flat, and `slot_mapping` has one per KV group."""
        values = {"req_ids": self.req_ids, "num_reqs": self.num_reqs}
        for name in (each.name for each in fields(self) if not each.name.startswith("_")):
            value = getattr(self, name)
            if name == "slot_mapping":
                value = [slots.ravel().tolist() for slots in value]
            values[name] = value.ravel().tolist() if isinstance(value, np.ndarray) else value
        return values | {"phases": [PHASES[phase] for phase in self.phases.tolist()]}


@dataclass(eq=False)
class FlatBatch(_Requests):
    """One forward pass with its tokens end to end. Treat the arrays as read-only.

    `T` is `num_tokens_after_padding` and `R` is `num_reqs_after_padding`.
    """

    query_start_loc: Int32s  # [R + 1], padded with `num_tokens`.
    seq_lens: Int32s  # [R], padded with 0.
    positions: Int64s  # [T], padded with 0.
    token_indices: Int64s  # [T] fixed row * max_model_len + position, padded with 0.
    slot_mapping: NDArray[np.signedinteger[Any]]  # [num_kv_groups, T] of `slot_dtype`, padded with -1.
    logits_indices: Int64s  # [n + drafts] Each row's last 1 + drafts tokens.
    target_logits_indices: Int64s  # [drafts] Into `logits_indices`: the entries that judge the drafts.
    bonus_logits_indices: Int64s  # [n] Into `logits_indices`: each row's last entry.
    _tables: BlockTables | None = field(repr=False, kw_only=True)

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

    def _context_lens(self) -> Int32s:
        return self.seq_lens[: self.num_reqs] - np.diff(self.query_start_loc[: self.num_reqs + 1])

    def _block_tables(self) -> BlockTables:
        if self._tables is None:
            raise StalePlanError("this plan is not attached to the blocks of a planner")
        return self._tables

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "num_reqs_after_padding": self.num_reqs_after_padding,
            "num_tokens_after_padding": self.num_tokens_after_padding,
        }


class AttentionBytes(NamedTuple):
    """What one layer's attention allocates in a prefill pass, besides its inputs and outputs."""

    bias: int
    gathered_kv: int  # The context's keys and values, copied out of the cache.
    joined_kv: int  # Their second copy, with the new ones behind them.
    scores: int  # Only in a kernel that is not fused.


@dataclass(eq=False)
class PaddedBatch(_Requests):
    """One forward pass as a rectangle of `b` rows and `Q` tokens. Treat the arrays as read-only.

    Pad values are given for a prefill, then for a decode. Block `num_blocks` is scratch space.
    """

    positions: Int32s  # [b, Q], padded with -1; 0.
    token_indices: Int64s  # [b, Q] fixed row * max_model_len + position, padded with 0.
    token_groups: Int32s  # [b, Q] The request that each token is of, padded with -1.
    slot_mapping: NDArray[np.signedinteger[Any]]  # [1, b, Q] of `slot_dtype`, padded with -1; scratch slots.
    query_lens: Int32s  # [b], or [n] in a merged prefill; padded with 0.
    context_lens: Int32s  # The same.
    block_list: Int32s  # [b * blocks] of context, padded with -1; [blocks], padded with the scratch block.
    block_groups: Int32s  # The request that reads each block; the row. Padded with -1.
    block_usage: Int32s  # The slots that are read of each block, padded with 0; 1.
    logits_indices: Int32s  # Into the flattened tokens: those that need logits; [b], padded with 0.
    target_logits_indices: Int32s  # [drafts] Into `logits_indices`: the entries that judge the drafts.
    bonus_logits_indices: Int32s  # [n] Into `logits_indices`: each request's last entry, or -1 if it has none.
    _: KW_ONLY
    phase: BatchPhase
    need: Bucket  # The least shape that would do.
    shape: Bucket
    contiguous: bool  # Block `x` is at index `x` of `block_list`, so attention may read a slice of the cache.
    bucket_miss: BucketMiss | None
    attention_bytes: AttentionBytes | None  # For a prefill, if the config has `num_kv_heads`.
    over_budget: bool
    _block_size: int = field(repr=False)

    @property
    def num_tokens_after_padding(self) -> int:
        return self.positions.size

    def attention_mask(self) -> Bools:
        """For a prefill, [b, Q, blocks * block_size + Q]: true where a token sees a slot of context, or a token.

        Padding sees only padding, so that no row is empty.
        """
        if self.phase != "prefill":
            raise ValueError("a decode has no mask over tokens: block_usage says what it sees of each block")
        rows, query, blocks = self.shape
        groups, usage = (array.reshape(rows, blocks, 1) for array in (self.block_groups, self.block_usage))
        is_read = (np.arange(self._block_size) < usage) | (groups < 0)
        slot_groups = np.where(is_read, groups, self.num_reqs).reshape(rows, 1, blocks * self._block_size)
        readers = self.token_groups[:, :, None]
        causal = (readers == self.token_groups[:, None, :]) & np.tri(query, dtype=bool)
        return np.concatenate([readers == slot_groups, causal], axis=2)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "need": list(self.need),
            "shape": list(self.shape),
            "num_tokens_after_padding": self.num_tokens_after_padding,
            "attention_bytes": self.attention_bytes and self.attention_bytes._asdict(),
        }


Batch = FlatBatch | PaddedBatch
