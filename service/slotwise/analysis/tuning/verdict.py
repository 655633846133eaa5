"""What a tuning report's figures mean, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from slotwise.analysis.tuning.interface import MIN_PASSES, Tuner
from slotwise.views.tuning import label

_LEAST_SHARE, _LEAST_GAIN = 0.05, 0.0001


def verdict_on(report: Mapping[str, Any], tuner: Tuner, budget: int) -> dict[str, Any]:
    before, after = report["before"], report["after"]
    was, now = before["cost"], after["cost"]
    # The gain is held against the padding, not the cost, since no list of shapes helps most passes without a graph.
    is_gain = was - now > max(_LEAST_SHARE * before["avoidable"], _LEAST_GAIN)
    is_shorter = budget < before["num_shapes"] and now <= was  # The user has asked for a shorter warm-up.
    change = f"{'falls' if now < was else 'rises'} from {was:.2%} to {now:.2%}" if now != was else f"stays at {was:.2%}"
    change = f"the share of work that is lost {change}"
    if not (is_gain or is_shorter):
        return {"helps": False, "verdict": f"Tuning does not help: {change}. Keep the present shapes."}
    if objections := [*tuner.objections(before, after)]:
        verdict = f"Tuning does not help: {change}, but {' and '.join(objections)}. Keep the present shapes."
        return {"helps": False, "verdict": verdict}
    return {"helps": True, "verdict": f"Tuning helps: {'' if is_gain else 'the warm-up is shorter, and '}{change}."}


def notes_on(report: Mapping[str, Any], tuner: Tuner, unsafe: Mapping[str, str], regroups: bool) -> Iterator[str]:
    before, after = report["before"], report["after"]
    if not report["steps"]["unseen"]:
        yield "This fit has no unseen part: it is scored on the load that it was fitted to, which flatters it."
    for name in report["kept"]:
        reason = unsafe.get(name, f"there is too little data to fit them (under {MIN_PASSES} passes)")
        yield f"The {label(name)} are kept, since {reason}."
    if worse := [name for name, was in before["waste"].items() if after["waste"][name] > was + 0.001]:
        yield f"Waste rises in {', '.join(worse).replace('_', ' ')}."
    if after["over_budget"] > before["over_budget"]:
        yield "More passes are over the memory budget than before, and may fail. Try a larger --budget."
    if regroups:
        part = "The curve assumes" if report["steps"]["unseen"] else "These figures assume"
        yield f"{part} that prompts share passes as they do now. Other buckets can group them otherwise."
    yield from tuner.notes(report)
    yield (
        f"Lost work is padding, and {report['no_graph_cost']:,} tokens for each pass without a warmed graph, as a "
        f"share of {tuner.cost_note}. These are counts, not device time."
    )
