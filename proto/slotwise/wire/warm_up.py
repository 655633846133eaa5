"""Compiling the kernels of the wire, and of the planner behind it, so that no real step waits for that."""

import numpy as np

from slotwise.planner.config import Config
from slotwise.planner.roster import Roster
from slotwise.planner.stateless import compile_kernels
from slotwise.planner.step import Step
from slotwise.wire.packed_planner import PackedPlanner
from slotwise.wire.plain_flat import is_plain_flat
from slotwise.wire.shared_memory import _checksum


def warm_up(only_for: Config | None = None) -> None:
    compile_kernels(only_for)
    _checksum(np.zeros(1, np.uint32), 0)
    if only_for is None or is_plain_flat(only_for):
        planner = tiny_planner()
        planner.plan(Roster(planner.config).resolve(Step()))


def tiny_planner() -> PackedPlanner:
    return PackedPlanner(Config(num_blocks=2, max_num_seqs=1, max_model_len=1, max_num_batched_tokens=1))
