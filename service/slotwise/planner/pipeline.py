"""One step, from a delta to a plan."""

from slotwise.planner.config import Config
from slotwise.planner.delta import Delta, Snapshot
from slotwise.planner.plan import Plan
from slotwise.planner.stages.check import Checker
from slotwise.planner.stages.classify import classify
from slotwise.planner.stages.count import NOTHING, count_flat
from slotwise.planner.stages.flat import fill_flat
from slotwise.planner.stages.graph import Dispatcher, Shape
from slotwise.planner.stages.order import Orderer
from slotwise.planner.state import RequestState


class Pipeline:
    """Plans one worker's steps in turn. Not thread-safe."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.state = RequestState(config)
        self._checker = Checker(config)
        self._orderer = Orderer(config)
        self._dispatcher = Dispatcher(config)
        self.warnings = self._dispatcher.warnings()

    def plan(self, delta: Delta) -> Plan:
        config, state = self.config, self.state
        self._checker.check(delta, state)
        load = classify(config, delta.columns)
        shape = own = self._dispatcher.dispatch(load.num_tokens, load.uniform_decode)
        if delta.agreed:
            shape = self._dispatcher.follow(delta.agreed, own, load.num_tokens)
        order, swaps, region_sizes = self._orderer.order(delta.columns, state.row_order)

        # Everything that can refuse a step lies above this line, and everything that changes state below it.
        state.update(delta, order)
        if not load.num_tokens and not delta.agreed:
            return Plan(order, swaps, region_sizes, [], NOTHING, delta.req_ids)
        batch = fill_flat(state, delta, load, order, shape)
        return Plan(order, swaps, region_sizes, [batch], count_flat(config, load, batch, own), delta.req_ids)

    def propose(self, delta: Delta) -> Shape:
        """How the step would run without other ranks. Changes nothing."""
        self._checker.check(delta, self.state)
        load = classify(self.config, delta.columns)
        return self._dispatcher.dispatch(load.num_tokens, load.uniform_decode)

    def restore(self, snapshot: Snapshot) -> None:
        self.state = RequestState.from_snapshot(self.config, snapshot)
