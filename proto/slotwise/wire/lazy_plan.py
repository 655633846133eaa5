"""A plain flat plan that keeps its packed bytes, and makes its array views only when one is asked for."""

from typing import Any

from slotwise.planner.arrays import INT32, UInt8s
from slotwise.planner.batch import FlatBatch
from slotwise.planner.block_table import BlockTables
from slotwise.planner.config import Config
from slotwise.planner.counts import FlatCounts
from slotwise.planner.delta import Delta
from slotwise.planner.plan import Plan
from slotwise.planner.stages.flat import FlatArrays
from slotwise.planner.step import GRAPH_MODES
from slotwise.wire.batches import REASON_CODES, read_flat_fields
from slotwise.wire.packed import PLANS
from slotwise.wire.plain_flat import Frame, Sizes
from slotwise.wire.reader import Reader

_BATCH_ARRAYS = frozenset(("step_indices", *FlatArrays._fields))
_PLAN_FIELDS = frozenset(("step_indices", "swaps", "region_sizes", "counts"))
_HEADER = PLANS[8]


class LazyBatch(FlatBatch):
    # The plan's bytes, and this batch's start and sizes. A copy made by `dataclasses.replace` has only arrays.
    _packed: tuple[UInt8s, int, Sizes] | None = None
    _config: Config

    def __getattr__(self, name: str) -> Any:
        if self._packed is None or name not in _BATCH_ARRAYS:
            raise AttributeError(f"'FlatBatch' object has no attribute {name!r}")
        data, start, _ = self._packed
        vars(self).update(read_flat_fields(Reader(data[start:], "plan"), self._config) | vars(self))
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._packed is not None and name in _BATCH_ARRAYS:  # The bytes no longer say what this batch is.
            getattr(self, name)
            vars(self)["_packed"] = None
        vars(self)[name] = value

    @property
    def num_reqs(self) -> int:
        return self._packed[2][0] if self._packed else len(self.step_indices)

    @property
    def num_reqs_after_padding(self) -> int:
        return self._packed[2][1] if self._packed else len(self.seq_lens)

    @property
    def num_tokens_after_padding(self) -> int:
        return self._packed[2][2] if self._packed else len(self.positions)


class LazyPlan(Plan):
    _data: Any = None

    def __getattr__(self, name: str) -> Any:
        if self._data is None or name not in _PLAN_FIELDS:
            raise AttributeError(f"'Plan' object has no attribute {name!r}")
        header = _HEADER.unpack_from(self._data)
        num_reqs, num_swaps, num_regions, _ = header[10:]
        ints, swaps_end = self._data[_HEADER.size :].view(INT32), num_reqs + 2 * num_swaps
        views = {
            "step_indices": ints[:num_reqs],
            "swaps": ints[num_reqs:swaps_end].reshape(num_swaps, 2),
            "region_sizes": ints[swaps_end : swaps_end + num_regions],
            "counts": FlatCounts(header[2:5], header[5:8], header[8:10]),
        }
        vars(self).update(views | vars(self))
        return vars(self)[name]


def lazy_plan(data: UInt8s, frame: Frame, config: Config, delta: Delta, tables: BlockTables | None) -> Plan:
    start, mode, reason, num_tokens, sizes = frame
    plan, batch = object.__new__(LazyPlan), object.__new__(LazyBatch)
    plan._data, plan.batches, plan._listed_ids = data, [batch], delta.req_ids
    fields = batch.__dict__
    fields["_packed"], fields["_config"], fields["_tables"] = (data, start, sizes), config, tables
    fields["_listed_ids"], fields["num_tokens"] = delta.req_ids, num_tokens
    fields["graph_mode"], fields["reason"] = GRAPH_MODES[mode], REASON_CODES[reason]
    return plan
