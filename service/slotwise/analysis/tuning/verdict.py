"""What a tuning report's figures mean, in words."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from slotwise.analysis.tuning.graph_lists import DECODE, PREFILL
from slotwise.planner.config import Config
from slotwise.views.tuning import label

MIN_PASSES = 50
_LEAST_SHARE, _LEAST_GAIN = 0.05, 0.0001


def verdict_on(report: Mapping[str, Any]) -> dict[str, Any]:
    before, after = report["before"], report["after"]
    was, now = before["cost"], after["cost"]
    # Against the waste, since most passes without a graph are beyond any list of shapes.
    helps = was - now > max(_LEAST_SHARE * fmean(before["waste"].values()), _LEAST_GAIN)
    change = f"{'falls' if now < was else 'rises'} from {was:.2%} to {now:.2%}" if now != was else f"stays at {was:.2%}"
    verdict = f"Tuning {'helps' if helps else 'does not help'}: the cost {change}."
    if not helps:
        is_shorter = after["num_shapes"] < before["num_shapes"]
        verdict += " The new shapes only shorten the warm-up." if is_shorter else " Keep the present shapes."
    return {"helps": helps, "verdict": verdict}


def line_terms(config: Config, shapes: Mapping[str, list[Any]]) -> dict[str, str]:
    """Which releases take the line that applies the shapes, and which of a user's own settings would clash with it."""
    if config.has_two_graph_lists:
        tokens, requests = (max(shapes[name], default=0) for name in (PREFILL, DECODE))
        return {
            "releases": "The line below is for vLLM 0.34 and later. For an older release, tune with --vllm 0.33.",
            "clashes": "Remove cudagraph_capture_sizes and max_cudagraph_capture_size, as keys and as flags: vLLM "
            f"refuses them beside it. It also refuses a max_prefill_cudagraph_capture_tokens below {tokens}, and a "
            f"max_decode_cudagraph_capture_requests below {requests}.",
        }
    if config.layout == "padded":
        return {}
    if config.uses_acl:
        return {"releases": "The line below is for vllm-ascend on vLLM 0.33 and older."}
    return {
        "releases": "The line below is for vLLM 0.33 and older. Later releases deprecate its key and have two lists of "
        "graphs: for those, tune with --vllm 0.36."
    }


def notes_on(report: Mapping[str, Any], config: Config, regroups: bool) -> Iterator[str]:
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
    if gaps := report["uncovered"]:
        only_shared = all(gap["needs_shared_blocks"] for gap in gaps)
        loads = "decode batches that list more than three times the cache" if only_shared else "some loads"
        yield f"No bucket covers {loads}; `slotwise buckets --bucket-file` lists them."
    if config.layout == "padded" and config.bucketing.strategy == "pad":
        yield (
            "Under the pad strategy, vllm-gaudi slices attention and masks only as much padding as it would make. "
            "These buckets can pad more, which would corrupt attention: keep VLLM_HPU_FSDPA_SLICE_ENABLED=false."
        )
    if config.graph_mode in ("FULL_AND_PIECEWISE", "FULL", "PIECEWISE") and config.layout == "flat":
        sizes = report[PREFILL if config.has_two_graph_lists else "capture_sizes"]
        share, largest = after["without_graph"] / max(after["passes"], 1), max(sizes, default=0)
        if share > 0.01 and not sizes:
            yield f"{share:.0%} of steps have no graph. --prompt-budget allows prefill graphs, which use memory."
        elif share > 0.01 and largest < config.max_num_batched_tokens and config.graph_rule != "acl_310p":
            yield f"{share:.0%} of steps have no graph. --max-capture-size allows larger ones, which use memory."
    if "capture_sizes" in report and config.max_cudagraph_capture_size not in (None, report["capture_sizes"][-1]):
        yield "Leave out max_cudagraph_capture_size: vLLM refuses one that is not the largest of the sizes."
    yield (
        f"Cost is the {'mean ' if config.layout == 'padded' else ''}waste, with {report['no_graph_cost']:,} more "
        "padding tokens for each pass without a warmed graph. These are counts of padding, not device time."
    )
