"""What a forked child must let go of. It has its parent's sockets and locks, but none of its threads."""

import os
from typing import Protocol
from weakref import WeakSet


class Inherited(Protocol):
    def _disown(self) -> None:
        """Runs in the child. Neither this nor any later cleanup may disturb the parent, or wait for a thread."""


owned: WeakSet[Inherited] = WeakSet()


def _disown_all() -> None:
    for each in list(owned):
        each._disown()


os.register_at_fork(after_in_child=_disown_all)
