"""Passing one message at a time through shared memory, compiled.

A box is a header and then the message, and only its owner writes to it. A system call costs as much as planning
does, so the owner rings the doorbell only for a peer who has said that it is asleep. The reader takes a private
copy and checks it against the header, so bytes that change, or were never finished, are not acted on.
"""

import socket
import time
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from slotwise.planner.arrays import UInt32s
from slotwise.planner.core import Entry, run_entry
from slotwise.planner.kernel import address_of, array_at, copy_bytes, kernel, view
from slotwise.planner.stages import pipeline

SEQUENCE, KIND, LENGTH, CHECKSUM, IS_ASLEEP, NUM_SLEEPS, WAITED_US, NUM_LATE = range(8)
# A worker's totals on this stream, modulo 2^32: the microseconds that it has waited, and the steps that were late.
Waits = tuple[int, int]
HEADER_WORDS = 16  # A cache line.
HEADER_BYTES = 4 * HEADER_WORDS
STEP, SNAPSHOT, PLAN, RESPONSE, FEEDBACK = range(1, 6)  # A response is a serialised AttachResponse.
# What `collect` returns in place of a length.
NOTHING_YET, GARBLED, TOO_LONG = -1, -2, -3
_ANY_LENGTH = 2**32

_sched_yield: Any = types.ExternalFunction("sched_yield", types.intc())
_clock_gettime: Any = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))
_recv: Any = types.ExternalFunction("recv", types.intp(types.intc, types.intp, types.uintp, types.intc))
_send: Any = types.ExternalFunction("send", types.intp(types.intc, types.intp, types.uintp, types.intc))
_MONOTONIC = time.CLOCK_MONOTONIC
# A full doorbell has rung already, and a closed one shows when the answer is awaited.
_RING_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_SPIN_AFTER_RING_NS = 400_000  # The worker rings before it has made its step.
_CLOCK, _RING = 32, 60  # Bytes of the private header that have room for a timespec, and for the doorbell's byte.


class Boxes(NamedTuple):
    inbox: UInt32s
    outbox: UInt32s
    private: UInt32s  # As large as the inbox.


def send_message(boxes_address: int, doorbell: int, kind: int, data: bytearray) -> None:
    """An entry point. The message must fit the outbox."""
    _post(view(Boxes, boxes_address), doorbell, kind, address_of(data), len(data))


def wake_peer(boxes_address: int, doorbell: int) -> None:
    """An entry point, for a worker that is about to make a step. The sidecar then wakes up in the meantime."""
    boxes = view(Boxes, boxes_address)
    if boxes.inbox[IS_ASLEEP]:
        boxes.private[NUM_SLEEPS] = boxes.inbox[NUM_SLEEPS]
        _send(doorbell, address_of(boxes.private) + _RING, 1, _RING_FLAGS)


def collect_message(boxes_address: int, spin_ns: int) -> int:
    """An entry point."""
    return _collect(view(Boxes, boxes_address), spin_ns, _ANY_LENGTH)


def answer_message(
    boxes_address: int, doorbell: int, spin_ns: int, entry_address: int, max_length: int
) -> tuple[int, int, int, int]:
    """An entry point: the sidecar waits for a message, and answers a step without Python or its lock.

    Returns the message's length, or NOTHING_YET if the doorbell closed or a signal came. Then the nanoseconds waited,
    and for a step the outcome of planning it and the nanoseconds of that. A plan that fits the outbox has been sent.
    A message above `max_length` gives TOO_LONG, and stays for the next call.
    """
    boxes, entry = view(Boxes, boxes_address), view(Entry, entry_address)
    private, started = address_of(boxes.private), _now(boxes)
    length = _collect(boxes, spin_ns, max_length)
    while length == NOTHING_YET and _recv(doorbell, private + _RING, 1, 0) > 0:
        length = _collect(boxes, _SPIN_AFTER_RING_NS, max_length)
    arrived = _now(boxes)
    if length < 0 or boxes.private[KIND] != STEP:
        return length, arrived - started, 0, 0
    # Kernels index with what they have written, so the plan is made in private, where the worker cannot change it.
    outcome = run_entry(entry, private + HEADER_BYTES, length, pipeline.PLAN)
    planned_ns = _now(boxes) - arrived
    if 0 < outcome <= 4 * len(boxes.outbox) - HEADER_BYTES:
        _post(boxes, doorbell, PLAN, entry.plan, outcome)
    return length, arrived - started, outcome, planned_ns


@kernel
def _post(boxes: Boxes, doorbell: int, kind: int, address: int, length: int) -> None:
    outbox = boxes.outbox
    copy_bytes(address_of(outbox) + HEADER_BYTES, address, length)
    outbox[KIND], outbox[LENGTH], outbox[CHECKSUM] = kind, length, _checksum(address, length)
    _fence()
    outbox[SEQUENCE] += 1
    _fence()
    if boxes.inbox[IS_ASLEEP]:
        _fence()
        num_sleeps = boxes.inbox[NUM_SLEEPS]
        if not num_sleeps or num_sleeps != boxes.private[NUM_SLEEPS]:  # Or `wake_peer` has rung for this sleep.
            _send(doorbell, address_of(boxes.private) + _RING, 1, _RING_FLAGS)


@kernel
def _collect(boxes: Boxes, spin_ns: int, max_length: int) -> int:
    """Copy the next message and its header to `private`, and return its length.

    After NOTHING_YET the peer will ring. Waking from sleep takes longer than planning does, hence the spin.
    """
    inbox, outbox, private = boxes
    started = _now(boxes) if inbox[SEQUENCE] == private[SEQUENCE] else 0
    outbox[IS_ASLEEP] = 0
    while inbox[SEQUENCE] == private[SEQUENCE]:
        if _now(boxes) - started >= spin_ns:
            outbox[NUM_SLEEPS] += 1
            _fence()
            outbox[IS_ASLEEP] = 1
            _fence()  # Either the peer sees that, or this sees its message.
            if inbox[SEQUENCE] == private[SEQUENCE]:
                return NOTHING_YET
        else:
            _sched_yield()  # The peer may be waiting for this very core.
        _fence()
    outbox[IS_ASLEEP] = 0
    _fence()
    copy_bytes(address_of(private), address_of(inbox), 4 * IS_ASLEEP)
    length, message = int(private[LENGTH]), address_of(private) + HEADER_BYTES
    if length > 4 * len(private) - HEADER_BYTES:
        return GARBLED
    if length > max_length:
        private[SEQUENCE] -= 1
        return TOO_LONG
    copy_bytes(message, address_of(inbox) + HEADER_BYTES, length)
    return length if _checksum(message, length) == private[CHECKSUM] else GARBLED


@kernel
def _now(boxes: Boxes) -> int:
    timespec = array_at(address_of(boxes.private) + _CLOCK, 2, np.int64)
    _clock_gettime(_MONOTONIC, address_of(timespec))
    nanoseconds: int = timespec[0] * 1_000_000_000 + timespec[1]
    return nanoseconds


@kernel
def _checksum(address: int, length: int) -> int:
    """The weights are odd, so a change to any one word shows."""
    total, words = np.uint32(length), array_at(address, length // 4, np.uint32)
    for index in range(len(words)):
        total = np.uint32(total + words[index] * np.uint32(2 * index + 1))
    for index, byte in enumerate(array_at(address + 4 * len(words), length % 4, np.uint8)):
        total = np.uint32(total + (byte << 8 * index))
    return int(total)


def _declare_fence(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate


_fence: Any = intrinsic(_declare_fence)
