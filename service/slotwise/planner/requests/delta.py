"""A step as the kernels and the wire see it: by fixed row, not by id."""

import struct
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from slotwise.planner.arrays import UInt8s
from slotwise.planner.format import Array, Field, Format, Message, Tag, kernel_view
from slotwise.planner.kernel import kernel
from slotwise.planner.limits import INT32_MAX, MAX_ID_LENGTH
from slotwise.planner.shape import GRAPH_MODES

# How a listed request enters the step.
RUNNING = 0  # Known, and its new blocks are appended.
NEW = 1  # Takes a free fixed row.
RESUMED = 2  # Known, and its new blocks replace the table.


class Copies(Message):
    """Follows a delta, if the step has any. The worker makes them before its forward pass."""

    _tag = Tag(b"sw1copy.")
    num_copies = Field[int]()
    pairs = Array("int32", "num_copies, 2")  # Source and destination block.


COPIES_FORMAT = Format(Copies, {})


class Delta(Message):
    """The arrays are in the order listed."""

    _tag = Tag(b"sw1step.")
    number = Field[int](dtype="uint64")
    num_reqs = Field[int]()
    num_block_ids = Field[int]()
    num_finished = Field[int]()
    num_id_bytes = Field[int]()
    agreed_tokens = Field[int]()  # 0 unless data-parallel ranks have agreed on a shape.
    agreed_mode = Field(tuple(range(len(GRAPH_MODES))))
    rows = Array("int32", "num_reqs")
    admission = Array("int32", "num_reqs")
    num_prompt_tokens = Array("int32", "num_reqs")
    num_output_tokens = Array("int32", "num_reqs")
    num_computed_tokens = Array("int32", "num_reqs")  # As the scheduler sent it, before the async-draft correction.
    num_scheduled_tokens = Array("int32", "num_reqs")
    num_draft_tokens = Array("int32", "num_reqs")
    num_rejected_tokens = Array("int32", "num_reqs")  # ABSENT where the worker gave none.
    num_new_blocks = Array("int32", "num_reqs, num_kv_groups")
    new_block_ids = Array("int32", "num_block_ids")  # Request by request, then group by group.
    finished_rows = Array("int32", "num_finished")
    new_ids = Array("uint8", "num_id_bytes")  # UTF-8, separated by NUL.

    def __init__(self, format: Format, data: bytearray, known_ids: Mapping[int, str]) -> None:
        """`known_ids` are by fixed row, as they were before this step. The mapping must never change."""
        self._format, self._data, self.known_ids = format, data, known_ids

    @cached_property
    def new_req_ids(self) -> dict[int, str]:
        """By fixed row."""
        if not (num_id_bytes := self.num_id_bytes):
            return {}
        # The sidecar asks between two steps, so this finds the three arrays without locating the others.
        num_reqs, per_request = self.num_reqs, 8 + self._format.constants["num_kv_groups"]
        rows, admission = np.ndarray((2, num_reqs), np.int32, self._data, HEADER.size)
        start = HEADER.size + 4 * (per_request * num_reqs + self.num_block_ids + self.num_finished)
        ids = self._data[start : start + num_id_bytes].decode().split("\0")
        return dict(zip(rows[admission == NEW].tolist(), ids, strict=True))

    @property
    def block_copies(self) -> list[list[int]]:
        end = self._format.locate(self._data)[1]
        rest = self._data[end + -end % 8 :]
        return Copies(COPIES_FORMAT, rest).pairs.tolist() if rest else []

    @cached_property
    def req_ids(self) -> Sequence[str]:
        ids = {**self.known_ids, **self.new_req_ids}
        return [ids.get(row, "") for row in self.rows.tolist()]


DeltaView, CopiesView = kernel_view(Delta), kernel_view(Copies)
HEADER = struct.Struct("<2Q6I")  # The worker packs a delta at every step, which is too often to look at its format.


@kernel
def count_ids(packed: UInt8s) -> int:
    """The number of ids, or -1 unless each is valid UTF-8 of an allowed length."""
    num_ids = length = num_owed = 0
    low, high = 0x80, 0xBF  # The range of the next continuation byte. It is narrower after some first bytes.
    for byte in packed:
        if num_owed:
            if not low <= byte <= high:
                return -1
            num_owed, low, high = num_owed - 1, 0x80, 0xBF
        elif byte == 0 and length:
            num_ids, length = num_ids + 1, 0
        elif byte == 0 or 0x80 <= byte < 0xC2 or byte > 0xF4 or length == MAX_ID_LENGTH:
            return -1
        else:
            length, num_owed = length + 1, int(byte >= 0xC2) + int(byte >= 0xE0) + int(byte >= 0xF0)
            low = 0xA0 if byte == 0xE0 else 0x90 if byte == 0xF0 else 0x80
            high = 0x9F if byte == 0xED else 0x8F if byte == 0xF4 else 0xBF
    return -1 if num_owed or (len(packed) and not length) else num_ids + (length > 0)


@kernel
def id_end(packed: UInt8s, start: int) -> int:
    while start < len(packed) and packed[start]:
        start += 1
    return start


@kernel
def id_hash(req_id: UInt8s | bytes) -> int:
    total = 0
    for byte in req_id:
        total = (total * 1_000_003 + byte) & INT32_MAX
    return total
