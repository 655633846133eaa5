"""The figures at the top of a page: how much is padding, and why."""

from typing import NamedTuple

from slotwise.planner.shape import Reason
from slotwise.views.activity import Activity

_TUNE = "Fit the buckets to this load with `slotwise tune`."
# What each cause of padding is, and what lowers it. Backticks enclose code.
CAUSES = {
    "graph": ("up to the next capture size", "Fit the capture sizes to this load with `slotwise tune`."),
    "data_parallel": ("to match other data-parallel ranks", "Spread the load more evenly over the ranks."),
    "prefill_alignment": ("to split prefills evenly over PCP ranks", "A smaller `pcp_size` pads short prompts less."),
    "decode_duplication": ("decodes repeated on each PCP rank", "Run decodes on workers without PCP."),
    "query_length": ("behind a prompt, up to its bucket", _TUNE),
    "prefill_pad_rows": ("empty rows in prefill batches", _TUNE),
    "decode_pad_rows": ("empty rows in decode batches", _TUNE),
}
REASONS: dict[Reason, str] = {
    "graphs_disabled": "Graphs are turned off, or there are no capture sizes.",
    "above_max_capture_size": "The batch is larger than the largest that is captured.",
    "not_uniform_decode": "Only decode graphs are captured, and the batch is not a uniform decode.",
    "no_decode_graph": "Only decode graphs are captured, and none is large enough.",
    "data_parallel": "Another data-parallel rank had no graph.",
    "context_above_max_capture_size": "With its context, the prefill is larger than the largest that is captured.",
    "attention_state": "The 310P has no graph for this attention state.",
    "engine_choice": "The observed engine chose none, for a reason that Slotwise does not model.",
}


class Part(NamedTuple):
    name: str
    amount: int
    share: float


class Summary(NamedTuple):
    waste: float
    num_steps: int
    compositions: list[Part]
    num_passes: int
    real: int
    padding: int
    causes: list[Part]  # Largest first. Shares are of all tokens run, so they add up to `waste`.
    wastes: dict[str, float]  # The layout's kinds of waste, other than `waste` and the shares of `causes`.
    no_graph: int
    reasons: list[Part]  # Largest first, with shares of all passes.
    misses: int
    over_budget: int


def summary_of(activity: Activity) -> Summary:
    tally = activity.tally
    wastes = tally.waste(activity.config)
    padding_tokens = tally.padding_tokens
    real, padding = sum(tally.tokens.values()), sum(padding_tokens.values())
    num_passes = sum(tally.forward_passes.values())
    reasons = {reason: count for reason, count in tally.without_graph.items() if count}
    return Summary(
        waste=wastes["tokens"],
        num_steps=sum(tally.steps.values()),
        compositions=_parts(tally.steps, sum(tally.steps.values())),
        num_passes=num_passes,
        real=real,
        padding=padding,
        causes=_parts({cause: padding_tokens[cause] for cause in activity.layout.causes}, real + padding),
        wastes={name: share for name, share in wastes.items() if name not in ("tokens", *padding_tokens)},
        no_graph=sum(reasons.values()),
        reasons=_parts(reasons, num_passes),
        misses=sum(tally.bucket_misses.values()),
        over_budget=tally.over_budget,
    )


def _parts(amounts: dict[str, int], whole: int) -> list[Part]:
    parts = (Part(name, amount, amount / max(whole, 1)) for name, amount in amounts.items())
    return sorted(parts, key=lambda part: -part.amount)
