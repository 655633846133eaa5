"""Which request holds which fixed row. After this, request ids serve only as labels."""

import struct
from itertools import repeat

import numpy as np

from slotwise.planner.arrays import ABSENT, Int32s
from slotwise.planner.config import Config
from slotwise.planner.delta import NEW, RESUMED, Columns, Delta
from slotwise.planner.errors import StepError
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.step import Step

_NO_ROW = -1


class Roster:
    """Turns steps into deltas. `resolve` changes nothing; `commit` follows once the step is planned."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._rows: dict[str, int] = {}
        self._free_rows = list(range(config.max_tracked_requests))  # Ascending, so few rows are ever touched.
        self._num_prompt_tokens = np.zeros(config.max_tracked_requests, np.int32)
        self._num_output_tokens = np.zeros(config.max_tracked_requests, np.int32)

    def row(self, req_id: str) -> int:
        if req_id not in self._rows:
            raise StepError("is unknown", "id", req_id)
        return self._rows[req_id]

    def resolve(self, step: Step) -> Delta:
        num_reqs, limit = len(step.req_ids), self._config.max_num_seqs
        if num_reqs > limit:
            raise StepError(
                f"the step has {num_reqs} requests, above max_num_seqs {limit}", "requests", step.req_ids[limit]
            )
        # A request that was aborted while it waited finishes without ever having been sent.
        finished = {req_id: self._rows[req_id] for req_id in step.finished if req_id in self._rows}
        row_list = list(map(self._rows.get, step.req_ids, repeat(_NO_ROW)))
        if finished and not finished.keys().isdisjoint(step.req_ids):
            row_list = [
                _NO_ROW if req_id in finished else row for req_id, row in zip(step.req_ids, row_list, strict=True)
            ]
        finished_rows = sorted(finished.values())
        admission = np.zeros(num_reqs, np.int32)
        new_req_ids = self._assign_rows(step, row_list, admission, finished_rows)
        if _NO_ROW in row_list:
            req_id = step.req_ids[row_list.index(_NO_ROW)]
            if req_id in new_req_ids.values():
                raise StepError("is listed twice", "id", req_id)
            raise StepError("is unknown or finished; a new request needs block_ids and num_prompt_tokens", "id", req_id)

        rows = np.frombuffer(bytearray(struct.pack(f"<{num_reqs}i", *row_list)), np.int32)
        drafts, rejected = step.num_draft_tokens, step.num_rejected_tokens
        columns = Columns(
            rows,
            admission,
            *self._prompt_and_output_counts(step, rows, admission),
            step.num_computed_tokens,
            step.num_scheduled_tokens,
            np.zeros(num_reqs, np.int32) if drafts is None else np.maximum(drafts, 0),
            np.full(num_reqs, ABSENT, np.int32) if rejected is None else rejected,
            self._num_new_blocks(step),
            step.updated_block_ids,
            np.array(finished_rows, np.int32),
        )
        return Delta(step.req_ids, new_req_ids, columns, step.agreed)

    def commit(self, step: Step, delta: Delta) -> None:
        if step.finished:
            self._free_rows += [self._rows.pop(req_id) for req_id in step.finished if req_id in self._rows]
            self._free_rows.sort()
        del self._free_rows[: len(delta.new_req_ids)]
        for row, req_id in delta.new_req_ids.items():
            self._rows[req_id] = row

        columns = delta.columns
        num_output_tokens = columns.num_output_tokens
        if step.num_rejected_tokens is not None:
            # The scheduler counted rejected drafts as output. Remembering them would look like a replay.
            num_output_tokens = np.maximum(num_output_tokens - np.maximum(step.num_rejected_tokens, 0), 0)
        self._num_prompt_tokens.put(columns.rows, columns.num_prompt_tokens)
        self._num_output_tokens.put(columns.rows, num_output_tokens)

    def _assign_rows(self, step: Step, rows: list[int], admission: Int32s, finished_rows: list[int]) -> dict[int, str]:
        """Mark the requests that bring a whole table, and give the new ones the lowest free rows."""
        arriving = [update.listed_at for update in step.block_updates if update.replaces]
        free_rows = iter(sorted(finished_rows + self._free_rows[: len(arriving)]))
        new_rows: dict[str, int] = {}
        for index in arriving:
            req_id = step.req_ids[index]
            if rows[index] != _NO_ROW:
                admission[index] = RESUMED
                continue
            if req_id in new_rows:
                raise StepError("is listed twice", "id", req_id)
            _check_new_request(step, index)
            admission[index] = NEW
            rows[index] = new_rows[req_id] = next(free_rows, _NO_ROW)
            if rows[index] == _NO_ROW:
                limit = self._config.max_tracked_requests
                raise StepError(f"all {limit} max_tracked_requests are held; list ended ones in finished", "id", req_id)
        return {row: req_id for req_id, row in new_rows.items()}

    def _prompt_and_output_counts(self, step: Step, rows: Int32s, admission: Int32s) -> tuple[Int32s, Int32s]:
        """A count that the step leaves out keeps its last value, unless the request starts again on another prompt."""
        prompt, output = self._num_prompt_tokens.take(rows), self._num_output_tokens.take(rows)
        if (given := step.num_prompt_tokens) is not None:
            for update in step.block_updates:
                index = update.listed_at
                if update.replaces and (admission[index] == NEW or given[index] not in (ABSENT, prompt[index])):
                    output[index] = 0
            np.copyto(prompt, given, where=given != ABSENT)
        if step.num_output_tokens is not None:
            np.copyto(output, step.num_output_tokens, where=step.num_output_tokens != ABSENT)
        return prompt, output

    def _num_new_blocks(self, step: Step) -> Int32s:
        num_groups = len(self._config.kv_groups)
        counts = np.zeros((len(step.req_ids), num_groups), np.int32)
        for update in step.block_updates:
            if len(update.counts) != num_groups:
                problem = f"has {len(update.counts)} lists for {num_groups} KV groups"
                raise StepError(problem, update.field, step.req_ids[update.listed_at])
            for group, count in enumerate(update.counts):
                counts[update.listed_at, group] = count
        return counts


def _check_new_request(step: Step, index: int) -> None:
    req_id = step.req_ids[index]
    if not 1 <= len(req_id) <= MAX_ID_LENGTH:
        raise StepError(f"must have 1 to {MAX_ID_LENGTH} characters", "id", req_id)
    if "\0" in req_id or req_id.encode(errors="replace").decode() != req_id:
        raise StepError("must be valid Unicode without NUL", "id", req_id)
    if step.num_prompt_tokens is None or step.num_prompt_tokens[index] == ABSENT:
        raise StepError("is required for a new request", "num_prompt_tokens", req_id)
