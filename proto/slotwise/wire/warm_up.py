"""Compiling the kernels of the wire, and of the planner behind it, so that no real step waits for that."""

import numpy as np

from slotwise.planner.config import Config
from slotwise.planner.roster import Roster
from slotwise.planner.stateless import compile_kernels
from slotwise.planner.step import Step
from slotwise.wire.mailbox import HEADER_WORDS, collect_message, post_message
from slotwise.wire.packed_planner import PackedPlanner
from slotwise.wire.plain_flat import is_plain_flat


def warm_up(only_for: Config | None = None) -> None:
    compile_kernels(only_for)
    box = np.zeros(HEADER_WORDS, np.uint32)
    post_message(box, box, 0, 0)
    collect_message(box, box, box, 0, box.view(np.uint8))
    if only_for is None or is_plain_flat(only_for):
        planner = tiny_planner()
        delta = Roster(planner.config).resolve(Step(["warm-up"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]]))
        tiny_planner().follow(delta, planner.plan_packed(delta))


def tiny_planner() -> PackedPlanner:
    return PackedPlanner(Config(num_blocks=2, max_num_seqs=1, max_model_len=1, max_num_batched_tokens=1))
