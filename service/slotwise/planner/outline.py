"""A step without its arrays: what each pass needed, and what it ran. All counting and tuning starts from this."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.batch import Batch, BatchPhase, FlatBatch, PaddedBatch, Reason
from slotwise.planner.buckets.settings import Bucket
from slotwise.planner.config import Config
from slotwise.planner.counts import EXTEND, PHASES, PREFILL, Counts
from slotwise.planner.delta import Delta
from slotwise.planner.plan import Plan
from slotwise.planner.step import GraphMode


class FlatPass(NamedTuple):
    """Under PCP, tokens are one rank's."""

    graph_mode: GraphMode
    reason: Reason | None
    num_reqs: int
    num_tokens: int
    num_tokens_after_padding: int
    uniform_decode: bool


class PaddedPass(NamedTuple):
    graph_mode: GraphMode
    reason: Reason | None
    num_reqs: int
    num_tokens: int
    phase: BatchPhase
    need: Bucket  # What the lookup was asked for.
    shape: Bucket
    num_blocks: int  # Real entries of the block list.
    is_miss: bool
    over_budget: bool

    @property
    def num_tokens_after_padding(self) -> int:
        return self.shape[0] * self.shape[1]


class Row(NamedTuple):
    req_id: str
    phase: str
    num_tokens: int
    context_len: int


class Outline(NamedTuple):
    counts: Counts
    passes: Sequence[FlatPass | PaddedPass]  # In launch order.
    num_swaps: int
    rows: Callable[[], list[list[Row]]]  # Each pass's requests. Few steps are ever asked for them.


def outline_of(plan: Plan, config: Config) -> Outline:
    counts = plan.counts
    passes = [_pass_of(batch, counts, config) for batch in plan.batches]
    return Outline(counts, passes, len(plan.swaps), lambda: [*map(_rows_of_batch, plan.batches)])


def listed_rows(delta: Delta, phases: UInt8s, members: Sequence[Int32s]) -> Callable[[], list[list[Row]]]:
    """`members` has each pass's indices into the step's requests. The caller must not write to any of these again."""
    return partial(_rows_of_delta, delta, phases, members)


def _pass_of(batch: Batch, counts: Counts, config: Config) -> FlatPass | PaddedPass:
    first = batch.graph_mode, batch.reason, batch.num_reqs, batch.num_tokens
    if isinstance(batch, PaddedBatch):
        num_blocks, is_miss = int(np.count_nonzero(batch.block_groups >= 0)), batch.bucket_miss is not None
        return PaddedPass(*first, batch.phase, batch.need, batch.shape, num_blocks, is_miss, batch.over_budget)
    is_uniform = batch.num_tokens == batch.num_reqs * config.decode_query_len and not counts.tokens[PREFILL]
    if is_uniform and config.num_spec_tokens:
        is_uniform = _has_uniform_drafts(batch, config)
    return FlatPass(*first, batch.num_tokens_after_padding, is_uniform)


def _has_uniform_drafts(batch: FlatBatch, config: Config) -> bool:
    """Read off the arrays, since a plan does not carry what the classify stage found."""
    fits = np.diff(batch.query_start_loc[: batch.num_reqs + 1]) == config.decode_query_len
    if config.graph_rule == "v2":
        fits &= (batch.phases != EXTEND) | (np.diff(batch.bonus_logits_indices, prepend=-1) == config.decode_query_len)
    return bool(fits.all())


def _rows_of_batch(batch: Batch) -> list[Row]:
    if isinstance(batch, PaddedBatch):
        is_real = batch.token_groups >= 0
        _, firsts, lengths = np.unique(batch.token_groups[is_real], return_index=True, return_counts=True)
        contexts = batch.positions[is_real][firsts]
    else:
        lengths, contexts = np.diff(batch.query_start_loc[: batch.num_reqs + 1]), batch._context_lens()
    return [*map(Row, batch.req_ids, _names(batch.phases), lengths.tolist(), contexts.tolist())]


def _rows_of_delta(delta: Delta, phases: UInt8s, members: Sequence[Int32s]) -> list[list[Row]]:
    step = delta.columns
    contexts = step.num_computed_tokens - np.maximum(step.num_rejected_tokens, 0)
    rows = [*map(Row, delta.req_ids, _names(phases), step.num_scheduled_tokens.tolist(), contexts.tolist())]
    return [[rows[index] for index in indices.tolist()] for indices in members]


def _names(phases: UInt8s) -> list[str]:
    return [PHASES[phase] for phase in phases.tolist()]
