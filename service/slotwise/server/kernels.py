"""Loading every kernel before the sidecar is ready. If they must be compiled, a second process does a part."""

import multiprocessing
import signal
from typing import Any

from numba.core import event

from slotwise.planner.compiler import compiled, compiled_address
from slotwise.planner.config import Config
from slotwise.planner.core import Pipeline
from slotwise.planner.layouts import LAYOUTS
from slotwise.planner.loading import load_batch
from slotwise.planner.stages.pipeline import SHARED_ENTRIES
from slotwise.server.side_process import exit_with_parent
from slotwise.wire.mailbox import answer_message
from slotwise.wire.shared_memory import load_link_kernels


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
    """A worker's too, so that `slotwise compile` fills the cache for both."""
    helper = _Helper()
    with event.install_listener("numba:compile", helper):
        for layout in LAYOUTS:
            compiled_address(layout.entry)
    helper.join()
    _load_the_rest()  # This compiles whatever the helper could not leave in the cache.
    Pipeline(Config(num_blocks=1, max_num_seqs=1, max_model_len=1))


def _load_the_rest() -> None:
    for entry in SHARED_ENTRIES:
        compiled_address(entry)
    load_link_kernels()
    compiled(answer_message, releases_gil=True)
    compiled(load_batch)


def _fill_cache() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()
    _load_the_rest()
