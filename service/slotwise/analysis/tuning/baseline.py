"""Which of the inputs' configs is running now. A fit has to beat that one, and not an engine that has since gone."""

import re
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from slotwise.planner.config import Config

_SAME_TIME_S = 10
_BEGUN_AT = re.compile(r"slotwise-(\d{8}T\d{6}\.\d{6}Z)-")


class Origin(NamedTuple):
    name: str
    config: Config
    span: tuple[float, float] | None = None  # From its first step to its last, in Unix time.
    num_workers: int = 0  # Those that are known to run it now.


def origin_of_recordings(config: Config, names: Sequence[str]) -> Origin:
    """One worker's files, in order. A sidecar names each by the time at which it began it."""
    try:
        ended = Path(names[-1]).stat().st_mtime
    except OSError:  # A live sidecar has just deleted it.
        ended = time.time()
    match = _BEGUN_AT.match(Path(names[0]).name)
    try:
        begun = datetime.strptime(match[1], "%Y%m%dT%H%M%S.%f%z").timestamp() if match else ended
    except ValueError:
        begun = ended
    return Origin(names[-1], config, (begun, max(begun, ended)))


def running_now(origins: Sequence[Origin]) -> Origin:
    """The workers of one deployment differ a little in their cache, and a fit for the largest covers them all."""
    last_end = max((each.span[1] for each in origins if each.span), default=0)

    def rank(origin: Origin) -> tuple[object, ...]:
        first, last = origin.span or (0, 0)
        return (
            origin.num_workers > 0,
            last >= last_end - _SAME_TIME_S,
            origin.config.num_blocks,
            origin.num_workers,
            first,
            bool(origin.config.model),
        )

    return max(origins, key=rank)
