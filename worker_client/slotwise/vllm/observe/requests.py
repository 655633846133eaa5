"""From a SchedulerOutput to a step on the wire. Each request's blocks are kept, to start afresh after any gap."""

import struct
from itertools import compress, count, repeat
from operator import not_
from typing import Any

from slotwise.planner.arrays import ABSENT
from slotwise.vllm.adapter.outputs import by_request, listed_columns


class Requests:
    """This runs in the engine's thread, so Python loops only over the requests that change."""

    def __init__(self, kept_groups: list[int] | None) -> None:
        """`kept_groups` are vLLM's KV groups that the config has, or None for all."""
        self._kept_groups = kept_groups
        self._known: dict[str, tuple[int, list[list[int]]]] = {}  # The prompt's length, and the tables.
        self._unsent: set[str] = set()
        self._listed: list[str] = []
        self.brought_back: dict[int, Any] = {}  # By place in the last step, the tables that the sidecar had lost.

    def forget_what_was_sent(self) -> None:
        self._unsent, self._listed = set(self._known), []

    def take(self, output: Any) -> tuple[bytes, tuple[Any, ...]]:
        """The step's int32s, and the fields of its Note from `finished` to `num_draft_tokens`."""
        known, (scheduled, drafts, finished_ids) = self._known, by_request(output)
        finished = tuple(finished_ids)
        listed, outputs, computed, tables, arrivals = listed_columns(output)
        for req_id in finished:
            known.pop(req_id, None)
            self._unsent.discard(req_id)
        if (kept := self._kept_groups) is not None:
            # A config needs a group, so with none kept it has one that stays empty.
            tables = [None if groups is None else [groups[index] for index in kept] or [[]] for groups in tables]
        self.brought_back = {}
        if self._unsent and not self._unsent.isdisjoint(listed):
            tables = self._with_whole_tables(listed, tables, arrivals)
        for index, prompt in arrivals.items():
            arrivals[index] = prompt = known[listed[index]][0] if prompt == ABSENT else prompt
            known[listed[index]] = prompt, [[] for _ in tables[index]]

        changed, lengths = tuple(compress(count(), tables)), []
        block_ids: list[int] = []
        for index in changed:
            groups = tables[index]
            for group, table in enumerate(known[listed[index]][1]):
                added = groups[group]
                table += added
                block_ids += added
                lengths.append(len(added))
        int32s = struct.pack(
            f"<{3 * len(listed) + len(block_ids)}i", *outputs, *computed, *scheduled.values(), *block_ids
        )
        num_drafts = tuple(map(len, map(drafts.get, listed, repeat(())))) if drafts else None
        difference = self._difference(listed, scheduled)
        return int32s, (finished, *difference, tuple(arrivals), tuple(arrivals.values()), changed, lengths, num_drafts)

    def _with_whole_tables(self, listed: list[str], tables: list[Any], arrivals: dict[int, int]) -> list[Any]:
        """Makes arrivals of the requests that the sidecar lacks."""
        tables = [*tables]
        for index, req_id in enumerate(listed):
            if req_id in self._unsent and index not in arrivals:
                arrivals[index], old = self._known[req_id]
                tables[index] = [
                    [*table, *added] for table, added in zip(old, tables[index] or repeat(()), strict=False)
                ]
            if req_id in self._unsent:
                self.brought_back[index] = [[*table] for table in tables[index]]
        self._unsent.difference_update(listed)
        return tables

    def _difference(self, listed: list[str], scheduled: dict[str, int]) -> tuple[tuple[int, ...], int, list[str]]:
        """A scheduler mostly keeps its order, and adds at the end."""
        last, self._listed = self._listed, listed
        if listed == last:
            return (), len(last), []
        gone = tuple(compress(count(), map(not_, map(scheduled.__contains__, last))))
        for index in reversed(gone):
            del last[index]
        if listed[: len(last)] == last:
            return gone, len(last), listed[len(last) :]
        return (), 0, [*listed]
