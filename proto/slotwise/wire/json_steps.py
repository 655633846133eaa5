"""A worker's deltas, turned back from fixed rows and arrays into the JSON form of its steps."""

from typing import Any

from pydantic_core import to_json

from slotwise.planner.arrays import ABSENT
from slotwise.planner.config import Config
from slotwise.planner.format import named_items
from slotwise.planner.layouts.interface import Layout
from slotwise.planner.requests.delta import RUNNING, Delta
from slotwise.planner.requests.snapshot import Snapshot, split_tables
from slotwise.planner.shape import GRAPH_MODES
from slotwise.wire import RECORDING_VERSION

_COUNTS = [item.name for item in named_items(Delta) if item.ndim and item.name.endswith("_tokens")]


class StepReader:
    """Follows one worker's steps from a snapshot, or from its start."""

    def __init__(self, layout: Layout, snapshot: Snapshot | None) -> None:
        self._format = layout.step_format
        self.ids_by_row = snapshot.req_ids if snapshot else {}

    def read(self, step: bytes) -> tuple[Delta, dict[str, Any]]:
        delta = Delta(self._format, bytearray(step), self.ids_by_row)
        self.ids_by_row = self.ids_by_row | delta.new_req_ids
        return delta, step_to_dict(delta)


def step_to_dict(delta: Delta) -> dict[str, Any]:
    requests: list[dict[str, Any]] = [{"id": req_id} for req_id in delta.req_ids]
    for name in _COUNTS:
        for request, count in zip(requests, getattr(delta, name).tolist(), strict=True):
            if count != ABSENT:
                request[name] = count
    tables = split_tables(delta.num_new_blocks, delta.new_block_ids)
    for request, admission, groups in zip(requests, delta.admission.tolist(), tables, strict=True):
        request["new_block_ids" if admission == RUNNING else "block_ids"] = groups
    fields: dict[str, Any] = {"finished": [delta.known_ids[row] for row in delta.finished_rows.tolist()]}
    fields["requests"] = requests
    if delta.agreed_tokens:
        fields["agreed"] = {"num_tokens": delta.agreed_tokens, "graph_mode": GRAPH_MODES[delta.agreed_mode]}
    if copies := delta.block_copies:
        fields["block_copies"] = copies
    return fields


def header_line(config: Config, state: dict[str, Any] | None) -> bytes:
    """The first line of a recording. `state` is in its JSON form, or None at a worker's start."""
    header = {"version": RECORDING_VERSION, "config": config.to_dict()}
    return to_json(header | {"state": state} if state else header) + b"\n"
