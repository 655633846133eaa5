"""The sidecar's wait for a step, compiled, so that a plain one is answered without Python or its lock."""

import socket
import struct
from typing import Any

import numpy as np
from numba import types

from slotwise.planner.arrays import Int64s
from slotwise.planner.delta import NUM_REQUEST_COLUMNS
from slotwise.planner.kernel import Fields, entry_point, kernel
from slotwise.planner.settings import Settings
from slotwise.wire import packed
from slotwise.wire.mailbox import HEADER_WORDS, KIND, NOTHING_YET, PLAN, STEP, Words, collect, copy_words, now, post
from slotwise.wire.packed_planner import Workspace, plan_into

_recv: Any = types.ExternalFunction("recv", types.intp(types.intc, types.voidptr, types.uintp, types.intc))
_send: Any = types.ExternalFunction("send", types.intp(types.intc, types.voidptr, types.uintp, types.intc))
_signed: Any = np.int64

_RING_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_RING = HEADER_WORDS - 1  # A word of the private header for the doorbell's byte.
_STEP_WORDS = packed.STEP.size // 4
(_STEP_TAG,) = struct.unpack("<q", packed.STEP_TAG)


@entry_point
def await_message(doorbell: int, inbox: Words, outbox: Words, private: Words, spin_ns: int) -> tuple[int, int]:
    return _await_message(doorbell, inbox, outbox, private, spin_ns)


@entry_point
def answer_message(
    doorbell: int,
    inbox: Words,
    outbox: Words,
    private: Words,
    spin_ns: int,
    number: int,
    fields: Fields,
    num_answered: Int64s,
) -> tuple[int, int, int, int]:
    """As `await_message`, and then the plan's bytes and nanoseconds. Those are 0 if the caller is to answer."""
    length, waited_ns = _await_message(doorbell, inbox, outbox, private, spin_ns)
    started, step = now(private), private[HEADER_WORDS:]
    if length < 4 * _STEP_WORDS or private[KIND] != STEP:
        return length, waited_ns, 0, 0
    tag, its_number = step[:4].view(np.int64)[0], step[:4].view(np.int64)[1]
    num_reqs, num_block_ids, num_finished = _signed(step[4]), _signed(step[5]), _signed(step[6])
    id_bytes, agreed_tokens, num_groups = step[7], step[8], len(Settings(*fields[0]).block_sizes)
    end = _STEP_WORDS + (NUM_REQUEST_COLUMNS + num_groups) * num_reqs + num_block_ids + num_finished
    if tag != _STEP_TAG or its_number != number or 4 * end + id_bytes != length or agreed_tokens:
        return length, waited_ns, 0, 0
    values = step[_STEP_WORDS:end].view(np.int32)
    num_bytes = plan_into((values, num_reqs, num_groups, num_block_ids, num_finished), number, fields)
    if not num_bytes:
        return length, waited_ns, 0, 0

    # Kernels index with what they have written, so the plan is made in private, where the worker cannot change it.
    copy_words(Workspace(*fields[3]).out.view(np.uint32), outbox[HEADER_WORDS:], num_bytes // 4)
    num_answered[0] += 1
    planned_ns = now(private) - started
    if post(outbox, inbox, PLAN, num_bytes):
        _send(doorbell, private[_RING:].ctypes.data, 1, _RING_FLAGS)
    return length, waited_ns, num_bytes, planned_ns


@kernel
def _await_message(doorbell: int, inbox: Words, outbox: Words, private: Words, spin_ns: int) -> tuple[int, int]:
    """What `collect` returned, and how long it took. NOTHING_YET means that the doorbell closed, or a signal came."""
    started = now(private)
    while True:
        length, spin_ns = collect(inbox, outbox, private, spin_ns), 0
        if length != NOTHING_YET or _recv(doorbell, private[_RING:].ctypes.data, 1, 0) <= 0:
            return length, now(private) - started
