"""All that the rest of tuning knows of the shapes that it fits. `tuners.py` chooses the implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from slotwise.analysis.tuning.placement import Grid
from slotwise.analysis.tuning.prices import Prices
from slotwise.planner.config import Config
from slotwise.planner.settings.bucketing import Bucket
from slotwise.stats.cost_model import CostModel
from slotwise.stats.shapes import ShapeHistogram

MIN_PASSES = 50

Shapes = dict[str, list[Any]]  # Each list by its name in a config, as it stands in the engine's file.
Case = tuple[str, float, Bucket | int, Bucket | int]  # What is padded, by what factor, the need and its shape.


class Options(NamedTuple):
    no_graph_cost: int
    budget: int | None = None
    prompt_budget: int | None = None
    decode_budget: int | None = None
    max_capture_size: int | None = None
    warm_up_s: float | None = None
    allow_larger_buckets: bool = False
    device_hour_price: float | None = None
    model: CostModel | None = None  # With one, the fit minimises time.

    @property
    def prices(self) -> Prices:
        return Prices(self.no_graph_cost, self.model)


class Lists(NamedTuple):
    """A config's lists of shapes, under the load to fit on."""

    passes: dict[str, int]
    unchanged: Shapes
    fit: Callable[[str, int], list[Any]]  # Takes a list's name and its budget.
    unsafe: Mapping[str, str] = {}  # Why a list stays unchanged whatever the load.


class Tuner(ABC):
    """Fits and scores one config's lists of shapes."""

    warm_up_s: ClassVar[float]  # For each shape. It is assumed, not measured.
    cost_note: ClassVar[str]  # What `cost` is a share of.
    options: ClassVar[tuple[str, ...]] = ()  # Those that it takes, beside the budgets of its lists.
    takes_release: ClassVar[bool] = False  # Whether `--vllm` means anything.

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def fitted_for(self) -> dict[str, Any]:
        """The settings that a fit depends on, beside those that every fit does."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """How many shapes each list has now."""

    @abstractmethod
    def default_budgets(self) -> dict[str, int]:
        """Raises ConfigError if the config has nothing to tune."""

    @abstractmethod
    def lists(self, load: ShapeHistogram, budgets: dict[str, int], options: Options) -> Lists: ...

    @abstractmethod
    def as_loaded(self, shapes: Shapes) -> dict[str, Any]:
        """The settings of a worker that has loaded them."""

    @abstractmethod
    def score(self, load: ShapeHistogram, no_graph_cost: int) -> dict[str, Any]:
        """What a load would waste under the config's shapes, by the planner's own lookup.

        `cost` is the share of all work that is lost: to padding, and `no_graph_cost` for each pass without a graph.
        """

    @abstractmethod
    def passes_of(self, load: ShapeHistogram) -> tuple[Grid, Grid]:
        """How often each need occurs, and the pass that it runs as, for a cost model."""

    @abstractmethod
    def worst_cases(self) -> Iterator[Case]:
        """The loads just above each shape. Among all that the shapes cover, one of these is padded most."""

    @abstractmethod
    def notes(self, report: Mapping[str, Any]) -> Iterator[str]: ...

    def largest_graph(self) -> int:
        """In tokens, where a fit may raise it. Otherwise 0."""
        return 0

    def objections(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
        """What speaks against new shapes, however much they lower the cost."""
        return iter(())

    def simulated(self) -> Iterator[str]:
        """What is assumed of the engine when it runs a trace."""
        return iter(())

    def uncovered(self) -> list[dict[str, Any]]:
        """The loads that would be compiled while serving."""
        return []

    def line_terms(self, shapes: Shapes) -> dict[str, str]:
        """Which releases take the line that applies the shapes, and which of a user's settings clash with it."""
        return {}

    def describe(self) -> str:
        """Names the config, in the refusal of an option."""
        return f"profile {self.config.profile}"
