"""Which request holds which fixed row. After this, request ids serve only as labels.

This runs in the worker on every step, so it joins bytes where NumPy would take several calls.
"""

import struct
from bisect import insort
from collections.abc import Sequence
from itertools import filterfalse, repeat

from slotwise.planner.arrays import ABSENT
from slotwise.planner.errors import StepError
from slotwise.planner.format import Format
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.requests.delta import COPIES_FORMAT, HEADER, NEW, RESUMED, Delta
from slotwise.planner.requests.state import RequestState
from slotwise.planner.shape import GRAPH_MODES
from slotwise.planner.step import Agreed, Step

_INT32 = struct.Struct("<i")
_NO_ROW = _INT32.pack(ABSENT)
_TAG = vars(Delta)["_tag"].number


class FixedRows:
    """Turns steps into deltas. `resolve` changes nothing; `commit` follows once the step is planned."""

    def __init__(self, state: RequestState, format: Format) -> None:
        self._state, self._format = state, format
        self._max_num_seqs, self._num_groups = state.config.max_num_seqs, len(state.config.kv_groups)
        is_held = state.arrays.tracked.tolist()
        self._rows = {req_id: _INT32.pack(row) for row, req_id in state.req_ids.items() if is_held[row]}
        # Ascending, so few rows are ever touched.
        self._free_rows = [*filterfalse(is_held.__getitem__, range(len(is_held)))]
        # Most steps list the requests of the last, whose rows then need no looking up.
        self._last: tuple[Sequence[str], bytes | bytearray] = (), b""
        self._resolved: tuple[Sequence[str], bytes | bytearray] = self._last
        self._finished: dict[str, bytes] = {}

    def row(self, req_id: str) -> int:
        if req_id not in self._rows:
            raise StepError("is unknown", "id", req_id)
        return int.from_bytes(self._rows[req_id], "little")

    def resolve(self, step: Step, agreed: Agreed | None) -> Delta:
        """Counts that the step omits are still ABSENT in the delta."""
        req_ids, (arrivals, first_with, num_new_blocks, block_ids) = tuple(step.req_ids), step._block_changes
        num_reqs, num_groups = len(req_ids), self._num_groups
        if num_reqs > self._max_num_seqs:
            problem = f"the step has {num_reqs} requests, above max_num_seqs {self._max_num_seqs}"
            raise StepError(problem, "requests", req_ids[self._max_num_seqs])
        if arrivals or step.finished or req_ids != self._last[0]:
            rows, new_req_ids, finished = self._look_up(step)
            finished_rows, ids = b"".join(sorted(finished.values())), "\0".join(new_req_ids.values()).encode()
        else:
            rows, new_req_ids, finished, finished_rows, ids = self._last[1], {}, {}, b"", b""
        if len(first_with) != (num_groups in first_with):
            index, count = min((index, count) for count, index in first_with.items() if count != num_groups)
            field = "block_ids" if index in arrivals else "new_block_ids"
            raise StepError(f"has {count} lists for {num_groups} KV groups", field, req_ids[index])

        number, zeros = self._state.num_steps, bytes(len(rows))
        shape = (agreed.num_tokens, GRAPH_MODES.index(agreed.graph_mode)) if agreed else (0, 0)
        header = HEADER.pack(_TAG, number, num_reqs, len(block_ids), len(finished), len(ids), *shape)
        blocks = num_new_blocks if first_with else zeros * num_groups
        data = bytearray().join((header, rows, zeros, step._counts, blocks, block_ids, finished_rows, ids))
        for index, prompt in arrivals.items():
            at = HEADER.size + _INT32.size * index
            _INT32.pack_into(data, at + len(rows), NEW if _INT32.unpack_from(data, at)[0] in new_req_ids else RESUMED)
            _INT32.pack_into(data, at + 2 * len(rows), prompt)
        if copies := step._block_copies:
            data += bytes(-len(data) % 8) + COPIES_FORMAT.pack(num_copies=len(copies), pairs=copies)
        self._resolved, self._finished = (req_ids, rows), finished
        delta = Delta(self._format, data, self._state.req_ids)
        vars(delta).update(number=number, req_ids=req_ids, new_req_ids=new_req_ids)  # They need not be read back.
        return delta

    def commit(self, delta: Delta) -> None:
        """`delta` is the last that was resolved. Its step is not read again, since the caller may have changed it."""
        for req_id, row in self._finished.items():
            del self._rows[req_id]
            insort(self._free_rows, int.from_bytes(row, "little"))
        for new_row, req_id in delta.new_req_ids.items():
            self._rows[req_id] = _INT32.pack(new_row)
            del self._free_rows[0]
        self._last = self._resolved

    def _look_up(self, step: Step) -> tuple[bytes | bytearray, dict[int, str], dict[str, bytes]]:
        """The listed requests' rows; the new ids by row; the finished requests' rows by id."""
        req_ids, known = step.req_ids, self._rows
        rows = bytearray().join(map(known.get, req_ids, repeat(_NO_ROW)))
        # A request that was aborted while it waited finishes without ever having been sent.
        finished = {req_id: known[req_id] for req_id in step.finished if req_id in known}
        for row in finished.values():  # An id that is also listed is new again.
            at = rows.find(row)
            while at >= 0:
                if at % _INT32.size == 0:
                    rows[at : at + _INT32.size] = _NO_ROW
                at = rows.find(row, at + 1)
        new_req_ids = self._assign_rows(step, rows, finished) if step._block_changes[0] else {}
        if (unknown := rows.find(_NO_ROW)) >= 0:
            req_id = req_ids[unknown // _INT32.size]
            if req_id in new_req_ids.values():
                raise StepError("is listed twice", "id", req_id)
            raise StepError("is unknown or finished; a new request needs block_ids and num_prompt_tokens", "id", req_id)
        return rows, new_req_ids, finished

    def _assign_rows(self, step: Step, rows: bytearray, finished: dict[str, bytes]) -> dict[int, str]:
        """Give the new requests the lowest free rows."""
        arrivals, new_req_ids, seen = step._block_changes[0], {}, set()
        given_up = [int.from_bytes(row, "little") for row in finished.values()]
        free_rows = iter(sorted(given_up + self._free_rows[: len(arrivals)]))
        for index, prompt in arrivals.items():
            if not rows.startswith(_NO_ROW, index * _INT32.size):
                continue
            req_id = step.req_ids[index]
            if req_id in seen:
                raise StepError("is listed twice", "id", req_id)
            _check_new_request(req_id, prompt)
            if (row := next(free_rows, None)) is None:
                limit = self._state.config.max_tracked_requests
                raise StepError(f"all {limit} max_tracked_requests are held; list ended ones in finished", "id", req_id)
            _INT32.pack_into(rows, index * _INT32.size, row)
            new_req_ids[row] = req_id
            seen.add(req_id)
        return new_req_ids


def _check_new_request(req_id: str, prompt: int) -> None:
    if not 1 <= len(req_id) <= MAX_ID_LENGTH:
        raise StepError(f"must have 1 to {MAX_ID_LENGTH} characters", "id", req_id)
    if "\0" in req_id or not (req_id.isascii() or req_id.encode(errors="replace").decode() == req_id):
        raise StepError("must be valid Unicode without NUL", "id", req_id)
    if prompt == ABSENT:
        raise StepError("is required for a new request", "num_prompt_tokens", req_id)
