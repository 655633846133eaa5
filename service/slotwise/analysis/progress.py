"""A run's progress, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from slotwise.analysis.files import Lines

_LEAST_SHOWN_MB = 10


class Position(Protocol):
    unit: str
    total: int

    @property
    def done(self) -> int: ...


class _BytesRead:
    unit = "MB read"

    def __init__(self, lines: Lines) -> None:
        self._lines, self.total = lines, lines.num_bytes // 10**6

    @property
    def done(self) -> int:
        return self._lines.num_bytes_read // 10**6


def showing_reading(lines: Lines) -> AbstractContextManager[Callable[[], None]]:
    position = _BytesRead(lines)
    return _showing(position) if position.total >= _LEAST_SHOWN_MB else nullcontext(lambda: None)


def showing_progress(workload: Position) -> AbstractContextManager[Callable[[], None]]:
    Console(stderr=True).print("Starting. The first run also compiles the kernels.")
    return _showing(workload)


@contextmanager
def _showing(workload: Position) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. A terminal gets a bar, and a log gets a line now and then."""
    console = Console(stderr=True, highlight=False)
    interval_s = 0.2 if console.is_terminal else 10
    columns = TextColumn(workload.unit), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # No refresh thread: it would take the interpreter in mid-step and show up as latency.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=workload.total)
        due = 0.0

        def on_step() -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + interval_s
                bar.update(task, completed=workload.done, refresh=True)
                if not console.is_terminal:
                    console.print(f"{workload.done:,} of {workload.total:,} {workload.unit}")

        yield on_step
        due = 0.0
        on_step()
