"""What a tuning report's figures mean, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from slotwise.analysis.tuning.interface import MIN_PASSES, Tuner
from slotwise.analysis.tuning.saving import describe_money
from slotwise.views.tuning import label

_LEAST_SHARE, _LEAST_GAIN = 0.05, 0.0001
_LEAST_TIME = 0.001
_LEAVE_IT = "Leave it as it is."


def verdict_on(report: Mapping[str, Any], tuner: Tuner, budget: int) -> dict[str, Any]:
    before, after = report["before"], report["after"]
    is_gain, is_no_loss, change = _by_time(report["time"]) if report["time"] else _by_counts(before, after)
    is_shorter = budget < before["num_shapes"] and is_no_loss  # The user has asked for a shorter warm-up.
    if not (is_gain or is_shorter):
        return {"helps": False, "verdict": f"Tuning does not help: {change}. {_LEAVE_IT}"}
    if objections := [*tuner.objections(before, after)]:
        return {
            "helps": False,
            "verdict": f"Tuning does not help: {change}, but {' and '.join(objections)}. {_LEAVE_IT}",
        }
    return {"helps": True, "verdict": f"Tuning helps: {'' if is_gain else 'the warm-up is shorter, and '}{change}."}


def _by_time(time: Mapping[str, Any]) -> tuple[bool, bool, str]:
    saved, margin = time["saved_ms"], time["margin_ms"]
    is_gain = saved > margin and time["saved_share"] > _LEAST_TIME
    change = (
        f"it is estimated to save {saved:.3g} ± {margin:.2g} ms of a {time['step_ms']:.4g} ms step, or "
        f"{time['saved_share']:.1%} ± {time['margin_share']:.1%} of device time"
    )
    return is_gain, saved >= -margin, change + (", which is within the model's error" if abs(saved) <= margin else "")


def _by_counts(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[bool, bool, str]:
    was, now = before["cost"], after["cost"]
    # The gain is held against the padding, not the cost, since no list of shapes helps most passes without a graph.
    saved, padding = _per_real_work(was) - _per_real_work(now), _per_real_work(before["avoidable"])
    is_gain = saved > max(_LEAST_SHARE * padding, _LEAST_GAIN)
    change = f"{'falls' if now < was else 'rises'} from {was:.2%} to {now:.2%}" if now != was else f"stays at {was:.2%}"
    return is_gain, now <= was, f"the share of work that is lost {change}"


def _per_real_work(lost_share: float) -> float:
    """Shares of different totals cannot be compared, but the real work is the same under any shapes."""
    return lost_share / max(1 - lost_share, 1e-9)


def notes_on(report: Mapping[str, Any], tuner: Tuner, unsafe: Mapping[str, str], regroups: bool) -> Iterator[str]:
    before, after = report["before"], report["after"]
    yield from _time_notes(report["time"]) if report["time"] else ()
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
    yield report["method"]
    if not report["time"]:
        yield (
            f"Lost work is padding, and {report['no_graph_cost']:,} tokens for each pass without a warmed graph, as a "
            f"share of {tuner.cost_note}. These are counts, not device time."
        )


def _time_notes(time: Mapping[str, Any]) -> Iterator[str]:
    if "money" in time:
        yield describe_money(time["money"])
    if sizes := time.get("largest_graph"):
        yield f"The largest graph rises from {sizes['before']:,} to {sizes['after']:,} tokens; see --max-capture-size."
        if held := time["graph_bytes"]:
            was, now = (held[key] / 2**20 for key in ("before", "after"))
            yield f"Graphs take {was:,.0f} MiB of device memory now, and would take up to about {now:,.0f} MiB."
        else:
            yield "The engine has not said what memory its graphs take, so try the larger ones on a canary."
    if time["unpriced_share"] >= 0.005:
        yield f"{time['unpriced_share']:.0%} of the passes are too far from any timed shape, and so save nothing."
