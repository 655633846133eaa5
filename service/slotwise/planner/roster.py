"""Which request holds which fixed row. After this, request ids serve only as labels.

This runs in the worker on every step, so it joins bytes where NumPy would take several calls.
"""

import struct
from bisect import insort
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from slotwise.planner.arrays import ABSENT, INT32, Int32s
from slotwise.planner.config import Config
from slotwise.planner.delta import NEW, RESUMED, RUNNING, Delta
from slotwise.planner.errors import StepError
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.step import Step

_ROW = struct.Struct("<i")
_NO_ROW = _ABSENT = _ROW.pack(ABSENT)
# Where these stand among a delta's columns.
_ADMISSION, _PROMPT, _OUTPUT, _REJECTED = 1, 2, 3, 7


class Roster:
    """Turns steps into deltas. `resolve` changes nothing; `commit` follows once the step is planned."""

    def __init__(self, config: Config) -> None:
        self._max_num_seqs, self._num_groups = config.max_num_seqs, len(config.kv_groups)
        self._async_spec = config.async_spec
        self._rows: dict[str, bytes] = {}
        self._free_rows = list(range(config.max_tracked_requests))  # Ascending, so few rows are ever touched.
        self._num_prompt_tokens = np.zeros(config.max_tracked_requests, np.int32)
        self._num_output_tokens = np.zeros(config.max_tracked_requests, np.int32)
        # Most steps list the requests of the last, whose rows and prompts then need no looking up.
        self._last_ids: Sequence[str] = ()
        # The columns of rows, admissions and prompts, end to end: of the last step committed, and the last resolved.
        self._last_known = self._resolved = np.zeros(0, np.int32)
        self._finished: tuple[str, ...] = ()
        self._unsaved: tuple[Int32s, int] | None = None

    def row(self, req_id: str) -> int:
        if req_id not in self._rows:
            raise StepError("is unknown", "id", req_id)
        return int.from_bytes(self._rows[req_id], "little")

    def resolve(self, step: Step) -> Delta:
        req_ids, (arrivals, first_with, counts, block_ids) = tuple(step.req_ids), step._changes
        num_reqs, num_groups = len(req_ids), self._num_groups
        if num_reqs > self._max_num_seqs:
            problem = f"the step has {num_reqs} requests, above max_num_seqs {self._max_num_seqs}"
            raise StepError(problem, "requests", req_ids[self._max_num_seqs])
        if arrivals or step.finished or step.num_prompt_tokens is not None or req_ids != self._last_ids:
            known, new_req_ids, finished_rows = self._look_up(step)
        else:
            known, new_req_ids, finished_rows = self._last_known, {}, b""
        if len(first_with) != (num_groups in first_with):
            index, count = min((index, count) for count, index in first_with.items() if count != num_groups)
            field = "block_ids" if index in arrivals else "new_block_ids"
            raise StepError(f"has {count} lists for {num_groups} KV groups", field, req_ids[index])

        zeros, drafts, rejected = bytes(_ROW.size * num_reqs), step.num_draft_tokens, step.num_rejected_tokens
        columns: tuple[Any, ...] = (
            known,
            step._packed_counts or self._counts(step, known),
            zeros if drafts is None else np.maximum(drafts, 0, dtype=INT32),
            _ABSENT * num_reqs if rejected is None else np.ascontiguousarray(rejected, INT32),
            counts if first_with else zeros * num_groups,
            block_ids,
            finished_rows,
        )
        values = np.frombuffer(bytearray().join(columns), INT32)
        packed = values, num_reqs, num_groups, len(block_ids), len(finished_rows) // _ROW.size
        self._resolved, self._finished = known, tuple(step.finished)
        return Delta(req_ids, new_req_ids, packed, step.agreed)

    def commit(self, delta: Delta) -> None:
        """`delta` is the last that was resolved. Its step is not read again, since the caller may have changed it."""
        values, num_reqs, _, _, num_finished = delta.packed
        if self._resolved is not self._last_known:  # The requests have changed.
            self._save_outputs()
            if num_finished:
                for req_id in self._finished:
                    if (row := self._rows.pop(req_id, None)) is not None:
                        insort(self._free_rows, int.from_bytes(row, "little"))
            del self._free_rows[: len(delta.new_req_ids)]
            for new_row, req_id in delta.new_req_ids.items():
                self._rows[req_id] = _ROW.pack(new_row)
            self._num_prompt_tokens.put(values[:num_reqs], values[_PROMPT * num_reqs : _OUTPUT * num_reqs])
            self._resolved[_ADMISSION * num_reqs : _PROMPT * num_reqs] = RUNNING
            self._last_ids, self._last_known = delta.req_ids, self._resolved
        self._unsaved = values, num_reqs

    def _look_up(self, step: Step) -> tuple[Int32s, dict[int, str], bytes]:
        """The columns of rows, admissions and prompt lengths; the new ids by row; the finished rows."""
        req_ids, arrivals = step.req_ids, step._changes[0]
        rows = bytearray().join(map(self._rows.get, req_ids, repeat(_NO_ROW)))
        finished_rows = self._finish(step, rows) if step.finished else []
        new_req_ids = self._assign_rows(step, rows, finished_rows) if arrivals else {}
        if (unknown := rows.find(_NO_ROW)) >= 0:
            req_id = req_ids[unknown // _ROW.size]
            if req_id in new_req_ids.values():
                raise StepError("is listed twice", "id", req_id)
            raise StepError("is unknown or finished; a new request needs block_ids and num_prompt_tokens", "id", req_id)

        num_reqs, known = len(req_ids), np.frombuffer(rows + bytes(2 * len(rows)), INT32)
        prompts = self._num_prompt_tokens.take(known[:num_reqs], None, known[_PROMPT * num_reqs :], "clip")
        for index, prompt in arrivals.items():
            known[_ADMISSION * num_reqs + index] = NEW if known.item(index) in new_req_ids else RESUMED
            if prompt != ABSENT:
                prompts[index] = prompt
        if (given := step.num_prompt_tokens) is not None:
            np.copyto(prompts, given, where=given != ABSENT)
        return known, new_req_ids, b"".join(map(_ROW.pack, finished_rows))

    def _finish(self, step: Step, rows: bytearray) -> list[int]:
        """The rows that are given up. An id that is also listed is new again, so it is struck from `rows`."""
        # A request that was aborted while it waited finishes without ever having been sent.
        finished = {self._rows[req_id] for req_id in step.finished if req_id in self._rows}
        for row in finished:
            at = rows.find(row)
            while at >= 0:
                if at % _ROW.size == 0:
                    rows[at : at + _ROW.size] = _NO_ROW
                at = rows.find(row, at + 1)
        return sorted([int.from_bytes(row, "little") for row in finished])

    def _assign_rows(self, step: Step, rows: bytearray, finished_rows: list[int]) -> dict[int, str]:
        """Give the new requests the lowest free rows."""
        arrivals, new_req_ids, seen = step._changes[0], {}, set()
        free_rows = iter(sorted(finished_rows + self._free_rows[: len(arrivals)]))
        for index, prompt in arrivals.items():
            if not rows.startswith(_NO_ROW, index * _ROW.size):
                continue
            req_id = step.req_ids[index]
            if req_id in seen:
                raise StepError("is listed twice", "id", req_id)
            _check_new_request(req_id, prompt)
            if (row := next(free_rows, None)) is None:
                limit = len(self._num_prompt_tokens)
                raise StepError(f"all {limit} max_tracked_requests are held; list ended ones in finished", "id", req_id)
            _ROW.pack_into(rows, index * _ROW.size, row)
            new_req_ids[row] = req_id
            seen.add(req_id)
        return new_req_ids

    def _counts(self, step: Step, known: Int32s) -> bytes:
        """An output count that the step leaves out keeps its last value, unless the request has another prompt now."""
        self._save_outputs()
        rows, admission, prompts = known.reshape(_OUTPUT, len(step.req_ids))
        outputs = self._num_output_tokens.take(rows)
        for index in step._changes[0]:
            if admission[index] == NEW or prompts[index] != self._num_prompt_tokens[rows[index]]:
                outputs[index] = 0
        if (given := step.num_output_tokens) is not None:
            np.copyto(outputs, given, where=given != ABSENT)
        return np.array([outputs, step.num_computed_tokens, step.num_scheduled_tokens], INT32).tobytes()

    def _save_outputs(self) -> None:
        """Put off until they are needed or the requests change, since until then each step replaces them all."""
        if self._unsaved:
            (values, num_reqs), self._unsaved = self._unsaved, None
            outputs = values[_OUTPUT * num_reqs : (_OUTPUT + 1) * num_reqs]
            if self._async_spec:
                # The scheduler counted rejected drafts as output. Remembering them would look like a replay.
                rejected = values[_REJECTED * num_reqs : (_REJECTED + 1) * num_reqs]
                outputs = np.maximum(outputs - np.maximum(rejected, 0), 0)
            self._num_output_tokens.put(values[:num_reqs], outputs)


def _check_new_request(req_id: str, prompt: int) -> None:
    if not 1 <= len(req_id) <= MAX_ID_LENGTH:
        raise StepError(f"must have 1 to {MAX_ID_LENGTH} characters", "id", req_id)
    if "\0" in req_id or not (req_id.isascii() or req_id.encode(errors="replace").decode() == req_id):
        raise StepError("must be valid Unicode without NUL", "id", req_id)
    if prompt == ABSENT:
        raise StepError("is required for a new request", "num_prompt_tokens", req_id)
