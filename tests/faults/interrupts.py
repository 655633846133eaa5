"""Raising at a chosen line of Slotwise's own code, as a signal handler could."""

import sys
from contextlib import contextmanager
from itertools import count


@contextmanager
def interrupt_at(num_lines, error=KeyboardInterrupt):
    """`error` is raised once, after that many lines have run in this thread."""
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
