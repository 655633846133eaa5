"""A tuning report's tables, as the terminal and the HTML file both show them."""

from collections.abc import Callable, Mapping
from typing import Any

from slotwise.views.charts import duration
from slotwise.views.names import describe_config

Report = Mapping[str, Any]  # What `slotwise tune --json` prints.

_LABELS = {
    "prefill_cudagraph_capture_token_sizes": "prefill token sizes",
    "decode_cudagraph_capture_request_sizes": "decode request sizes",
}


def label(name: str) -> str:
    """What a person reads for one of the report's keys."""
    return _LABELS.get(name) or name.replace("_", " ")


def tuning_section(report: Report) -> dict[str, Any]:
    """What templates/tuning.html takes."""
    lines = {
        name.replace("_", " "): [(point["num_shapes"], point["waste"][name]) for point in report["curve"]]
        for name in _curve_names(report)
    }
    tables = {"split": describe_split(report), "comparison": comparison(report), "curve_table": curve_table(report)}
    return {**report, **tables, "curve_lines": lines, "how_to_apply": how_to_apply(report), "terms": terms_of(report)}


def describe_split(report: Report) -> str:
    fitted, unseen = report["steps"]["fitted"], report["steps"]["unseen"]
    scored = f"scored on {unseen:,} later ones" if unseen else "scored on the same"
    return f"{describe_config(report['config'])}: fitted on {fitted:,} steps, and {scored}"


def how_to_apply(report: Report) -> str:
    """What stands before the line that applies the shapes."""
    if not report["out"]:
        return f"Nothing is written.{' To write the new shapes, add --out FILE.' if report['helps'] else ''}"
    where = "run this before vLLM starts" if "prompt_buckets" in report else "add this to `vllm serve`"
    return f"Wrote {report['out']}. To use the new shapes{'' if report['helps'] else ' all the same'}, {where}:"


def terms_of(report: Report) -> list[str]:
    """What a user must know before using the line that applies the shapes."""
    if not report["out"]:
        return []
    check = (
        f"Once they run, slotwise_bucket_set_info has the hash {report['hash']['after']}, and "
        "`slotwise tune --check FILE URL` passes."
    )
    return [*(report[key] for key in ("releases", "clashes") if key in report), check]


def comparison(report: Report) -> dict[str, list[tuple[str, str, str]]]:
    """For each title, rows of a name, the value before and the value after."""
    before, after = report["before"], report["after"]

    def rows(key: str, show: Callable[[Any], str]) -> list[tuple[str, str, str]]:
        return [
            (label(name), show(before[key][name]) if name in before[key] else "", show(value))
            for name, value in after[key].items()
        ]

    def row(name: str, key: str, show: Callable[[Any], str] = "{:,}".format) -> tuple[str, str, str]:
        return name, show(before[key]), show(after[key])

    at_risk = [row("without a warmed bucket", "misses")] if "prompt_buckets" in report else []
    if report["config"].get("prefill_memory_budget"):
        at_risk.append(row("over the memory budget", "over_budget"))
    memory = {}
    if "prompt_buckets" in report:
        bias = row("attention bias", "largest_bias_bytes", lambda size: f"{size / 2**20:,.0f} MiB")
        memory["Largest bucket"] = [bias, row("decode blocks", "largest_decode_blocks")]
    return {
        "Waste": rows("waste", "{:.2%}".format),
        "Padding tokens by cause": rows("padding_tokens", "{:,}".format),
        "Passes": [row("all", "passes"), row("without a graph", "without_graph"), *at_risk],
        "Shapes": [
            *rows("shapes", "{:,}".format),
            row("warm-up" if report["is_warm_up_measured"] else "assumed warm-up", "warm_up_s", duration),
        ],
        **memory,
        "Worst padding of any load": rows("worst_padding", lambda worst: f"{worst['factor']:,.1f}x"),
    }


def curve_table(report: Report) -> list[list[str]]:
    """A header, and a row for each budget."""
    names = _curve_names(report)
    eager = ["No graph"] if any(point["without_graph"] for point in report["curve"]) else []
    return [["Shapes", "Warm-up", *(name.replace("_", " ").capitalize() for name in names), *eager]] + [
        [
            f"{point['num_shapes']:,}",
            duration(point["warm_up_s"]),
            *(f"{point['waste'][name]:.2%}" for name in names),
            *(f"{point['without_graph']:,}" for _ in eager),
        ]
        for point in report["curve"]
    ]


def _curve_names(report: Report) -> list[str]:
    return [name for name in report["after"]["waste"] if name != "tokens"] or ["tokens"]
