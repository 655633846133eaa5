"""The arrays of a padded batch."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.counts import DECODE, PHASES, Counts, PassStats
from slotwise.planner.format import SLOTS, Array, Field, Tag, gap
from slotwise.planner.plan import Batch
from slotwise.planner.settings.bucketing import Bucket
from slotwise.planner.shape import BATCH_PHASES, GRAPH_MODES, REASON_CODES

# Why a padded batch's shape is not a warmed one.
BucketMiss = Literal[
    "bucketing_disabled", "too_many_rows", "query_too_long", "too_many_blocks", "no_such_combination", "never_warmed"
]
BUCKET_MISSES: tuple[BucketMiss | None, ...] = None, *get_args(BucketMiss)

_LENS = "max(rows, num_reqs)"  # A merged prefill has one row for all its requests.
_ENTRIES = "blocks * max(rows * (1 - phase), 1)"  # A prefill has `blocks` for each row, and a decode in all.


class AttentionBytes(NamedTuple):
    """What one layer's attention allocates in a prefill pass, besides its inputs and outputs."""

    bias: int
    gathered_kv: int  # The context's keys and values, copied out of the cache.
    joined_kv: int  # Their second copy, with the new ones behind them.
    scores: int  # Only in a kernel that is not fused.


class PaddedBatch(Batch):
    """One forward pass as a rectangle of `rows` by `query` tokens. Treat the arrays as read-only.

    Pad values differ by phase, and are given for a prefill, then for a decode. Block `num_blocks` is scratch space.
    """

    _tag = Tag(b"sw1padd.")
    bias_bytes = Field[int](dtype="uint64", in_json=False)
    gathered_kv_bytes = Field[int](dtype="uint64", in_json=False)
    joined_kv_bytes = Field[int](dtype="uint64", in_json=False)
    scores_bytes = Field[int](dtype="uint64", in_json=False)
    graph_mode = Field(GRAPH_MODES)
    reason = Field(REASON_CODES)
    phase = Field(BATCH_PHASES)
    bucket_miss = Field(BUCKET_MISSES)
    contiguous = Field((False, True))  # Block `x` is at index `x` of `block_list`, so attention may slice the cache.
    over_budget = Field((False, True))
    num_reqs = Field[int]()
    num_tokens = Field[int]()
    num_drafts = Field[int](in_json=False)
    num_logits = Field[int](in_json=False)
    rows = Field[int](in_json=False)
    query = Field[int](in_json=False)
    blocks = Field[int](in_json=False)
    needed_rows = Field[int](in_json=False)
    needed_query = Field[int](in_json=False)
    needed_blocks = Field[int](in_json=False)
    token_indices = Array("int64", "rows, query")  # Fixed row * max_model_len + position, padded with 0.
    slot_mapping = Array(SLOTS, "1, rows, query")  # Padded with -1; scratch slots.
    positions = Array("int32", "rows, query")  # Padded with -1; 0.
    token_groups = Array("int32", "rows, query")  # The request that each token is of, padded with -1.
    query_lens = Array("int32", _LENS)  # Padded with 0.
    context_lens = Array("int32", _LENS)  # Padded with 0.
    block_list = Array("int32", _ENTRIES)  # The context, padded with -1; all that is read, with the scratch block.
    block_groups = Array("int32", _ENTRIES)  # The request that reads each block; the row. Padded with -1.
    block_usage = Array("int32", _ENTRIES)  # The slots that are read of each block, padded with 0; 1.
    logits_indices = Array("int32", "num_logits")  # Into the flattened tokens. A decode's are padded with 0.
    target_logits_indices = Array("int32", "num_drafts")  # The entries of those that judge the drafts.
    bonus_logits_indices = Array("int32", "num_reqs")  # Each request's last entry of them, or -1 if it has none.
    step_indices = Array("int32", "num_reqs", on_device=False)
    idx_mapping = Array("int32", "num_reqs")
    phases = Array("uint8", "num_reqs", on_device=False, choices=PHASES)
    discard_mask = Array("bool", "num_reqs")
    _gap = gap()

    @property
    def need(self) -> Bucket:
        """The least shape that would do."""
        return self.needed_rows, self.needed_query, self.needed_blocks

    @property
    def shape(self) -> Bucket:
        return self.rows, self.query, self.blocks

    @property
    def num_tokens_after_padding(self) -> int:
        return self.rows * self.query

    @property
    def attention_bytes(self) -> AttentionBytes | None:
        """For a prefill, if the config has `num_kv_heads`."""
        if self.phase == "decode" or not self._format.constants["num_kv_heads"]:
            return None
        return AttentionBytes(self.bias_bytes, self.gathered_kv_bytes, self.joined_kv_bytes, self.scores_bytes)

    def attention_mask(self) -> NDArray[np.bool_]:
        """For a prefill, [b, Q, blocks * block_size + Q]: true where a token sees a slot of context, or a token.

        Padding sees only padding, so that no row is empty.
        """
        if self.phase != "prefill":
            raise ValueError("a decode has no mask over tokens: block_usage says what it sees of each block")
        (rows, query, blocks), block_size = self.shape, self._format.constants["block_size"]
        groups, usage = (array.reshape(rows, blocks, 1) for array in (self.block_groups, self.block_usage))
        is_read = (np.arange(block_size) < usage) | (groups < 0)
        slot_groups = np.where(is_read, groups, self.num_reqs).reshape(rows, 1, blocks * block_size)
        readers = self.token_groups[:, :, None]
        causal = (readers == self.token_groups[:, None, :]) & np.tri(query, dtype=bool)
        return np.concatenate([readers == slot_groups, causal], axis=2)

    def stats(self, counts: Counts) -> PassStats:
        # A step has at most one decode batch, so the step's count of decode blocks is that batch's.
        phase = self.phase
        num_blocks = counts.kv_blocks[DECODE] if phase == "decode" else int(np.count_nonzero(self.block_groups >= 0))
        sizes = self.num_reqs, self.num_tokens, self.need, self.shape
        is_miss = self.bucket_miss is not None
        return PassStats(self.graph_mode, self.reason, *sizes, False, phase, num_blocks, is_miss, self.over_budget)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "need": list(self.need),
            "shape": list(self.shape),
            "num_tokens_after_padding": self.num_tokens_after_padding,
            "attention_bytes": self.attention_bytes and self.attention_bytes._asdict(),
        }
