"""A worker's whole state as one message, for a sidecar that lacks it."""

from itertools import islice
from typing import Any

import numpy as np

from slotwise.planner.arrays import Int32Grid, Int32s
from slotwise.planner.errors import WireError
from slotwise.planner.format import Array, Field, Format, Message, Tag, named_items
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.requests.delta import id_hash
from slotwise.planner.requests.ownership import MAX_WRITER_BYTES, link_all
from slotwise.planner.requests.state import NUM_ROWS, NUM_STEPS, NUM_TABLES, RequestState
from slotwise.planner.settings.fields import Settings

_BY_ROW = "num_prompt_tokens", "num_output_tokens", "num_draft_tokens", "context_lens"  # As named in the state too.


class _Tables(Message):
    _tag = Tag(b"sw1snap.")
    num_steps = Field[int](dtype="uint64")
    num_reqs = Field[int]()
    num_block_ids = Field[int]()
    num_rows = Field[int]()
    num_id_bytes = Field[int]()
    rows = Array("int32", "num_reqs")
    num_blocks = Array("int32", "num_reqs, num_kv_groups")
    block_ids = Array("int32", "num_block_ids")  # Request by request, then group by group.
    num_draft_tokens = Array("int32", "num_reqs")  # In the last step.
    row_order = Array("int32", "num_rows")  # The last batch's fixed rows.
    ids = Array("uint8", "num_id_bytes")


class Snapshot(_Tables):
    """A worker that keeps no mirror of the guard leaves this second part out. It then reads as zeros."""

    _guard_tag = Tag(b"sw1guard")
    num_marks = Field[int]()
    num_writer_bytes = Field[int]()
    marks = Array("int64", "num_marks, 4")  # Fixed row, KV group, column and the step of the write.
    num_prompt_tokens = Array("int32", "num_reqs")
    num_output_tokens = Array("int32", "num_reqs")
    context_lens = Array("int32", "num_reqs")
    write_floors = Array("int32", "num_reqs")
    writer_ids = Array("uint8", "num_writer_bytes")  # Each ends with NUL. That of a copy is empty.

    def __init__(self, config: Settings, data: bytes | bytearray) -> None:
        first = _Tables(_format_of(_Tables, config), bytearray(data))
        if first._format.locate(first._data)[1] == len(data):
            values = {item.name: getattr(first, item.name, 0) for item in named_items(Snapshot)}
            data = _format_of(Snapshot, config).pack(**values)
        super().__init__(_format_of(Snapshot, config), bytearray(data))

    @property
    def req_ids(self) -> dict[int, str]:
        """By fixed row."""
        ids = self.ids.tobytes().decode().split("\0") if self.num_id_bytes else []
        return dict(zip(self.rows.tolist(), ids, strict=True))

    @property
    def writers(self) -> list[str | None]:
        return [each or None for each in self.writer_ids.tobytes().decode(errors="ignore").split("\0")[:-1]]

    def tables_by_id(self) -> dict[str, list[list[int]]]:
        return dict(zip(self.req_ids.values(), split_tables(self.num_blocks, self.block_ids), strict=True))


def _format_of(kind: type[Message], config: Settings) -> Format:
    return Format(kind, {"num_kv_groups": len(config.kv_groups)})


def split_tables(counts: Int32Grid, block_ids: Int32s) -> list[list[list[int]]]:
    """By request, and then by KV group."""
    ids = iter(block_ids.tolist())
    return [[list(islice(ids, count)) for count in request_counts] for request_counts in counts.tolist()]


def pack_snapshot(
    config: Settings, req_ids: list[str], marks: list[tuple[int, int, int, str | None, int]], **values: Any
) -> bytearray:
    """A mark is a fixed row, a KV group, a column, the writer and its step. `values` has the other arrays."""
    ids = "\0".join(req_ids).encode()
    writers = b"".join((writer or "").encode()[:MAX_WRITER_BYTES] + b"\0" for *_, writer, _ in marks)
    return _format_of(Snapshot, config).pack(
        num_reqs=len(req_ids),
        num_block_ids=len(values["block_ids"]),
        num_rows=len(values["row_order"]),
        num_id_bytes=len(ids),
        num_marks=len(marks),
        num_writer_bytes=len(writers),
        ids=np.frombuffer(ids, np.uint8),
        marks=np.reshape([(*place, step) for *place, _, step in marks], (-1, 4)),
        writer_ids=np.frombuffer(writers, np.uint8),
        **values,
    )


def take_snapshot(state: RequestState) -> bytearray:
    arrays, owners = state.arrays, state.arrays.owners
    rows = np.flatnonzero(arrays.tracked)
    num_blocks = arrays.num_blocks[:, rows].T
    marked = np.argwhere((owners.marked_columns > 0) & arrays.tracked).tolist()
    return pack_snapshot(
        state.config,
        [*map(state.req_ids.__getitem__, rows.tolist())],
        [(row, group, *state.mark_on(group, row)) for group, row in marked],
        num_steps=state.num_steps,
        rows=rows,
        num_blocks=num_blocks,
        block_ids=arrays.block_ids.take(_entries(state, rows, num_blocks)),
        row_order=state.row_order,
        write_floors=owners.write_floors[rows],
        **{name: getattr(arrays, name)[rows] for name in _BY_ROW},
    )


