"""A worker's whole state as one message, for a sidecar that lacks it."""

from itertools import islice

import numpy as np

from slotwise.planner.arrays import Int32Grid, Int32s
from slotwise.planner.errors import WireError
from slotwise.planner.format import Array, Field, Format, Message, Tag
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.requests.state import NUM_ROWS, NUM_STEPS, NUM_TABLES, RequestState
from slotwise.planner.settings.fields import Settings


class Snapshot(Message):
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

    def __init__(self, config: Settings, data: bytes | bytearray) -> None:
        super().__init__(snapshot_format(config), bytearray(data))

    @property
    def req_ids(self) -> dict[int, str]:
        """By fixed row."""
        ids = self.ids.tobytes().decode().split("\0", self.num_reqs) if self.num_id_bytes else []
        return dict(zip(self.rows.tolist(), ids, strict=True))

    def tables_by_id(self) -> dict[str, list[list[int]]]:
        return dict(zip(self.req_ids.values(), split_tables(self.num_blocks, self.block_ids), strict=True))


def snapshot_format(config: Settings) -> Format:
    return Format(Snapshot, {"num_kv_groups": len(config.kv_groups)})


def split_tables(counts: Int32Grid, block_ids: Int32s) -> list[list[list[int]]]:
    """By request, and then by KV group."""
    ids = iter(block_ids.tolist())
    return [[list(islice(ids, count)) for count in request_counts] for request_counts in counts.tolist()]


def take_snapshot(state: RequestState) -> bytearray:
    arrays = state.arrays
    rows = np.flatnonzero(arrays.tracked)
    num_blocks = arrays.num_blocks[:, rows].T
    tables = [arrays.block_ids[group, rows[index], :count] for (index, group), count in np.ndenumerate(num_blocks)]
    ids = "\0".join(map(state.req_ids.__getitem__, rows.tolist())).encode()
    return snapshot_format(state.config).pack(
        num_steps=state.num_steps,
        num_reqs=len(rows),
        num_block_ids=int(num_blocks.sum()),
        num_rows=len(state.row_order),
        num_id_bytes=len(ids),
        rows=rows,
        num_blocks=num_blocks,
        block_ids=np.concatenate([np.zeros(0, np.int32), *tables]),
        num_draft_tokens=arrays.num_draft_tokens[rows],
        row_order=state.row_order,
        ids=np.frombuffer(ids, np.uint8),
    )


def restore_snapshot(state: RequestState, data: bytes | bytearray) -> None:
    """A snapshot that is refused changes nothing."""
    snapshot, arrays = Snapshot(state.config, data), state.arrays
    _check(state.config, snapshot)
    rows = snapshot.rows
    forget_requests(state)
    state.req_ids = snapshot.req_ids
    arrays.tracked[rows] = True
    arrays.num_draft_tokens[rows] = snapshot.num_draft_tokens
    arrays.table_serials[rows] = arrays.counters[NUM_TABLES] + 1 + np.arange(len(rows))
    arrays.num_blocks[:, rows] = snapshot.num_blocks.T
    arrays.row_order[: snapshot.num_rows] = snapshot.row_order
    arrays.counters[NUM_STEPS], arrays.counters[NUM_ROWS] = snapshot.num_steps, snapshot.num_rows
    arrays.counters[NUM_TABLES] += len(rows)
    start = 0
    for (index, group), count in np.ndenumerate(snapshot.num_blocks):
        arrays.block_ids[group, rows[index], :count] = snapshot.block_ids[start : start + count]
        start += int(count)


def forget_requests(state: RequestState) -> None:
    state.arrays.tracked[:], state.arrays.num_draft_tokens[:], state.arrays.counters[NUM_ROWS] = False, 0, 0


def _check(config: Settings, snapshot: Snapshot) -> None:
    """Kernels trust the state, so a snapshot must prove all that accepted steps would have."""

    def within(values: Int32s, end: int | Int32s) -> bool:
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
    }
    for field, is_sound in sound.items():
        if not is_sound:
            raise WireError("in the snapshot is out of range or inconsistent", field)


def _has_distinct_ids(snapshot: Snapshot) -> bool:
    try:
        ids = snapshot.req_ids.values()
    except ValueError:  # They are not UTF-8, or not one for each row.
        return False
    return len(set(ids)) == len(ids) and all(0 < len(each) <= MAX_ID_LENGTH for each in ids)
