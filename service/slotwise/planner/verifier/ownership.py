"""Who holds each KV block from step to step, and whether a request is about to run on one that it has lost."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from slotwise.planner.verifier.row import oldest_position, tokens_per_block

if TYPE_CHECKING:
    from slotwise.planner.config import Config


class Fault(NamedTuple):
    victim: str
    kv_group: int
    column: int
    block: int
    problem: str

    def __str__(self) -> str:
        return f"request {self.victim!r}: block_ids: block {self.block} of KV group {self.kv_group} {self.problem}"


class _Table:
    """One request's blocks in one KV group."""

    def __init__(self, req_id: str, group: int) -> None:
        self.req_id, self.group = req_id, group
        self.blocks: list[int] = []
        self.columns: dict[int, list[int]] = {}  # Where each block stands, in rising order.
        # The blocks written since the request last ran, each with a column that the write did not harm, or -1.
        # The values are the table's length at the time, since later columns came after the write, and the problem.
        self.marks: dict[tuple[int, int], tuple[int, str]] = {}

    def find(self, block: int, among: range, but: int = -1) -> int | None:
        """A column that has this block. A window can reuse a block in any number of columns, so this bisects."""
        columns = self.columns.get(block, [])
        start = bisect_left(columns, among.start)
        return next((column for column in columns[start : start + 2] if column in among and column != but), None)

    def take_marks(self, needed: list[range]) -> list[Fault]:
        """Clear the marks, and return a fault for each that falls on a needed column."""
        faults = []
        for (block, unharmed), (length, problem) in self.marks.items():
            for columns in needed:
                if (column := self.find(block, range(columns.start, min(columns.stop, length)), unharmed)) is not None:
                    faults.append(Fault(self.req_id, self.group, column, block, problem))
        self.marks.clear()
        return faults


class _Run(NamedTuple):
    """A scheduled request's positions in this step."""

    context: int
    end: int
    first_write: int


