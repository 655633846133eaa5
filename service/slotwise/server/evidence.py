"""A fault as a recording of one step, cut down to the requests that have a part in it."""

import copy
from contextlib import suppress
from itertools import chain

import numpy as np
from pydantic_core import to_json

from slotwise.planner.cache_faults import CacheFault
from slotwise.planner.config import Config
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.snapshot import Snapshot, take_snapshot
from slotwise.planner.requests.snapshot_json import state_to_dict
from slotwise.planner.requests.state import NUM_ROWS, RequestState
from slotwise.server.claims import PARSING
from slotwise.server.memory import Memory, OutOfMemoryError
from slotwise.wire.json_steps import header_line, step_to_dict

MAX_EVIDENCE_BYTES = 2**22


def evidence_of(fault: CacheFault, delta: Delta, config: Config, state: RequestState, memory: Memory) -> bytes | None:
    """`state` is as it was before the step. Returns None if the recording would be too large to keep."""
    two_tables = 2 * 4 * len(config.kv_groups) * int(state.arrays.num_blocks.max())
    with suppress(OutOfMemoryError), memory.claim(PARSING * (two_tables + len(delta._data)), "evidence"):
        return _recording_of(fault, delta, config, state)
    return None


def _recording_of(fault: CacheFault, delta: Delta, config: Config, state: RequestState) -> bytes | None:
    involved = {fault.victim, fault.writer}
    before = state_to_dict(Snapshot(config, take_snapshot(_showing_only(state, involved))))
    for request in before["requests"]:
        if request["id"] != fault.victim:  # What the writer has suffered is another fault.
            request["marks"] = []

    # A write of an earlier step is in the victim's mark, so that writer need not run.
    step, running = step_to_dict(delta), involved if fault.write_step == fault.step else {fault.victim}
    requests = [request for request in step["requests"] if request["id"] in running]
    tables = (each.get("block_ids") or each["new_block_ids"] for each in (*before["requests"], *requests))
    blocks = set(chain.from_iterable(chain.from_iterable(tables)))
    cut = {
        "finished": [req_id for req_id in step["finished"] if req_id in involved],
        "requests": requests,
        "block_copies": [pair for pair in step.get("block_copies", ()) if pair[1] in blocks],
    }
    recording = header_line(config, before) + to_json(cut) + b"\n"
    return recording if len(recording) <= MAX_EVIDENCE_BYTES else None


def _showing_only(state: RequestState, req_ids: set[str | None]) -> RequestState:
    """A view that tracks no other request, so that a snapshot of it costs little however many there are."""
    arrays, is_kept = state.arrays, np.zeros_like(state.arrays.tracked)
    is_kept[[row for row, req_id in state.req_ids.items() if req_id in req_ids]] = True
    row_order, counters = state.row_order[is_kept[state.row_order]], arrays.counters.copy()
    counters[NUM_ROWS] = len(row_order)
    view = copy.copy(state)
    view.arrays = arrays._replace(tracked=arrays.tracked & is_kept, row_order=row_order, counters=counters)
    return view
