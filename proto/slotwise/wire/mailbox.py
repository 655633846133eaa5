"""Passing one message at a time through shared memory, compiled.

A box is a header and then the message, and only its owner writes to it. A system call costs as much as planning
does, so the owner rings the doorbell only for a peer who has said that it is asleep. The reader takes a private
copy and checks it against the header, so bytes that change, or were never finished, are not acted on.
"""

import time
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from slotwise.planner.arrays import UInt8s
from slotwise.planner.kernel import entry_point, kernel

Words = NDArray[np.uint32]

SEQUENCE, KIND, LENGTH, CHECKSUM, IS_ASLEEP = range(5)
HEADER_WORDS = 16  # A cache line.
STEP, SNAPSHOT, PLAN, RESPONSE = range(1, 5)  # A response is a serialised AttachResponse.
# What `collect` returns in place of a length.
NOTHING_YET, GARBLED = -1, -2

_sched_yield: Any = types.ExternalFunction("sched_yield", types.intc())
_clock_gettime: Any = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.voidptr))
_MONOTONIC = time.CLOCK_MONOTONIC
_CLOCK = 8  # Where a private header has room for a timespec.


@kernel
def post(outbox: Words, inbox: Words, kind: int, length: int) -> bool:
    """Announce the message that the outbox holds. Returns whether the peer must be woken."""
    outbox[KIND], outbox[LENGTH], outbox[CHECKSUM] = kind, length, _checksum(outbox[HEADER_WORDS:], length)
    _fence()
    outbox[SEQUENCE] += 1
    _fence()
    return bool(inbox[IS_ASLEEP])


@kernel
def collect(inbox: Words, outbox: Words, private: Words, spin_ns: int) -> int:
    """Copy the next message and its header to `private`, which is as large as the inbox, and return its length.

    After NOTHING_YET the peer will ring. Waking from sleep takes longer than planning does, hence the spin.
    """
    started = now(private) if inbox[SEQUENCE] == private[SEQUENCE] else 0
    while inbox[SEQUENCE] == private[SEQUENCE]:
        if now(private) - started >= spin_ns:
            outbox[IS_ASLEEP] = 1
            _fence()  # Either the peer sees that, or this sees its message.
            if inbox[SEQUENCE] == private[SEQUENCE]:
                return NOTHING_YET
        else:
            _sched_yield()  # The peer may be waiting for this very core.
        _fence()
    outbox[IS_ASLEEP] = 0
    _fence()
    copy_words(inbox, private, IS_ASLEEP)
    length = int(private[LENGTH])
    if length > 4 * (len(private) - HEADER_WORDS):
        return GARBLED
    copy_words(inbox[HEADER_WORDS:], private[HEADER_WORDS:], (length + 3) // 4)
    return length if _checksum(private[HEADER_WORDS:], length) == private[CHECKSUM] else GARBLED


@entry_point
def post_message(outbox: Words, inbox: Words, kind: int, length: int) -> bool:
    return post(outbox, inbox, kind, length)


@entry_point
def collect_message(inbox: Words, outbox: Words, private: Words, spin_ns: int, keep: UInt8s) -> tuple[int, int]:
    """Its length and kind. It is also copied to `keep`, if it fits."""
    length = collect(inbox, outbox, private, spin_ns)
    if 0 < length <= len(keep):
        copy_words(private[HEADER_WORDS:], keep.view(np.uint32), (length + 3) // 4)
    return length, private[KIND]


@kernel
def now(private: Words) -> int:
    timespec = private[_CLOCK : _CLOCK + 4].view(np.int64)
    _clock_gettime(_MONOTONIC, timespec.ctypes.data)
    nanoseconds: int = timespec[0] * 1_000_000_000 + timespec[1]
    return nanoseconds


@kernel
def copy_words(source: Words, target: Words, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@kernel
def _checksum(words: Words, length: int) -> int:
    """Of the first `length` bytes. The weights are odd, so a change to any one word shows."""
    total, whole = np.uint32(length), length // 4
    for index in range(whole):
        total = np.uint32(total + words[index] * np.uint32(2 * index + 1))
    if length % 4:
        total = np.uint32(total + (words[whole] & np.uint32((1 << 8 * (length % 4)) - 1)))
    return int(total)


def _declare_fence(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate


_fence: Any = intrinsic(_declare_fence)
