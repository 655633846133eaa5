"""Tuning for a device that captures graphs by size."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from slotwise.analysis.tuning.capture_sizes import fit_capture_sizes, largest_graph
from slotwise.analysis.tuning.graph_lists import DECODE, PREFILL, num_graphs, settle_lists
from slotwise.analysis.tuning.interface import MIN_PASSES, Case, Lists, Options, Shapes, Tuner
from slotwise.analysis.tuning.placement import Grid
from slotwise.analysis.tuning.prices import flat_passes
from slotwise.planner.counts import waste
from slotwise.planner.errors import ConfigError
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.shape import GRAPH_MODES
from slotwise.stats.shapes import ShapeHistogram

NUM_LISTS = "num_graph_lists"


class OneListTuner(Tuner):
    """For vLLM 0.33 and older, where one list of sizes serves all batches."""

    warm_up_s = 0.25
    cost_note = "the tokens run"
    options = ("max_capture_size",)
    takes_release = True
    general_list = "capture_sizes"  # The list that takes batches of any kind.

    def fitted_for(self) -> dict[str, Any]:
        names = "graph_rule", "pcp_size", "sequence_parallel_size", "capture_size_multiple"
        return {name: getattr(self.config, name) for name in names} | {NUM_LISTS: 1}

    def counts(self) -> dict[str, int]:
        return {"capture_sizes": len(self.config.capture_sizes)}

    def default_budgets(self) -> dict[str, int]:
        if not largest_graph(self.config):
            raise ConfigError("this config captures no graph, so it has no sizes to tune", "graph_mode")
        return self.counts()

    def lists(self, load: ShapeHistogram, budgets: dict[str, int], options: Options) -> Lists:
        passes, limits = load.num_passes(("uniform", "general")), (options.prices, options.max_capture_size)
        return Lists({"capture_sizes": passes}, {}, lambda _, budget: fit_capture_sizes(load, budget, *limits))

    def as_loaded(self, shapes: Shapes) -> dict[str, Any]:
        return shapes | {"max_cudagraph_capture_size": None}

    def score(self, load: ShapeHistogram, no_graph_cost: int) -> dict[str, Any]:
        dispatcher = Dispatcher(self.config)
        passes = tokens = padding = eager = 0
        for kind in layout_of(self.config).pass_kinds:
            for cell in load.cells(kind):
                shape = dispatcher.dispatch(cell.query, kind == "uniform", kind != "graphless")
                passes, tokens = passes + cell.passes, tokens + cell.real_tokens
                if shape.graph_mode == "NONE":  # The histogram's rounding of a cell is not padding.
                    eager += cell.passes
                    padding += cell.passes * (shape.num_tokens_after_padding - cell.query)
                else:
                    padding += cell.passes * shape.num_tokens_after_padding - cell.real_tokens
        # Under PCP a need is one rank's rows, which already hold the padding of the split.
        fixed = sum(load.fixed_padding.values())
        tokens, padding = self.config.pcp_size * tokens - fixed, self.config.pcp_size * padding
        return {
            "passes": passes,
            "waste": {"tokens": waste(tokens, padding + fixed)},
            "padding_tokens": {"graph": padding, **(load.fixed_padding if fixed else {})},
            "without_graph": eager,
            "misses": 0,
            "over_budget": 0,
            "cost": waste(tokens, padding + fixed + self.config.pcp_size * eager * no_graph_cost),
            "avoidable": padding / max(tokens + padding + fixed, 1),
        }

    def passes_of(self, load: ShapeHistogram) -> tuple[Grid, Grid]:
        dispatcher, kinds = Dispatcher(self.config), layout_of(self.config).pass_kinds
        cells = [(kind, cell) for kind in kinds for cell in load.cells(kind)]
        shapes = [dispatcher.dispatch(cell.query, kind == "uniform", kind != "graphless") for kind, cell in cells]
        modes = [GRAPH_MODES.index(shape.graph_mode) for shape in shapes]
        counts = np.array([cell.passes for _, cell in cells])
        return counts, flat_passes(modes, [shape.num_tokens_after_padding for shape in shapes])

    def largest_graph(self) -> int:
        return largest_graph(self.config)

    def worst_cases(self) -> Iterator[Case]:
        dispatcher = Dispatcher(self.config)
        for below, uniform in product([0, *dispatcher.thresholds()], (False, True)):
            unit = self.config.decode_query_len if uniform else 1
            shape = dispatcher.dispatch(need := below - below % unit + unit, uniform)
            if not shape.reason:
                yield "tokens", shape.num_tokens_after_padding / need, need, shape.num_tokens_after_padding

    def notes(self, report: Mapping[str, Any]) -> Iterator[str]:
        config, after, sizes = self.config, report["after"], report[self.general_list]
        share = after["without_graph"] / max(after["passes"], 1)
        if share > 0.01 and not report["time"] and config.graph_mode in ("FULL_AND_PIECEWISE", "FULL", "PIECEWISE"):
            if not sizes:
                yield f"{share:.0%} of steps have no graph. --prompt-budget allows prefill graphs, which use memory."
            elif max(sizes) < config.max_num_batched_tokens and config.graph_rule != "acl_310p":
                yield f"{share:.0%} of steps have no graph. --max-capture-size allows larger ones, which use memory."
        if "capture_sizes" in report and config.max_cudagraph_capture_size not in (None, sizes[-1]):
            yield "Leave out max_cudagraph_capture_size: vLLM refuses one that is not the largest of the sizes."

    def line_terms(self, shapes: Shapes) -> dict[str, str]:
        return {
            "releases": "The line below is for vLLM 0.33 and older. Later releases deprecate its key and have two "
            "lists of graphs: for those, tune with --vllm 0.36."
        }

    def describe(self) -> str:
        return f"profile {self.config.profile} with the single list of vLLM 0.33 and older; see --vllm"


class AscendTuner(OneListTuner):
    takes_release = False
    describe = Tuner.describe

    def line_terms(self, shapes: Shapes) -> dict[str, str]:
        return {"releases": "The line below is for vllm-ascend on vLLM 0.33 and older."}


class TwoListTuner(OneListTuner):
    """For vLLM 0.34 and later, where decodes have a list of their own."""

    general_list = PREFILL

    def fitted_for(self) -> dict[str, Any]:
        cap = self.config.max_decode_cudagraph_capture_tokens
        return super().fitted_for() | {NUM_LISTS: 2, "max_decode_cudagraph_capture_tokens": cap}

    def counts(self) -> dict[str, int]:
        return num_graphs(self.config)

    def lists(self, load: ShapeHistogram, budgets: dict[str, int], options: Options) -> Lists:
        lists, unchanged = settle_lists(load, budgets, options.max_capture_size, MIN_PASSES)
        passes = {name: lists[name].passes.total() if budgets.get(name) else 0 for name in (PREFILL, DECODE)}
        return Lists(passes, unchanged, lambda name, budget: lists[name].fit(budget, options.prices))

    def line_terms(self, shapes: Shapes) -> dict[str, str]:
        tokens, requests = (max(shapes[name], default=0) for name in (PREFILL, DECODE))
        return {
            "releases": "The line below is for vLLM 0.34 and later. For an older release, tune with --vllm 0.33.",
            "clashes": "Remove cudagraph_capture_sizes and max_cudagraph_capture_size, as keys and as flags: vLLM "
            f"refuses them beside it. It also refuses a max_prefill_cudagraph_capture_tokens below {tokens}, and a "
            f"max_decode_cudagraph_capture_requests below {requests}.",
        }

    def describe(self) -> str:
        return f"graph_mode {self.config.graph_mode}"
