"""Deltas and snapshots, turned back from fixed rows and arrays into ids and lists."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.planner.arrays import ABSENT, Int32s
from slotwise.planner.config import Config
from slotwise.planner.delta import RUNNING, Columns, Delta, Snapshot
from slotwise.wire.packed import unpack_step

_COUNTS = [name for name in Columns._fields if name.endswith("_tokens")]


class StepReader:
    """Follows one worker's packed steps from a snapshot, or from its start."""

    def __init__(self, config: Config, snapshot: Snapshot | None) -> None:
        self._config = config
        self.ids_by_row = np.full(config.max_tracked_requests, "", object)
        if snapshot is not None:
            self.ids_by_row[snapshot.rows] = snapshot.req_ids

    def read(self, step: bytes) -> tuple[int, Delta, dict[str, Any]]:
        """The step's number, delta and JSON form."""
        number, delta = unpack_step(step, self._config, self.ids_by_row)
        fields = _step_to_dict(delta, self.ids_by_row)
        for row, req_id in delta.new_req_ids.items():
            self.ids_by_row[row] = req_id
        return number, delta, fields


def _step_to_dict(delta: Delta, ids_by_row: NDArray[np.object_]) -> dict[str, Any]:
    """`ids_by_row` is as it was before the step."""
    step = delta.columns
    requests: list[dict[str, Any]] = [{"id": req_id} for req_id in delta.req_ids]
    for name in _COUNTS:
        for request, count in zip(requests, getattr(step, name).tolist(), strict=True):
            if count != ABSENT:
                request[name] = count
    tables = _tables(step.num_new_blocks, step.new_block_ids)
    for request, admission, groups in zip(requests, step.admission.tolist(), tables, strict=True):
        request["new_block_ids" if admission == RUNNING else "block_ids"] = groups
    agreed = {"agreed": asdict(delta.agreed)} if delta.agreed else {}
    return {"finished": ids_by_row[step.finished_rows].tolist(), "requests": requests, **agreed}


def tables_by_id(snapshot: Snapshot) -> dict[str, list[list[int]]]:
    return dict(zip(snapshot.req_ids, _tables(snapshot.num_blocks, snapshot.block_ids), strict=True))


def _tables(counts: Int32s, block_ids: Int32s) -> Iterator[list[list[int]]]:
    ids = iter(block_ids.tolist())
    for request_counts in counts.tolist():
        yield [list(islice(ids, count)) for count in request_counts]
