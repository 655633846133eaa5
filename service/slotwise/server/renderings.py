"""Drawing views in the process that plans, without holding up the plans."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator

_MAX_RENDERINGS = 256
_REUSE_S = 1
_REST_FACTOR = 20
_TURN_S = 0.0002


class Renderings:
    """Rendering holds the GIL that planning needs. So each is reused for a second, and for longer if they are slow."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, most: int = _MAX_RENDERINGS) -> None:
        self._clock, self._most = clock, most
        self._turn = threading.Lock()  # Only viewers wait for it.
        self._kept: OrderedDict[Hashable, tuple[float, bytes]] = OrderedDict()  # Each with its expiry.
        self._rested_s = 0.0

    def get(self, key: Hashable, render: Callable[[], Iterable[str]]) -> bytes:
        with self._turn:
            now = self._clock()
            if key not in self._kept or now >= self._kept[key][0]:
                busy_s = time.thread_time()
                body = "".join(_in_turns(render())).encode(errors="backslashreplace")
                self._rested_s = max(self._rested_s, now) + _REST_FACTOR * (time.thread_time() - busy_s)
                self._kept[key] = max(now + _REUSE_S, self._rested_s), body
                self._kept.move_to_end(key)
                if len(self._kept) > self._most:
                    self._kept.popitem(last=False)
            return self._kept[key][1]


def _in_turns(chunks: Iterable[str]) -> Iterator[str]:
    """Offer the GIL between chunks. Python would let a worker's thread wait 5 ms for it."""
    due = time.perf_counter() + _TURN_S
    for chunk in chunks:
        yield chunk
        if time.perf_counter() > due:
            time.sleep(0)
            due = time.perf_counter() + _TURN_S
