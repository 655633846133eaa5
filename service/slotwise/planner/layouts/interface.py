"""All that the rest of Slotwise knows of a layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import TypeAdapter

from slotwise.planner.counts import PADDING_TOKENS, PHASES, Counts, Dimensions, Listing, PassStats, StepStats, waste
from slotwise.planner.format import Format
from slotwise.planner.plan import Batch, Plan
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import RequestState
from slotwise.planner.settings.bucketing import Bucket
from slotwise.planner.settings.fields import Settings
from slotwise.planner.shape import BatchPhase, Shape

# From each step in turn, in its JSON form, and its plan, to what a runner makes of it.
Follower = Callable[[Mapping[str, Any], Plan], StepStats]


class Layout(ABC):
    """How one config's steps are cut into batches, and what arrays those have."""

    name: ClassVar[str]  # The value of a config's `layout`.
    settings: ClassVar[tuple[str, ...]]  # Those that mean nothing under another name.
    causes: ClassVar[tuple[str, ...]]  # Of padding tokens.
    fixed_causes: ClassVar[tuple[str, ...]] = ()  # Those of them that no list of shapes would change.
    pads_blocks: ClassVar[bool] = False  # Whether batches have lists of blocks, whose padding is counted.
    has_buckets: ClassVar[bool] = False  # Whether passes run in buckets, which they can miss.
    pass_kinds: ClassVar[tuple[str, ...]]  # A histogram of shapes keeps these apart.
    num_scratch_blocks: ClassVar[int] = 0  # What the cache needs beyond `num_blocks`.
    # The compiled entry point. It passes its own `cut` and `fill` to `plan_step`.
    entry: ClassVar[Callable[[int, int, int, int, int], int]]
    # Checks the JSON form of the passes that an observed engine ran in a step. It has none if they are not known.
    executed_passes: ClassVar[TypeAdapter[Any]]

    def __init__(self, config: Settings) -> None:
        self.config = config

    @classmethod
    def takes(cls, config: Settings) -> bool:
        return config.layout == cls.name

    @abstractmethod
    def complete_config(self) -> None:
        """Give the layout's settings their defaults, and refuse those that do not agree."""

    @property
    @abstractmethod
    def warnings(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def batch_type(self) -> type[Batch]: ...

    @property
    @abstractmethod
    def largest_batch(self) -> dict[str, int]:
        """Header fields under which each array is at least as long as in any real batch."""

    @abstractmethod
    def rules(self) -> Any:
        """A new record of settings and scratch space, for the entry point."""

    @abstractmethod
    def proposal(self, rules: Any) -> Shape:
        """This rank's own shape, as a trial of a step has left it in `rules`."""

    @abstractmethod
    def as_executed(self, expected: StepStats, passes: list[Any]) -> tuple[StepStats, bool]:
        """A step's stats by an observed engine's own `executed_passes`, and whether those are the ones expected."""

    @property
    @abstractmethod
    def warmed_shapes(self) -> dict[str, Sequence[Dimensions]]:
        """Each list of shapes that the device warms, by its name, in rising order."""

    @abstractmethod
    def listing_of(self, each: PassStats) -> Listing | None:
        """Where a pass stands in `warmed_shapes`. None if no list of shapes would have given it a graph."""

    @abstractmethod
    def need_of(self, each: PassStats) -> tuple[str, Bucket] | None:
        """Which of `pass_kinds` a pass is, and the least shape that holds it. None if it ran no request."""

    @property
    def causes_in(self) -> Mapping[BatchPhase | None, tuple[str, ...]]:
        """The causes of the padding tokens in a pass of each phase."""
        return {None: self.causes}

    def stock_runner(self, requests: Iterable[Mapping[str, Any]]) -> Follower:
        """For steps that come straight from a scheduler. `requests` are those that it holds before the first."""
        return lambda _, plan: plan.stats()

    def wastes(self, counts: Counts, decode_batch_tokens: int) -> dict[str, float]:
        """Each kind of waste over many steps, given their totals and the real tokens of their decode batches."""
        return {"tokens": waste(sum(counts.tokens), sum(counts.padding_tokens))}

    @property
    def num_counts(self) -> int:
        """The length of a plan's packed counts."""
        return PADDING_TOKENS + len(self.causes) + len(PHASES) * self.pads_blocks

    @cached_property
    def step_format(self) -> Format:
        return Format(Delta, {"num_kv_groups": len(self.config.kv_groups)})

    @cached_property
    def plan_format(self) -> Format:
        return Format(Plan, {"num_counts": self.num_counts})

    @cached_property
    def batch_format(self) -> Format:
        config = self.config
        constants = {name: getattr(config, name) for name in ("pcp_size", "pcp_rank", "dcp_size", "num_kv_heads")}
        constants |= {"num_kv_groups": len(config.kv_groups), "block_size": config.capacity.block_size}
        return Format(self.batch_type, constants, config.slot_dtype)

    @property
    def max_batch_bytes(self) -> int:
        """Of all of a step's batches together."""
        return self.batch_format.size(**self.largest_batch)

    @property
    def max_plan_bytes(self) -> int:
        seqs = self.config.max_num_seqs
        return self.plan_format.size(num_reqs=seqs, num_swaps=seqs, num_regions=4) + self.max_batch_bytes

    def plan_of(self, delta: Delta, data: bytearray, starts: Iterable[int], state: RequestState | None) -> Plan:
        format: Any = self.batch_format
        batches = [format.kind(format, data, start, delta, state) for start in starts]
        return Plan(self.plan_format, data, batches, delta, self.causes)
