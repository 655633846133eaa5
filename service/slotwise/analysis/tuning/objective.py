"""What a fit minimises: measured time where there is enough of it, and otherwise counts."""

from collections.abc import Callable
from typing import Any

from slotwise.analysis.tuning.interface import Options, Tuner
from slotwise.analysis.tuning.saving import expected_saving, in_money
from slotwise.analysis.tuning.tuners import tuner_of
from slotwise.planner.config import Config
from slotwise.planner.limits import MAX_CAPTURE_SIZE
from slotwise.stats.cost_model import MIN_STEPS, fit_cost_model
from slotwise.stats.shapes import ShapeHistogram

_MOST_UNPRICED = 0.1
_MOST_GROWTH = 4  # Of the largest graph.
_WORTH_GROWING = 0.002  # Of device time.


def choose_objective(
    tuner: Tuner,
    options: Options,
    fitted: ShapeHistogram,
    tuned_under: Callable[[Options], Config],
    scored: ShapeHistogram,
) -> tuple[Options, dict[str, Any] | None, str]:
    """The options to fit with, the saving that they give if that is known, and a sentence on the choice."""
    config, times = tuner.config, fitted.times
    if (model := fit_cost_model(times.weighted())) is None:
        few = f"{times.steps:,} timed steps are too few, as it takes {MIN_STEPS} beside each shape's first"
        return options, None, f"The fit counts padding, since {few if times.steps else 'the input has no step times'}."
    chosen = options._replace(model=model)
    tuned = tuned_under(chosen)
    saving = expected_saving(model, times, scored, config, tuned)
    if saving["unpriced_share"] > _MOST_UNPRICED:
        far = f"{saving['unpriced_share']:.0%} of the passes would run in shapes far from any that was timed"
        return options, None, f"The fit counts padding, since {far}."

    if (largest := tuner.largest_graph()) and not options.max_capture_size:
        raised = chosen._replace(max_capture_size=min(_MOST_GROWTH * largest, MAX_CAPTURE_SIZE))
        larger = tuned_under(raised)
        more = expected_saving(model, times, scored, config, larger)
        if more["saved_share"] > max(more["margin_share"], saving["saved_share"] + _WORTH_GROWING):
            chosen, tuned, saving = raised, larger, more
    if (now := tuner_of(tuned).largest_graph()) > largest:
        # Graphs share a pool, which grows with the largest of them.
        memory = times.warm_up and times.warm_up.memory_bytes
        saving["largest_graph"] = {"before": largest, "after": now}
        saving["graph_bytes"] = {"before": memory, "after": memory * now // largest} if memory else None
    if options.device_hour_price is not None:
        saving["money"] = in_money(saving["saved_share"], options.device_hour_price)
    fitted_to = (
        f"a cost model of {times.steps:,} timed steps, which misses an unseen step by {model.error:.1%} on average"
    )
    return chosen, saving, f"The fit minimises device time, as estimated by {fitted_to}."