def restore_snapshot(state: RequestState, data: bytes | bytearray) -> None:
    """A snapshot that is refused changes nothing."""
    snapshot, arrays, owners = Snapshot(state.config, data), state.arrays, state.arrays.owners
    _check(state.config, snapshot)
    rows, blocks = snapshot.rows, snapshot.block_ids
    forget_requests(state)
    state.req_ids = snapshot.req_ids
    for row, req_id in state.req_ids.items():
        packed = req_id.encode()
        arrays.ids[row, : len(packed)] = np.frombuffer(packed, np.uint8)
        arrays.id_lens[row], arrays.id_hashes[row] = len(packed), id_hash(packed)
    for name in _BY_ROW:
        getattr(arrays, name)[rows] = getattr(snapshot, name)
    arrays.tracked[rows] = owners.contested[rows] = True
    owners.write_floors[rows] = snapshot.write_floors
    arrays.table_serials[rows] = arrays.counters[NUM_TABLES] + 1 + np.arange(len(rows))
    arrays.num_blocks[:, rows] = snapshot.num_blocks.T
    arrays.row_order[: snapshot.num_rows] = snapshot.row_order
    arrays.counters[NUM_STEPS], arrays.counters[NUM_ROWS] = snapshot.num_steps, snapshot.num_rows
    arrays.counters[NUM_TABLES] += len(rows)

    entries = _entries(state, rows, snapshot.num_blocks)
    arrays.block_ids.put(entries, blocks)
    is_held = (blocks != owners.null_block) & (owners.spans[entries // arrays.block_ids[0].size] > 0)
    link_all(owners, 1 + entries[is_held], blocks[is_held])
    for (row, group, column, step), writer in zip(snapshot.marks.tolist(), snapshot.writers, strict=True):
        packed = (writer or "").encode()[:MAX_WRITER_BYTES]
        owners.marked_columns[group, row], owners.marked_steps[group, row] = column + 1, step
        owners.writer_lens[group, row], owners.writer_ids[group, row, : len(packed)] = len(packed), [*packed]


def forget_requests(state: RequestState) -> None:
    arrays, owners = state.arrays, state.arrays.owners
    rows = np.flatnonzero(arrays.tracked)
    entries = _entries(state, rows, arrays.num_blocks[:, rows].T)
    # Only what was in use is cleared, so that the pages that were never touched still cost nothing.
    owners.links[1 + entries] = owners.heads[arrays.block_ids.take(entries) & (len(owners.heads) - 1)] = 0
    for array in (arrays.tracked, arrays.num_draft_tokens, arrays.num_blocks, owners.marked_columns):
        array[...] = 0
    arrays.counters[NUM_ROWS] = 0


def _entries(state: RequestState, rows: Any, num_blocks: Any) -> Any:
    """Where the tables of these rows lie in the state's flattened `block_ids`, in a snapshot's order."""
    num_groups, num_rows, width = state.arrays.block_ids.shape
    starts, counts = ((np.arange(num_groups) * num_rows + rows[:, None]) * width).ravel(), num_blocks.ravel()
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def _check(config: Settings, snapshot: Snapshot) -> None:
    """Kernels trust the state, so a snapshot must prove all that accepted steps would have."""

    def within(values: Any, end: Any) -> bool:
        return bool(((values >= 0) & (values < end)).all())

    def distinct(values: Int32s) -> bool:
        return len(np.unique(values)) == len(values)

    snapshot.require_whole()
    rows, order = snapshot.rows, snapshot.row_order
    if len(rows) > config.max_tracked_requests or len(order) > config.max_num_seqs:
        raise WireError("holds more requests than the config allows", "snapshot")
    sound = {
        "num_steps": snapshot.num_steps < 2**62,
        "rows": within(rows, config.max_tracked_requests) and distinct(rows),
        "req_ids": _has_distinct_ids(snapshot),
        "num_blocks": within(snapshot.num_blocks, np.array(config.table_widths, np.int32) + 1)
        and snapshot.num_blocks.sum(dtype=np.int64) == len(snapshot.block_ids),
        "block_ids": within(snapshot.block_ids, config.num_blocks),
        "num_draft_tokens": within(
            snapshot.num_draft_tokens, np.where(np.isin(rows, order), config.decode_query_len, 1)
        ),
        "row_order": distinct(order) and np.isin(order, rows).all(),
        "context_lens": within(snapshot.context_lens, config.max_model_len),
        "write_floors": within(snapshot.write_floors, config.max_model_len + config.prefix_replay_tokens),
        "marks": snapshot.num_marks <= snapshot.num_blocks.size and _has_sound_marks(snapshot),
    }
    for field, is_sound in sound.items():
        if not is_sound:
            raise WireError("in the snapshot is out of range or inconsistent", field)


def _has_distinct_ids(snapshot: Snapshot) -> bool:
    try:
        ids = (
            snapshot.req_ids.values() if snapshot.num_id_bytes <= snapshot.num_reqs * (4 * MAX_ID_LENGTH + 1) else [""]
        )
    except ValueError:  # They are not UTF-8, or not one for each row.
        return False
    return len(set(ids)) == len(ids) and all(0 < len(each) <= MAX_ID_LENGTH for each in ids)


def _has_sound_marks(snapshot: Snapshot) -> bool:
    if snapshot.num_writer_bytes > snapshot.num_marks * (MAX_WRITER_BYTES + 1):
        return False
    lengths = dict(zip(snapshot.rows.tolist(), snapshot.num_blocks.tolist(), strict=True))
    return len(snapshot.writers) == snapshot.num_marks and all(
        0 <= group < len(lengths.get(row, ())) and 0 <= column < lengths[row][group]
        for row, group, column, _ in snapshot.marks.tolist()
    )
