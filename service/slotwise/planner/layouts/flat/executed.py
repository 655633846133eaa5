"""The shape that an observed engine really ran, in place of the one that the planner expected."""

from typing import NamedTuple

from slotwise.planner.counts import StepStats
from slotwise.planner.settings.schema import Positive
from slotwise.planner.shape import GraphMode, Reason


class ExecutedPass(NamedTuple):
    graph_mode: GraphMode
    num_tokens_after_padding: Positive
    is_data_parallel: bool


def as_executed(expected: StepStats, executed: ExecutedPass) -> tuple[StepStats, bool]:
    (planned,), (mode, size, is_data_parallel) = expected.passes, executed
    if (mode, size) == (planned.graph_mode, planned.num_tokens_after_padding):
        return expected, True
    if (padding := size - planned.num_tokens) < 0:  # That shape cannot hold the step.
        return expected, False
    reason: Reason | None = None
    if mode == "NONE":
        reason = planned.reason or ("data_parallel" if is_data_parallel else "engine_choice")
    own, _, *others = expected.counts.padding_tokens
    for_graph = min(own, padding) if is_data_parallel else padding
    counts = expected.counts._replace(padding_tokens=(for_graph, padding - for_graph, *others))
    passes = [planned._replace(graph_mode=mode, reason=reason, shape=(1, size, 0))]
    # A rank cannot know its peers' loads, so following them is no fault of the model.
    return expected._replace(counts=counts, passes=passes), is_data_parallel
