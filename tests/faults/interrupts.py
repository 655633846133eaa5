"""Raising at a chosen line of Slotwise's own code, as a signal handler could."""

import sys
from contextlib import contextmanager
from itertools import count


@contextmanager
def interrupt_at(num_lines, error=KeyboardInterrupt):
    """`error` is raised once, after that many lines have run in this thread. It must reach the caller."""
    lines = count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("slotwise."):
            return None
        if event == "line" and next(lines) == num_lines:
            raise error
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
    assert next(lines) <= num_lines, f"{error.__name__} was swallowed"
