"""Estimates of the time that a config loses to padding, and to running without a graph."""

import random
import threading
import time
from typing import NamedTuple

import numpy as np

from slotwise.planner.layouts import PADDING_CAUSES
from slotwise.planner.layouts.interface import Layout
from slotwise.planner.shape import EAGER
from slotwise.stats import cost_terms as column
from slotwise.stats.cost_model import CostModel, Steps, fit_cost_model
from slotwise.stats.least_squares import Floats
from slotwise.stats.step_times import StepTimes
from slotwise.stats.timed_steps import DECODES, FAMILIES, PROMPT, Untimed

NO_GRAPH, UNPRICED = "no_graph", "unpriced"
_BLOCK_CAUSES = {PROMPT: "context_blocks", DECODES: "decode_blocks"}
TIME_CAUSES = (*PADDING_CAUSES, *_BLOCK_CAUSES.values())
_MAX_RECENT = 512
_REFIT_GROWTH, _REFIT_S = 1.25, 300


class Estimate(NamedTuple):
    seconds: dict[str, float]  # By cause, and under NO_GRAPH and UNPRICED.
    model: CostModel | None


class LostTime:
    """Steps only leave a sample here. Whoever reads prices it, so that no worker waits for a fit."""

    def __init__(self, layout: Layout, times: StepTimes) -> None:
        self._layout, self._times = layout, times
        self._adding, self._reading, self._rng = threading.Lock(), threading.Lock(), random.Random(0)
        self._recent: list[Untimed] = []
        self._num_recent = self._recent_us = 0
        self._fitted_on, self._fitted_at = 0, 0.0
        self.last = Estimate({}, None)

    def add(self, step: Untimed, microseconds: int) -> None:
        if not step.is_first_run and step.passes:
            with self._adding:
                self._num_recent, self._recent_us = self._num_recent + 1, self._recent_us + microseconds
                if len(self._recent) < _MAX_RECENT:
                    self._recent.append(step)
                elif (at := int(self._rng.random() * self._num_recent)) < _MAX_RECENT:
                    self._recent[at] = step

    def read(self) -> Estimate:
        """The totals never fall. Steps from before the first fit are priced once there is one."""
        with self._reading:
            lost, model = self.last
            num_steps, is_old = self._times.steps, time.monotonic() > self._fitted_at + _REFIT_S
            if num_steps > self._fitted_on * (1 if is_old or not model else _REFIT_GROWTH):
                model = fit_cost_model(self._times.weighted())
                self._fitted_on, self._fitted_at = num_steps, time.monotonic()
            if model and self._recent:
                with self._adding:
                    recent, seconds = self._recent, self._recent_us / 1e6
                    self._recent, self._num_recent, self._recent_us = [], 0, 0
                shares = shares_lost(model, self._layout, recent)
                lost = lost | {name: lost.get(name, 0) + share * seconds for name, share in shares.items() if share}
            self.last = Estimate(lost, model)
            return self.last


def shares_lost(model: CostModel, layout: Layout, steps: list[Untimed]) -> dict[str, float]:
    """Of these steps' time. What the model refuses to price counts under UNPRICED, and under no cause."""
    passes = Steps([step.passes for step in steps]).passes
    padding = np.repeat([step.padding_tokens for step in steps], [len(step.passes) for step in steps], axis=0)
    family, real, tokens = passes[:, column.FAMILY], passes[:, column.REAL_TOKENS], passes[:, column.TOKENS]
    ranks = layout.config.pcp_size  # A rank's own rows hold the padding of the split.
    real = np.maximum(tokens - padding.sum(1) / ranks, 1) if ranks > 1 else real

    # Each change takes one more kind of padding away.
    pairs = np.minimum(passes[:, column.REAL_PAIRS] * tokens / np.maximum(real, 1), passes[:, column.PAIRS])
    tight_lists = _changed(passes, {column.BLOCKS: passes[:, column.REAL_BLOCKS], column.PAIRS: pairs})
    unpadded = _changed(tight_lists, {column.TOKENS: real, column.PAIRS: passes[:, column.REAL_PAIRS]})
    modes = np.array([min(model.terms.graph_modes(each), default=EAGER) for each in range(len(FAMILIES))])
    mode = passes[:, column.MODE]
    graphed = _changed(passes, {column.MODE: np.where(mode == EAGER, modes[family.astype(int)], mode)})
    prices = np.stack([model.price(each) for each in (passes, tight_lists, unpadded, graphed)])
    whole, is_priced = model.extrapolate(passes), ~np.isnan(prices).any(0)
    ran, with_tight_lists, without_padding, with_graph = np.where(is_priced, prices, 0)

    lost = {NO_GRAPH: np.maximum(ran - with_graph, 0).sum(), UNPRICED: whole[~is_priced].sum()}
    for each, phase in enumerate(FAMILIES):
        if (causes := layout.causes_in.get(phase)) and (is_its := family == each).any():
            counts = padding[is_its][:, [*map(layout.causes.index, causes)]]
            parts = (with_tight_lists - without_padding)[is_its] @ (counts / np.maximum(counts.sum(1), 1)[:, None])
            lost |= dict(zip(causes, parts, strict=True))
            lost |= {_BLOCK_CAUSES[each]: (ran - with_tight_lists)[is_its].sum()} if phase else {}
    return {name: max(float(seconds), 0) / max(float(whole.sum()), 1e-12) for name, seconds in lost.items()}


def _changed(passes: Floats, columns: dict[int, Floats]) -> Floats:
    changed = passes.copy()
    for at, values in columns.items():
        changed[:, at] = values
    return changed
