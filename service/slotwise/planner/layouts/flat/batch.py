"""The arrays of a flat batch."""

from functools import cached_property

import numpy as np

from slotwise.planner.arrays import Int32Grid
from slotwise.planner.counts import PHASES, Counts, PassStats
from slotwise.planner.format import LAST, SLOTS, Array, Field, Tag, gap
from slotwise.planner.plan import Batch
from slotwise.planner.requests.block_table import DenseTable, pad_block, state_after, table_shape
from slotwise.planner.shape import GRAPH_MODES, REASON_CODES


class FlatBatch(Batch):
    """One forward pass with its tokens end to end. Treat the arrays as read-only."""

    _tag = Tag(b"sw1flat.")
    graph_mode = Field(GRAPH_MODES)
    reason = Field(REASON_CODES)
    num_reqs = Field[int]()
    num_reqs_after_padding = Field[int]()
    num_tokens = Field[int]()
    num_tokens_after_padding = Field[int]()
    num_drafts = Field[int](in_json=False)
    uniform_decode = Field((False, True), in_json=False)
    positions = Array("int64", "num_tokens_after_padding", pad=0)
    token_indices = Array("int64", "num_tokens_after_padding", pad=0)  # Fixed row * max_model_len + position.
    logits_indices = Array("int64", "num_reqs + num_drafts", pad=0)  # Each row's last 1 + drafts tokens.
    target_logits_indices = Array("int64", "num_drafts", pad=0)  # The entries of those that judge the drafts.
    bonus_logits_indices = Array("int64", "num_reqs", pad=0)  # Each row's last entry of them.
    slot_mapping = Array(SLOTS, "num_kv_groups, pcp_size * num_tokens_after_padding", pad=-1, by_group=True)
    # The running sum must not fall, however far past the batch a kernel reads.
    query_start_loc = Array("int32", "num_reqs_after_padding + 1", pad=LAST)
    seq_lens = Array("int32", "num_reqs_after_padding", pad=0)
    step_indices = Array("int32", "num_reqs", on_device=False)
    idx_mapping = Array("int32", "num_reqs", pad=0)
    phases = Array("uint8", "num_reqs", on_device=False, choices=PHASES)
    discard_mask = Array("bool", "num_reqs", pad=0)
    _gap = gap()

    has_block_table = True

    @cached_property
    def block_table(self) -> tuple[Int32Grid, ...]:
        """[padded requests, width] of kernel block ids for each KV group. Ask before the next step."""
        state, tables = state_after(self._state, self._delta.number), []
        for group in range(len(state.config.kv_groups)):
            shape = table_shape(state.config, group, self.num_reqs_after_padding)
            tables.append(np.full(shape, pad_block(state.config, group), np.int32))
            DenseTable(state.config, group, tables[group]).update(state)
        state_after(state, self._delta.number)  # Another thread may have planned a step meanwhile.
        return tuple(tables)

    def stats(self, counts: Counts) -> PassStats:
        num_tokens = self.num_tokens
        need, shape = (1, num_tokens, 0), (1, self.num_tokens_after_padding, 0)
        return PassStats(self.graph_mode, self.reason, self.num_reqs, num_tokens, need, shape, self.uniform_decode)


class ShardedBatch(FlatBatch):
    """A flat batch under context parallelism. A slot is also -1 where another rank stores the token."""

    local_seq_lens = Array("int32", "num_reqs_after_padding", pad=0)  # The part of `seq_lens` that this rank stores.
    _gap = gap()
