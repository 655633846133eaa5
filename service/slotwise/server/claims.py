"""The most memory that each kind of work can add, and the claims of one worker."""

import mmap
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from slotwise.planner.config import Config
from slotwise.planner.core import Pipeline
from slotwise.planner.errors import NoRoomError
from slotwise.planner.limits import MAX_BUCKETS
from slotwise.planner.requests.ownership import num_lists
from slotwise.planner.settings.profiles import PROFILES
from slotwise.server.memory import Memory, return_freed_memory
from slotwise.wire import MAX_MESSAGE_BYTES

Result = TypeVar("Result")

# A worker's standing claim covers messages and plans up to these sizes.
SMALL_MESSAGE_BYTES, SMALL_PLAN_BYTES = 2**17, 2**19
# Bytes of memory for each byte of: a message that gRPC receives, a packed step or snapshot, a plan with its copies,
# and anything that becomes Python objects.
RECEIVING, UNPACKING, PLANNING, PARSING = 3, 24, 8, 72
_BYTES_PER_BUCKET = 200
_HUGE_MESSAGE_BYTES = 2**24
_SMALLEST_MESSAGE_LIMIT = 2**22  # gRPC's own default.


def message_limit(memory: Memory, num_threads: int) -> int:
    """gRPC reads a message whole before anyone can refuse it, and every thread may be reading one."""
    return min(max(memory.limit // ((RECEIVING + 1) * num_threads), _SMALLEST_MESSAGE_LIMIT), MAX_MESSAGE_BYTES)


def generating_bytes(settings: object) -> int:
    """A few settings can ask for the most buckets that there may be."""
    if not isinstance(settings, dict) or (settings.get("prompt_buckets") and settings.get("decode_buckets")):
        return 0
    profile = PROFILES.get(str(settings.get("profile")), {})
    return 2 * MAX_BUCKETS * _BYTES_PER_BUCKET * ("padded" in (settings.get("layout"), profile.get("layout")))


def first_touch_bytes(config: Config, num_reqs: int) -> int:
    """What even a short message can make resident: a page of each table of each request, and the scratch space."""
    per_table = min(12 * (max(config.table_widths) + 16), 2 * mmap.PAGESIZE)
    runs = config.max_num_batched_tokens // min(group.block_size for group in config.kv_groups)
    by_block = 4 * num_lists(config) + 4 * config.num_blocks * config.contiguous_pa
    return num_reqs * (len(config.kv_groups) * per_table + mmap.PAGESIZE) + 64 * runs + by_block


def standing_bytes(config: Config) -> int:
    messages = UNPACKING * SMALL_MESSAGE_BYTES + PLANNING * SMALL_PLAN_BYTES
    return messages + first_touch_bytes(config, config.max_num_seqs)


class Claims:
    """What a pipeline claims for one message beyond its standing claim. They last until `release`."""

    def __init__(self, memory: Memory, pipeline: Pipeline, bytes_per_plan_byte: int = PLANNING) -> None:
        self._memory, self._pipeline, self._factor = memory, pipeline, bytes_per_plan_byte
        self._held, self._room = ExitStack(), 0
        self.release()

    def add(self, num_bytes: int, what: str) -> None:
        self._held.enter_context(self._memory.claim(num_bytes, what))

    def for_message(self, length: int) -> None:
        if length > _HUGE_MESSAGE_BYTES:
            return_freed_memory()
        if length > SMALL_MESSAGE_BYTES:
            self.add(UNPACKING * length, f"a message of {length} bytes")

    def make_room(self, error: NoRoomError) -> None:
        """At least twice as much as before, since a plan's later batches are not sized yet."""
        room = max(error.num_bytes, 2 * self._room)
        self.add(self._factor * (room - self._room), f"a plan of {error.num_bytes} bytes")
        self._room = room
        self._pipeline.set_room(room)

    def planning(self, plan: Callable[[], Result]) -> Result:
        while True:
            try:
                return plan()
            except NoRoomError as error:
                self.make_room(error)

    def release(self) -> None:
        self._held.close()
        self._room = SMALL_PLAN_BYTES
        self._pipeline.set_room(SMALL_PLAN_BYTES)
