"""Comparing the arrays that an observed engine made with those of the plan, by request id and position."""

from typing import Any, Literal, NamedTuple

import numpy as np

from slotwise.planner.errors import brief
from slotwise.planner.plan import Plan
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import RequestState
from slotwise.wire.observed import GroupValues, Sample, SampleValues

Result = Literal["matched", "differed", "faulty", "skipped"]
RESULTS: tuple[Result, ...] = "matched", "differed", "faulty", "skipped"
_BLANK = -1


class EngineFault(NamedTuple):
    """Something that the engine's runner did wrong, though the scheduler's step was sound."""

    kind: Literal["wrong_slot", "wrong_position", "wrong_table", "live_padding", "launch_order"]
    victim: str
    step: int
    problem: str

    def __str__(self) -> str:
        return f"step {self.step}: request {brief(self.victim)}: {self.problem}"


class _Tokens(NamedTuple):
    """A pass's requests and real tokens, in the engine's order."""

    indices: Any  # Each request's place in the step.
    ends: Any  # Each request's length after the pass.
    owners: Any  # Each token's request, as a place in the step.
    positions: Any  # Where each token belongs.


class PlannedStep:
    """What a sample is compared with. It is a copy, since the sample may arrive some steps later."""

    def __init__(self, delta: Delta, plan: Plan, state: RequestState) -> None:
        self._config, self._number, self._ids = state.config, delta.number, delta.req_ids
        self._index_of = {req_id: index for index, req_id in enumerate(self._ids)}
        self._orders = [batch.req_ids for batch in plan.batches]
        self._contexts = delta.num_computed_tokens.astype(np.int64)
        self._scheduled, self._prompts = delta.num_scheduled_tokens.copy(), delta.num_prompt_tokens.copy()
        width = state.arrays.num_blocks[:, delta.rows].max(initial=0)
        self._tables = state.arrays.block_ids[:, delta.rows, :width]

    def compare(self, sample: Sample, values: SampleValues) -> tuple[Result, list[EngineFault]]:
        """There is at most one fault of a kind for each KV group."""
        starts, positions = values.query_start_loc.astype(np.int64), values.positions
        lengths = np.diff(starts)
        sizes = [len(group.slots) for group in values.groups] + [len(positions)] * bool(len(positions))
        is_known = sample.req_ids and self._index_of.keys() >= set(sample.req_ids)
        if not (is_known and starts[0] == 0 and lengths.min() > 0 and starts[-1] <= min(sizes, default=0)):
            return "skipped", []

        indices = np.array([self._index_of[req_id] for req_id in sample.req_ids])
        firsts = contexts = self._contexts[indices]
        if len(positions):  # The scheduler may still count drafts that the runner knows to be rejected.
            found = positions[starts[:-1]]
            lowest = np.maximum(contexts - sample.max_drafts_in_flight, self._prompts[indices])
            firsts = np.where((lowest <= found) & (found < contexts), found, contexts)
        expected = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)
        tokens = _Tokens(indices, firsts + lengths, np.repeat(indices, lengths), expected)
        if fault := self._wrong_position(tokens, positions):
            return "faulty", [fault]  # Its slot follows from it, and is no second fault.

        faults, has_blanks = [], False
        for group in values.groups:
            has_blanks |= bool((group.slots[: starts[-1]] == _BLANK).any())
            faults += [self._wrong_slot(tokens, group), self._wrong_table(tokens, group, sample)]
            faults.append(self._live_padding(group, group.slots[starts[-1] :]))
        if any(faults):
            return "faulty", [fault for fault in faults if fault]
        is_same = (firsts == contexts).all() and (lengths == self._scheduled[indices]).all()
        return "matched" if is_same and sample.req_ids in self._orders and not has_blanks else "differed", []

    def _wrong_position(self, tokens: _Tokens, found: Any) -> EngineFault | None:
        for token in np.flatnonzero(tokens.positions >= (self._contexts + self._scheduled)[tokens.owners]):
            problem = f"the runner runs its position {tokens.positions[token]}, which was not scheduled"
            return self._fault("wrong_position", tokens.owners[token], problem)
        for token in np.flatnonzero(found[: len(tokens.positions)] != tokens.positions) if len(found) else ():
            problem = f"the runner gives position {found[token]} to its token at position {tokens.positions[token]}"
            return self._fault("wrong_position", tokens.owners[token], problem)
        return None

    def _wrong_slot(self, tokens: _Tokens, group: GroupValues) -> EngineFault | None:
        index, found = group.header.kv_group, group.slots[: len(tokens.positions)]
        expected = self._slots(index, tokens.owners, tokens.positions)
        is_wrong = found != expected
        if self._config.prefix_replay_tokens:  # The runner blanks the slots of the hit that it recomputes.
            is_wrong &= found != _BLANK
        for token in np.flatnonzero(is_wrong):
            problem = (
                f"the runner writes its position {tokens.positions[token]} to slot {found[token]} "
                f"of KV group {index}, and not to slot {expected[token]}"
            )
            return self._fault("wrong_slot", tokens.owners[token], problem)
        return None

    def _wrong_table(self, tokens: _Tokens, group: GroupValues, sample: Sample) -> EngineFault | None:
        """Only the entries that attention reads count. Others may be stale or null."""
        index, size, _, first_row, num_rows, _ = group.header
        indices, ends = (each[first_row : first_row + num_rows] for each in (tokens.indices, tokens.ends))
        ends = self._contexts[indices] if sample.listing == "context" else ends
        firsts = self._first_visible(index)[indices] // size
        for request, first, end, row in zip(indices, firsts, -(-ends // size), group.table, strict=True):
            expected = self._slots(index, request, np.arange(first, end) * size) // size
            found = np.sort(row[row >= 0]) if sample.listing == "unordered" else row[first:end]
            expected = np.sort(expected) if sample.listing == "unordered" else expected
            if not np.array_equal(found, expected):
                shared = min(len(found), len(expected))
                at = np.append(found[:shared] != expected[:shared], True).argmax()
                has, needs = (f"block {each[at]}" if at < len(each) else "no block" for each in (found, expected))
                problem = f"the runner's table of KV group {index} has {has} where {needs} belongs"
                return self._fault("wrong_table", request, problem)
        return None

    def _live_padding(self, group: GroupValues, padding: Any) -> EngineFault | None:
        index = group.header.kv_group
        size, tables = self._config.kv_groups[index].block_size, self._tables[index]
        padding = np.unique(padding[(padding >= 0) & (padding // size != self._config.null_block)])
        firsts, ends = self._first_visible(index), self._contexts + self._scheduled
        for request, column in np.argwhere(np.isin(tables, padding // size)):
            positions = column * size + padding[padding // size == tables[request, column]] % size
            for position in positions[(firsts[request] <= positions) & (positions < ends[request])]:
                slot = self._slots(index, request, position)
                problem = f"the runner writes padding to slot {slot} of KV group {index}, its position {position}"
                return self._fault("live_padding", request, problem)
        return None

    def _slots(self, kv_group: int, requests: Any, positions: Any) -> Any:
        size = self._config.kv_groups[kv_group].block_size
        return self._tables[kv_group, requests, positions // size].astype(np.int64) * size + positions % size

    def _first_visible(self, kv_group: int) -> Any:
        """For each request of the step, the lowest position that its attention reads."""
        group, contexts = self._config.kv_groups[kv_group], self._contexts
        if group.attention_chunk_size:
            return contexts - contexts % group.attention_chunk_size
        return np.maximum(contexts - group.sliding_window + 1, 0) if group.sliding_window else np.zeros_like(contexts)

    def _fault(self, kind: Any, request: int, problem: str) -> EngineFault:
        return EngineFault(kind, self._ids[request], self._number, problem)
