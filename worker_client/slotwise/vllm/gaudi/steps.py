"""From a SchedulerOutput to a step whose block ids are those of the device's cache."""

from typing import Any

from slotwise.planner.step import Step
from slotwise.vllm.adapter.gaudi_rows import GaudiRows
from slotwise.vllm.adapter.outputs import by_request, listed_columns
from slotwise.vllm.steps import packed_step


class DeviceSteps:
    """The runner has taken each step in already, so it can supply any table that the planner has wrong."""

    def __init__(self, rows: GaudiRows) -> None:
        self._rows = rows
        self._outdated: set[str] = set()  # They bring whole tables when they next run.
        self._finished: set[str] = set()  # The planner has yet to take these in.
        self.start_afresh()

    def start_afresh(self) -> None:
        """For when the runner has run a step that the planner has not taken in."""
        self._outdated = {req_id for req_id, _ in self._rows.tables()}
        self._finished |= self._outdated

    def make(self, output: Any) -> Step:
        _, _, finished = by_request(output)
        self._finished |= finished
        self._outdated -= finished
        listed, outputs, computed, tables, arrivals = listed_columns(output)
        if moved := self._rows.take_moved_blocks():
            self._follow_defragmenter(moved, dict(zip(listed, tables, strict=True)))
        if self._outdated:
            tables = [*tables]
            for index, req_id in enumerate(listed):
                if req_id in self._outdated:
                    arrivals[index], table = self._rows.prompt_and_table(req_id)
                    tables[index] = [table]
            arrivals = dict(sorted(arrivals.items()))
        if places := self._rows.places:
            tables = [groups and [[*map(places.__getitem__, groups[0])]] for groups in tables]
        return packed_step(output, (listed, outputs, computed, tables, arrivals), tuple(self._finished))

    def commit(self, step: Step) -> None:
        self._finished.clear()
        if self._outdated:
            self._outdated.difference_update(step.req_ids)

    def _follow_defragmenter(self, moved: set[int], new_blocks: dict[str, Any]) -> None:
        """Mostly it has moved only blocks that are new in this step, which the planner has not heard of."""
        for req_id, table in self._rows.tables():
            if not moved.isdisjoint(table):
                (added,) = new_blocks.get(req_id) or [()]
                if not moved.isdisjoint(table[: len(table) - len(added)]):
                    self._outdated.add(req_id)
