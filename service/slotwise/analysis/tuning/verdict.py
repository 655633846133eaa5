"""What a tuning report's figures mean, in words."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from slotwise.analysis.tuning.interface import MIN_PASSES, Tuner
from slotwise.views.tuning import label

_LEAST_SHARE, _LEAST_GAIN = 0.05, 0.0001


def verdict_on(report: Mapping[str, Any]) -> dict[str, Any]:
    before, after = report["before"], report["after"]
    was, now = before["cost"], after["cost"]
    # The gain is held against the waste, not the cost, since no list of shapes helps most passes without a graph.
    helps = was - now > max(_LEAST_SHARE * fmean(before["waste"].values()), _LEAST_GAIN)
    change = f"{'falls' if now < was else 'rises'} from {was:.2%} to {now:.2%}" if now != was else f"stays at {was:.2%}"
    verdict = f"Tuning {'helps' if helps else 'does not help'}: the cost {change}."
    if not helps:
        is_shorter = after["num_shapes"] < before["num_shapes"]
        verdict += " The new shapes only shorten the warm-up." if is_shorter else " Keep the present shapes."
    return {"helps": helps, "verdict": verdict}


def notes_on(report: Mapping[str, Any], tuner: Tuner, regroups: bool) -> Iterator[str]:
    before, after = report["before"], report["after"]
    if not report["steps"]["unseen"]:
        yield "This fit has no unseen part: it is scored on the load that it was fitted to, which flatters it."
    for name in report["kept"]:
        yield f"Too little data to fit the {label(name)} (under {MIN_PASSES} passes), so they are kept."
    if worse := [name for name, was in before["waste"].items() if after["waste"][name] > was + 0.001]:
        yield f"Waste rises in {', '.join(worse).replace('_', ' ')}."
    if after["over_budget"] > before["over_budget"]:
        yield "More passes are over the memory budget than before, and may fail. Try a larger --budget."
    if regroups:
        part = "The curve assumes" if report["steps"]["unseen"] else "These figures assume"
        yield f"{part} that prompts share passes as they do now. Other buckets can group them otherwise."
    yield from tuner.notes(report)
    yield (
        f"Cost is the {tuner.cost_name}, with {report['no_graph_cost']:,} more "
        "padding tokens for each pass without a warmed graph. These are counts of padding, not device time."
    )
