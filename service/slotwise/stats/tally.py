"""Running totals over steps. Metrics, pages and reports all read them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from operator import add

from slotwise.planner.config import Config
from slotwise.planner.counts import COMPOSITIONS, PHASES, Counts, StepStats, waste
from slotwise.planner.layouts import PADDING_CAUSES, layout_of
from slotwise.planner.shape import REASONS, GraphMode, Reason

_ROW_BOUNDS = tuple(2**power for power in range(11))
_TOKEN_BOUNDS = tuple(2**power for power in range(16))
_RATIO_BOUNDS = 0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # The last is for values above every bound.
        self.total: float = 0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def merge(self, other: "Histogram") -> None:
        self.counts = list(map(add, self.counts, other.counts))
        self.total += other.total


class Tally:
    """The sidecar adds between a worker's steps, so `add` only keeps flat sums. They get their names when read."""

    def __init__(self) -> None:
        self.steps = dict.fromkeys(COMPOSITIONS, 0)
        self.bucket_misses = dict.fromkeys(PHASES, 0)
        self.forward_passes: dict[tuple[GraphMode, Reason | None], int] = {("FULL", None): 0, ("PIECEWISE", None): 0}
        self.forward_passes.update({("NONE", reason): 0 for reason in REASONS})
        self.decode_batch_tokens = 0  # Unlike the decode phase's, this takes in single recomputed tokens.
        self.decodes_without_graph = 0
        self.over_budget = 0
        self.swaps = 0
        self.batch_rows = Histogram(_ROW_BOUNDS)
        self.batch_tokens = Histogram(_TOKEN_BOUNDS)
        self.padding_ratio = Histogram(_RATIO_BOUNDS)
        # For each layout's causes of padding, the sums of its steps' counts, end to end.
        self._sums: dict[tuple[str, ...], Sequence[int]] = {}

    def add(self, stats: StepStats) -> None:
        counts, passes, num_swaps, _ = stats
        tokens, kv_blocks, padding_tokens, padding_kv_blocks, causes = counts
        self._add_counts(causes, tokens + kv_blocks + padding_tokens + padding_kv_blocks)
        self.swaps += num_swaps
        reason = None
        for graph_mode, reason, num_reqs, real, _, shape, _, phase, _, is_miss, over_budget in passes:
            self.forward_passes[graph_mode, reason] += 1
            if phase:
                padding = shape[0] * shape[1] - real
                self.bucket_misses[phase] += is_miss
                self.decode_batch_tokens += real if phase == "decode" else 0
                self.over_budget += over_budget
            else:  # The pass is the whole step, but under PCP its own tokens are only one rank's.
                real, padding = sum(tokens), sum(padding_tokens)
            self.batch_rows.add(num_reqs)
            self.batch_tokens.add(real)
            self.padding_ratio.add(waste(real, padding))
        if composition := counts.composition:
            self.steps[composition] += 1
            # A large prefill without a graph is normal, and so is any step where graphs are off.
            if reason and reason != "graphs_disabled" and composition == "decode_only":
                self.decodes_without_graph += 1

    def merge(self, other: "Tally") -> None:
        for name in ("decode_batch_tokens", "decodes_without_graph", "over_budget", "swaps"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("steps", "bucket_misses", "forward_passes"):
            for key, count in getattr(other, name).items():
                getattr(self, name)[key] += count
        for name in ("batch_rows", "batch_tokens", "padding_ratio"):
            getattr(self, name).merge(getattr(other, name))
        for causes, sums in other._sums.items():
            self._add_counts(causes, sums)

    @property
    def tokens(self) -> dict[str, int]:
        return self._named("tokens", PHASES)

    @property
    def kv_blocks(self) -> dict[str, int]:
        return self._named("kv_blocks", PHASES)

    @property
    def padding_tokens(self) -> dict[str, int]:
        return self._named("padding_tokens", PADDING_CAUSES)

    @property
    def padding_kv_blocks(self) -> dict[str, int]:
        return self._named("padding_kv_blocks", PHASES)

    @property
    def without_graph(self) -> dict[str, int]:
        """The passes that ran without a graph, for each reason."""
        return {reason: count for (_, reason), count in self.forward_passes.items() if reason}

    def waste(self, config: Config) -> dict[str, float]:
        """Each kind of waste that the config's layout has, in the steps of that layout."""
        layout = layout_of(config)
        sums = self._sums.get(layout.causes) or [0] * layout.num_counts
        return layout.wastes(Counts.unpack(tuple(sums), layout.causes), self.decode_batch_tokens)

    def _add_counts(self, causes: tuple[str, ...], counts: Sequence[int]) -> None:
        sums = self._sums.get(causes)
        self._sums[causes] = [*map(add, sums, counts)] if sums else counts

    def _named(self, field: str, names: Iterable[str]) -> dict[str, int]:
        totals = dict.fromkeys(names, 0)
        for causes, sums in self._sums.items():
            for name, count in Counts.unpack(tuple(sums), causes).to_dict().get(field, {}).items():
                totals[name] += count
        return totals
