"""Which calls are inside a planner. A lock would stay held if an interrupt came at the wrong moment."""

import sys
from collections.abc import Callable
from types import FrameType

from slotwise.planner.errors import MisuseError


class Callers:
    """Each method speaks for the function that calls it. A frame that is listed, but has ended, was interrupted."""

    def __init__(self) -> None:
        self._frames: list[FrameType] = []

    def enter(self, recover: Callable[[], None]) -> None:
        frames, own = self._frames, sys._getframe(1)
        frames.append(own)
        if len(frames) == 1:
            return
        others = [frame for frame in frames.copy() if frame is not own]
        if any(map(_is_running, others)) or not all(frame in frames for frame in others):
            raise MisuseError(
                "this planner is in another call; use it from one thread at a time, and not in a signal handler"
            )
        if others:
            recover()
        for frame in others:
            frames.remove(frame)

    def leave(self, was_interrupted: bool = False) -> None:
        frames, own = self._frames, sys._getframe(1)
        if own in frames and not was_interrupted:
            frames.remove(own)
        elif own not in frames and was_interrupted:
            frames.append(own)


def _is_running(wanted: FrameType) -> bool:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None and frame is not wanted:
            frame = frame.f_back
        if frame is wanted:
            return True
    return False
