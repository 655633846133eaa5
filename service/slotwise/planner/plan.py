"""What a worker gets back: the row order, and the batches to launch. Both are views of the plan's bytes."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from slotwise.planner.counts import PHASES, Counts, PassStats, Row, StepStats
from slotwise.planner.format import Array, Field, Format, Message, Tag, gap, named_items
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import RequestState
from slotwise.planner.shape import GraphMode, Reason


class Batch(Message, ABC):
    """One forward pass. Treat the arrays as read-only. Each layout declares these, and more, in its own order."""

    graph_mode: Field[GraphMode]
    reason: Field[Reason | None]  # Set exactly when `graph_mode` is NONE.
    num_reqs: Field[int]
    num_tokens: Field[int]
    slot_mapping: Array
    step_indices: Array  # Each request's index in the step's list of requests.
    idx_mapping: Array  # Each request's fixed row.
    phases: Array  # Indices into PHASES.
    discard_mask: Array  # The request is in mid-prefill or mid-recompute, so its sample is thrown away.

    has_block_table = False

    def __init__(self, format: Format, data: bytearray, start: int, delta: Delta, state: RequestState | None) -> None:
        self._format, self._data, self._start, self._delta, self._state = format, data, start, delta, state

    @cached_property
    def req_ids(self) -> list[str]:
        return [*map(self._delta.req_ids.__getitem__, self.step_indices.tolist())]

    @abstractmethod
    def stats(self, counts: Counts) -> PassStats:
        """`counts` are those of the whole step."""

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: every array is flat, and `slot_mapping` has one per KV group."""
        values: dict[str, Any] = {"req_ids": self.req_ids}
        for item in (item for item in named_items(type(self)) if item.in_json):
            value = getattr(self, item.name)
            if item.name == "slot_mapping":
                value = [slots.ravel().tolist() for slots in value]
            elif item.ndim:
                value = (np.take(item.choices, value) if item.choices else value).ravel().tolist()
            values[item.name] = value
        return values


class Plan(Message):
    """The answer to one step."""

    _tag = Tag(b"sw1plan.")
    number = Field[int](dtype="uint64")  # The step's.
    packed_counts = Array("int64", "num_counts")
    num_reqs = Field[int]()
    num_swaps = Field[int]()
    num_regions = Field[int]()
    num_batches = Field[int]()
    step_indices = Array("int32", "num_reqs")  # Each row's index in the step's list of requests.
    swaps = Array("int32", "num_swaps, 2")  # Row exchanges, in turn, that take the condensed batch to `req_ids`.
    region_sizes = Array("int32", "num_regions")  # Rows in each region; empty for the orders that have no regions.
    _gap = gap()

    def __init__(
        self, format: Format, data: bytearray, batches: list[Any], delta: Delta, causes: tuple[str, ...]
    ) -> None:
        self._format, self._data, self._delta, self._causes = format, data, delta, causes
        self.batches = batches  # In launch order.

    @cached_property
    def req_ids(self) -> list[str]:
        """The row order."""
        return [*map(self._delta.req_ids.__getitem__, self.step_indices.tolist())]

    @cached_property
    def counts(self) -> Counts:
        return Counts.unpack(tuple(self.packed_counts.tolist()), self._causes)

    def stats(self) -> StepStats:
        counts = self.counts
        return StepStats(counts, [batch.stats(counts) for batch in self.batches], self.num_swaps, self._rows)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return {
            "req_ids": self.req_ids,
            "swaps": self.swaps.tolist(),
            "region_sizes": self.region_sizes.tolist(),
            "batches": [batch.to_dict() for batch in self.batches],
            "counts": self.counts.to_dict(),
        }

    def _rows(self) -> list[list[Row]]:
        step = self._delta
        contexts = (step.num_computed_tokens - np.maximum(step.num_rejected_tokens, 0)).tolist()
        return [
            [
                Row(step.req_ids[index], PHASES[phase], step.num_scheduled_tokens.item(index), contexts[index])
                for index, phase in zip(batch.step_indices.tolist(), batch.phases.tolist(), strict=True)
            ]
            for batch in self.batches
        ]