class Ownership:
    """Frees are not announced, so a write only marks a block's other holders. The fault comes when one needs it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._tables: dict[str, list[_Table]] = {}
        self._holders: dict[int, dict[_Table, None]] = {}  # Ordered sets, over all guarded groups.
        # A request's tokens below this position are in the cache already, so running them again writes nothing new.
        self.write_floors: dict[str, int] = {}
        self._prompts: dict[str, int] = {}

    def block_ids(self, req_id: str) -> list[list[int]]:
        return [table.blocks for table in self._tables[req_id]]

    def resume(self, request: Mapping[str, Any]) -> None:
        """Take in one request of a state in its JSON form."""
        req_id = request["id"]
        self._replace(req_id, request["block_ids"])
        self.write_floors[req_id], self._prompts[req_id] = request["write_floor"], request["num_prompt_tokens"]
        for mark in request["marks"]:
            table, column = self._tables[req_id][mark["kv_group"]], mark["column"]
            table.marks[table.blocks[column], -1] = column + 1, _written_by(mark["writer"])

    def take(self, step: Mapping[str, Any]) -> list[Fault]:
        """Take in a step in its JSON form, whether or not it has faults, and return them."""
        for req_id in step.get("finished") or ():
            self._forget(req_id)
        runs: dict[str, _Run] = {}
        replaced: dict[str, list[_Table]] = {}  # For each arrival, its old tables if it is streaming input.
        old_lengths: dict[_Table, int] = {}
        for request in step.get("requests") or ():
            req_id = request["id"]
            context = request["num_computed_tokens"] - (request.get("num_rejected_tokens") or 0)
            old_prompt = self._prompts.get(req_id, 0)
            prompt = request.get("num_prompt_tokens") or old_prompt
            if request.get("block_ids") is not None:
                replaced[req_id] = self._tables.get(req_id, []) if prompt != old_prompt else []
                self._replace(req_id, request["block_ids"])
                old_lengths |= dict.fromkeys(self._tables[req_id], 0)
                self.write_floors[req_id] = context + self._config.prefix_replay_tokens
            for table, blocks in zip(self._tables[req_id], request.get("new_block_ids") or (), strict=False):
                old_lengths[table] = len(table.blocks)
                self._append(table, blocks)
            self._prompts[req_id] = prompt
            floor = self.write_floors[req_id] = max(self.write_floors[req_id], context)
            runs[req_id] = _Run(context, context + request["num_scheduled_tokens"], floor)

        groups = self._config.kv_groups
        running = [table for req_id in runs for table in self._tables[req_id] if groups[table.group].guarded]
        faults: list[Fault] = []
        for table in running:
            # While a request waited, all from its first needed column on was its own, even what it now skips.
            first = min(columns.start for columns in self._needed(table, runs[table.req_id]))
            faults += table.take_marks([range(first, len(table.blocks))])

        destinations = {destination for _, destination in step.get("block_copies") or ()}
        for block in destinations:
            for holder in self._holders.get(block, ()):
                if length := old_lengths.get(holder, len(holder.blocks)):
                    holder.marks[block, -1] = length, _written_by(None)
        for table in running:
            self._mark_writes(table, runs, replaced)

        for table in running:
            run = runs[table.req_id]
            faults += table.take_marks(self._needed(table, run))
            faults += self._null_blocks(table, run)
            if table.req_id in replaced and self._config.prefix_match_unit:
                faults += self._missing_copy(table, run, replaced[table.req_id], destinations)
        return faults

    def _forget(self, req_id: str) -> None:
        self.write_floors.pop(req_id, None)
        self._prompts.pop(req_id, None)
        for table in self._tables.pop(req_id, ()):
            for block in table.columns:
                self._holders.get(block, {}).pop(table, None)

    def _replace(self, req_id: str, block_ids: Sequence[Sequence[int]]) -> None:
        self._forget(req_id)
        self._tables[req_id] = [_Table(req_id, group) for group in range(len(block_ids))]
        for table, blocks in zip(self._tables[req_id], block_ids, strict=True):
            self._append(table, blocks)

    def _append(self, table: _Table, blocks: Sequence[int]) -> None:
        for block in blocks:
            table.columns.setdefault(block, []).append(len(table.blocks))
            table.blocks.append(block)
            if block != self._config.null_block and self._config.kv_groups[table.group].guarded:
                self._holders.setdefault(block, {})[table] = None

    def _written(self, table: _Table, run: _Run) -> range:
        """Columns past the step's own tokens count too, since a drafter writes there."""
        group, length = self._config.kv_groups[table.group], len(table.blocks)
        span = tokens_per_block(self._config, table.group)
        if group.recurrent:
            return range(max(min((run.end - 1) // span, length - 1 - group.num_speculative_blocks), 0), length)
        return range(run.first_write // span, length)

    def _mark_writes(self, table: _Table, runs: dict[str, _Run], arrivals: Mapping[str, object]) -> None:
        is_attention = not self._config.kv_groups[table.group].recurrent
        span = tokens_per_block(self._config, table.group)
        for column in self._written(table, runs[table.req_id]):
            block = table.blocks[column]
            for holder in self._holders.get(block, ()):
                # A request may arrive with a prefix hit on a block that another fills in this very step.
                is_hit = (
                    is_attention
                    and holder.group == table.group
                    and holder.req_id in arrivals
                    and (column + 1) * span <= runs[holder.req_id].first_write
                )
                unharmed = column if holder is table or is_hit else -1
                if holder.columns[block] != [unharmed]:
                    holder.marks[block, unharmed] = len(holder.blocks), _written_by(table.req_id)

    def _needed(self, table: _Table, run: _Run) -> list[range]:
        group, span = self._config.kv_groups[table.group], tokens_per_block(self._config, table.group)
        if not group.recurrent:
            return [range(oldest_position(group, run.context) // span, len(table.blocks))]
        written = self._written(table, run)
        previous = min((run.context - 1) // span, written.start)
        return [range(previous, previous + 1), written] if run.context else [written]

    def _null_blocks(self, table: _Table, run: _Run) -> Iterator[Fault]:
        """Columns past the step's last token may still be null."""
        config, group = self._config, self._config.kv_groups[table.group]
        if config.null_block is None:
            return
        span, needed = tokens_per_block(config, table.group), self._needed(table, run)
        if not group.recurrent:
            # A recompute starts its window afresh, so the blocks before it may be gone.
            first = run.context // span if config.prefix_replay_tokens and group.sliding_window else needed[0].start
            needed = [range(first, (run.end - 1) // span + 1)]
        for columns in needed:
            if (column := table.find(config.null_block, columns)) is not None:
                yield Fault(table.req_id, table.group, column, config.null_block, "is the null block")

    def _missing_copy(self, table: _Table, run: _Run, before: list[_Table], destinations: set[int]) -> Iterator[Fault]:
        """A prefix hit that ends inside a block must be copied to a block of the request's own."""
        column, num_hit = divmod(run.context, tokens_per_block(self._config, table.group))
        if num_hit and column in self._written(table, run):
            block = table.blocks[column]
            was_held = bool(before) and before[table.group].blocks[column : column + 1] == [block]
            if block not in destinations and not was_held:
                yield Fault(table.req_id, table.group, column, block, "gets no copy of its prefix hit")


def _written_by(writer: str | None) -> str:
    return "is overwritten by " + ("a block copy" if writer is None else f"request {writer!r}")
