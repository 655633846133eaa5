"""Planning without history, and the warm-up that is made of it."""

from slotwise.planner.config import Config
from slotwise.planner.pipeline import Pipeline
from slotwise.planner.plan import Plan
from slotwise.planner.roster import Roster
from slotwise.planner.step import Step


def plan_once(config: Config, step: Step) -> Plan:
    """Every request brings its whole table, and the order listed is the previous row order."""
    return Pipeline(config).plan(Roster(config).resolve(step))


def compile_kernels() -> None:
    """Compile every kernel, or load it from Numba's cache, so that no real step waits for that."""
    planner = Pipeline(Config(order="sorted", num_blocks=2, max_num_seqs=1, max_model_len=1))
    roster = Roster(planner.config)
    step = Step(["warm-up"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]])
    _ = planner.plan(roster.resolve(step)).batches[0].block_table
    planner.plan(roster.resolve(Step()))
