"""Loading every kernel before the sidecar is ready. If they must be compiled, a second process does half."""

import multiprocessing
import signal
from typing import Any

from numba.core import event

from slotwise.planner.config import Config
from slotwise.planner.stateless import compile_kernels
from slotwise.server.shared_memory import compile_doorbell
from slotwise.server.side_process import exit_with_parent
from slotwise.wire.warm_up import warm_up


class _Helper(event.Listener):  # type: ignore[misc]
    """Starts at the first compile, so never when the cache is warm."""

    def __init__(self) -> None:
        self._process = multiprocessing.get_context("spawn").Process(target=_fill_cache, daemon=True)

    def on_start(self, _: Any) -> None:
        if self._process.pid is None:
            self._process.start()

    def on_end(self, _: Any) -> None:
        pass

    def join(self) -> None:
        if self._process.pid is not None:
            self._process.join()


def load_kernels() -> None:
    helper = _Helper()
    with event.install_listener("numba:compile", helper):
        warm_up(Config(num_blocks=1))
        compile_doorbell()
    helper.join()
    warm_up()  # This compiles whatever the helper could not leave in the cache.


def _fill_cache() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()
    for profile in ("gaudi", "ascend"):
        compile_kernels(Config(profile=profile, num_blocks=64))
