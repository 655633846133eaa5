"""The device time that new shapes are expected to save."""

from typing import Any

import numpy as np

from slotwise.analysis.tuning.tuners import tuner_of
from slotwise.planner.config import Config
from slotwise.stats.cost_model import CostModel
from slotwise.stats.shapes import ShapeHistogram
from slotwise.stats.step_times import StepTimes

HOURS_A_MONTH = 730


def expected_saving(
    model: CostModel, times: StepTimes, load: ShapeHistogram, present: Config, tuned: Config
) -> dict[str, Any]:
    """A pass that the model refuses to price under either list of shapes saves nothing."""
    (counts, before), (_, after) = (tuner_of(config).passes_of(load) for config in (present, tuned))
    is_priced = (before == after).all(1) | ~np.isnan(model.price(before) + model.price(after))
    saved, margin = model.saving(before[is_priced], after[is_priced], counts[is_priced])
    step_ms, per_step = times.microseconds / 1000 / times.steps, 1000 / max(load.steps, 1)
    return {
        "timed_steps": times.steps,
        "step_ms": step_ms,
        "model_error": model.error,
        "saved_ms": saved * per_step,
        "margin_ms": margin * per_step,
        "saved_share": saved * per_step / step_ms,
        "margin_share": margin * per_step / step_ms,
        "unpriced_share": float(counts[~is_priced].sum() / max(counts.sum(), 1)),
    }


def in_money(saved_share: float, device_hour_price: float) -> dict[str, float]:
    """For one device that is busy all the time."""
    return {"per_hour": saved_share * device_hour_price, "per_month": saved_share * device_hour_price * HOURS_A_MONTH}


def describe_money(money: dict[str, float]) -> str:
    hour, month = (abs(money[key]) for key in ("per_hour", "per_month"))
    verb = "saves" if money["per_hour"] >= 0 else "costs"
    return f"At your price that {verb} {hour:,.3f} for each hour that a device is busy, or {month:,.2f} a month."
