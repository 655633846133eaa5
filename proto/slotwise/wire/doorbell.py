"""The sidecar's end of the doorbell, compiled, so that a plain step is answered without Python or its lock."""

import socket
import struct
import time
from typing import Any

import numpy as np
from numba import types

from slotwise.planner.arrays import Int64s
from slotwise.planner.delta import NUM_REQUEST_COLUMNS
from slotwise.planner.kernel import Fields, entry_point, kernel
from slotwise.planner.settings import Settings
from slotwise.wire import packed
from slotwise.wire.packed_planner import Workspace, plan_into
from slotwise.wire.shared_memory import PLAN, RING, STEP, Words, checksum

_recv: Any = types.ExternalFunction("recv", types.intp(types.intc, types.voidptr, types.uintp, types.intc))
_send: Any = types.ExternalFunction("send", types.intp(types.intc, types.voidptr, types.uintp, types.intc))
_sched_yield: Any = types.ExternalFunction("sched_yield", types.intc())
_clock_gettime: Any = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.voidptr))

_DONTWAIT, _NOSIGNAL, _MONOTONIC = int(socket.MSG_DONTWAIT), int(socket.MSG_NOSIGNAL), time.CLOCK_MONOTONIC
_RING_BYTES, _STEP_BYTES = RING.size, packed.STEP.size
(_STEP_TAG,) = struct.unpack("<q", packed.STEP_TAG)
_signed: Any = np.int64


@entry_point
def await_ring(doorbell: int, spin_ns: int, ring: Words, clock: Int64s) -> tuple[int, int]:
    return _await_ring(doorbell, spin_ns, ring, clock)


@entry_point
def answer_ring(
    doorbell: int,
    spin_ns: int,
    ring: Words,
    clock: Int64s,
    inbox: Words,
    outbox: Words,
    private: Words,
    number: int,
    fields: Fields,
    num_answered: Int64s,
) -> tuple[int, int, int, int]:
    """As `await_ring`, and then the plan's bytes and nanoseconds. Those are 0 if the ring is left to the caller."""
    received, waited_ns = _await_ring(doorbell, spin_ns, ring, clock)
    started, length = _now(clock), _signed(ring[1])
    if received != _RING_BYTES or ring[0] != STEP or not _STEP_BYTES <= length <= 4 * min(len(private), len(inbox)):
        return received, waited_ns, 0, 0
    _copy(inbox, private, (length + 3) // 4)

    tag, its_number = private[:4].view(np.int64)[0], private[:4].view(np.int64)[1]
    num_reqs, num_block_ids, num_finished = _signed(private[4]), _signed(private[5]), _signed(private[6])
    id_bytes, agreed_tokens, num_groups = private[7], private[8], len(Settings(*fields[0]).block_sizes)
    end = _STEP_BYTES // 4 + (NUM_REQUEST_COLUMNS + num_groups) * num_reqs + num_block_ids + num_finished
    is_next_step = tag == _STEP_TAG and its_number == number and 4 * end + id_bytes == length
    if not is_next_step or agreed_tokens or checksum(private, length) != ring[2]:
        return received, waited_ns, 0, 0
    values = private[_STEP_BYTES // 4 : end].view(np.int32)
    num_bytes = plan_into((values, num_reqs, num_groups, num_block_ids, num_finished), number, fields)
    if not num_bytes:
        return received, waited_ns, 0, 0

    plan = Workspace(*fields[3]).out[:num_bytes].view(np.uint32)
    _copy(plan, outbox, len(plan))
    ring[0], ring[1], ring[2], ring[3] = PLAN, num_bytes, checksum(plan, num_bytes), length
    num_answered[0] += 1
    planned_ns = _now(clock) - started
    return _send(doorbell, ring.ctypes.data, _RING_BYTES, _DONTWAIT | _NOSIGNAL), waited_ns, num_bytes, planned_ns


@kernel
def _await_ring(doorbell: int, spin_ns: int, ring: Words, clock: Int64s) -> tuple[int, int]:
    """What recv returned, and how long that took. Waking from sleep takes longer than planning, hence the spin."""
    started, received = _now(clock), -1
    while received < 0 and _now(clock) - started < spin_ns:
        received = _recv(doorbell, ring.ctypes.data, 4 * len(ring), _DONTWAIT)
        if received < 0:
            _sched_yield()  # The worker may be waiting for this very core.
    if received < 0:
        received = _recv(doorbell, ring.ctypes.data, 4 * len(ring), 0)
    return received, _now(clock) - started


@kernel
def _now(clock: Int64s) -> int:
    _clock_gettime(_MONOTONIC, clock.ctypes.data)
    now: int = clock[0] * 1_000_000_000 + clock[1]
    return now


@kernel
def _copy(source: Words, target: Words, count: int) -> None:
    for index in range(count):
        target[index] = source[index]
