"""Planning without history, and the warm-up that is made of it."""

from typing import Any

from slotwise.planner.batch import FlatBatch
from slotwise.planner.config import Config
from slotwise.planner.pipeline import Pipeline
from slotwise.planner.plan import Plan
from slotwise.planner.roster import Roster
from slotwise.planner.step import Step


def plan_once(config: Config, step: Step) -> Plan:
    """Every request brings its whole table, and the order listed is the previous row order."""
    return Pipeline(config).plan(Roster(config).resolve(step))


def compile_kernels(only_for: Config | None = None) -> None:
    """Compile the kernels that one config needs or all, or load them from the cache, so that no real step waits."""
    kinds: dict[str, dict[str, Any]] = {
        "flat": {"dcp_size": 2},
        "acl": {"graph_rule": "acl"},
        "padded": {"layout": "padded", "bucketing": {"strategy": "none"}},
    }
    for settings in [kinds["acl" if only_for.uses_acl else only_for.layout]] if only_for else kinds.values():
        config = Config(order="sorted", num_blocks=2, max_num_seqs=1, max_model_len=1, **settings)
        planner, roster = Pipeline(config), Roster(config)
        step = Step(["warm-up"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]])
        (batch,) = planner.plan(roster.resolve(step)).batches
        if isinstance(batch, FlatBatch):
            _ = batch.block_table
        planner.state.update(roster.resolve(Step()), batch.step_indices[:0])  # As a mirror takes in a plan.
        if not only_for:  # No worker needs this.
            Pipeline(config).outline(roster.resolve(step))
