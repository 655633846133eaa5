"""Running totals over steps, in plain lists. Metrics and reports both read them."""

from bisect import bisect_left
from collections.abc import Sequence

from slotwise.planner.config import Config
from slotwise.planner.counts import COMPOSITIONS, PHASES, StepStats
from slotwise.planner.layouts import PADDING_CAUSES
from slotwise.planner.shape import REASONS, GraphMode, Reason


def waste(real: int, padding: int) -> float:
    return padding / (real + padding) if padding else 0.0


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # The last is for values above every bound.
        self.total: float = 0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Tally:
    def __init__(self) -> None:
        self.steps = dict.fromkeys(COMPOSITIONS, 0)
        self.tokens = dict.fromkeys(PHASES, 0)
        self.kv_blocks = dict.fromkeys(PHASES, 0)
        self.padding_tokens = dict.fromkeys(PADDING_CAUSES, 0)
        self.padding_kv_blocks = dict.fromkeys(PHASES, 0)
        self.bucket_misses = dict.fromkeys(PHASES, 0)
        self.decode_batch_tokens = 0  # Not quite the decode phase's: a replay's single token runs there too.
        self.over_budget = 0
        self.forward_passes: dict[tuple[GraphMode, Reason | None], int] = {("FULL", None): 0, ("PIECEWISE", None): 0}
        self.forward_passes.update({("NONE", reason): 0 for reason in REASONS})
        self.swaps = 0
        self.batch_rows = Histogram([2**power for power in range(11)])
        self.batch_tokens = Histogram([2**power for power in range(16)])
        self.padding_ratio = Histogram([0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75])

    def add(self, stats: StepStats) -> None:
        counts = stats.counts
        if composition := counts.composition:
            self.steps[composition] += 1
        for index, phase in enumerate(PHASES):
            self.tokens[phase] += counts.tokens[index]
            self.kv_blocks[phase] += counts.kv_blocks[index]
        for index, cause in enumerate(counts.causes):
            self.padding_tokens[cause] += counts.padding_tokens[index]
        for index, count in enumerate(counts.padding_kv_blocks):
            self.padding_kv_blocks[PHASES[index]] += count
        self.swaps += stats.num_swaps
        for batch in stats.passes:
            self.forward_passes[batch.graph_mode, batch.reason] += 1
            self.batch_rows.add(batch.num_reqs)
            if batch.phase:
                real, padding = batch.num_tokens, batch.num_tokens_after_padding - batch.num_tokens
                self.bucket_misses[batch.phase] += batch.is_miss
                self.decode_batch_tokens += batch.num_tokens if batch.phase == "decode" else 0
                self.over_budget += batch.over_budget
            else:  # Under PCP a batch is only one rank's part of the step.
                real, padding = sum(counts.tokens), sum(counts.padding_tokens)
            self.batch_tokens.add(real)
            self.padding_ratio.add(waste(real, padding))

    def waste(self, config: Config) -> dict[str, float]:
        real, padding = sum(self.tokens.values()), sum(self.padding_tokens.values())
        if config.layout == "flat":
            causes = ("prefill_alignment", "decode_duplication", "graph") if config.uses_acl else ()
            shares = {cause: self.padding_tokens[cause] / max(real + padding, 1) for cause in causes}
            return {"tokens": waste(real, padding), **shares}
        decode_padding, blocks, padding_blocks = (
            self.padding_tokens["decode_pad_rows"],
            self.kv_blocks,
            self.padding_kv_blocks,
        )
        return {
            "tokens": waste(real, padding),
            "prompt_tokens": waste(real - self.decode_batch_tokens, padding - decode_padding),
            "context_blocks": waste(blocks["extend"], padding_blocks["extend"] + padding_blocks["prefill"]),
            "decode_rows": waste(self.decode_batch_tokens, decode_padding),
            "decode_blocks": waste(blocks["decode"], padding_blocks["decode"]),
        }
