"""Each request's blocks, so that reporting can start afresh after any gap."""

from itertools import compress
from typing import Any

from slotwise.planner.step import Step
from slotwise.vllm.steps import block_changes, prompt_len, to_step


class Requests:
    def __init__(self, kept_groups: list[int] | None) -> None:
        """`kept_groups` are vLLM's KV groups that the config has, or None for all."""
        self._kept_groups = kept_groups
        self._known: dict[str, tuple[int, list[list[int]]]] = {}  # The prompt's length, and the tables.
        self._unsent: set[str] = set()

    def update(self, output: Any) -> None:
        known, cached = self._known, output.scheduled_cached_reqs
        for req_id in output.finished_req_ids:
            known.pop(req_id, None)
            self._unsent.discard(req_id)
        for request in output.scheduled_new_reqs:
            known[request.req_id] = prompt_len(request), [*map(list, request.block_ids)]
        for req_id in cached.resumed_req_ids:
            for table in known[req_id][1]:
                table.clear()
        added = cached.new_block_ids
        for req_id, groups in zip(compress(cached.req_ids, added), filter(None, added), strict=True):
            for table, block_ids in zip(known[req_id][1], groups, strict=True):
                table += block_ids

    def forget_what_was_sent(self) -> None:
        self._unsent = set(self._known)

    def to_step(self, output: Any) -> Step:
        """The step that `update` has just taken in. A request that the sidecar lacks brings its whole table."""
        step = to_step(output)
        if self._kept_groups is None and (not self._unsent or self._unsent.isdisjoint(step.req_ids)):
            return step
        cached, arrivals = output.scheduled_cached_reqs, {}
        tables: list[Any] = [*map(dict(zip(cached.req_ids, cached.new_block_ids, strict=True)).get, step.req_ids)]
        for index, req_id in enumerate(step.req_ids):
            if index in step._changes[0] or req_id in self._unsent:
                arrivals[index], tables[index] = self._known[req_id]
            if self._kept_groups is not None and (index in arrivals or tables[index]):
                # A config needs a group, so with none kept it has one that stays empty.
                tables[index] = [tables[index][group] for group in self._kept_groups] or [[]]
        self._unsent.difference_update(step.req_ids)
        step._changes = block_changes(arrivals, tables)
        return step
