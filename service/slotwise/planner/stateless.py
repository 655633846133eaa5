"""Planning without history, and the warm-up that is made of it."""

from slotwise.planner.batch import FlatBatch
from slotwise.planner.config import Config
from slotwise.planner.pipeline import Pipeline
from slotwise.planner.plan import Plan
from slotwise.planner.profiles import LAYOUT_SETTINGS
from slotwise.planner.roster import Roster
from slotwise.planner.step import Step


def plan_once(config: Config, step: Step) -> Plan:
    """Every request brings its whole table, and the order listed is the previous row order."""
    return Pipeline(config).plan(Roster(config).resolve(step))


def compile_kernels(*layouts: str) -> None:
    """Compile the kernels of these layouts or of all, or load them from the cache, so that no real step waits."""
    for layout in layouts or LAYOUT_SETTINGS:
        shapes = {"bucketing": {"strategy": "none"}} if layout == "padded" else {}
        config = Config(layout=layout, order="sorted", num_blocks=2, max_num_seqs=1, max_model_len=1, **shapes)
        planner, roster = Pipeline(config), Roster(config)
        step = Step(["warm-up"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]])
        (batch,) = planner.plan(roster.resolve(step)).batches
        if isinstance(batch, FlatBatch):
            _ = batch.block_table
        planner.plan(roster.resolve(Step()))
