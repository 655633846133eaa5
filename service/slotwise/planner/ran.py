"""What an observed engine says that it ran, and that in place of what the planner expected."""

from itertools import islice
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter

from slotwise.planner.batch import BatchPhase, Reason
from slotwise.planner.config import Config
from slotwise.planner.counts import FlatCounts
from slotwise.planner.limits import MAX_NUM_SEQS
from slotwise.planner.outline import FlatPass, Outline, PaddedPass, Row
from slotwise.planner.schema import Natural, Positive
from slotwise.planner.stages.bypass import why_bypass
from slotwise.planner.stages.count import count_passes
from slotwise.planner.step import GraphMode


class FlatRun(NamedTuple):
    graph_mode: GraphMode
    num_tokens_after_padding: Positive
    is_data_parallel: bool


class PaddedRun(NamedTuple):
    phase: BatchPhase
    num_reqs: Positive
    num_tokens: Positive
    num_blocks: Natural
    need: tuple[Positive, Positive, Natural]
    shape: tuple[Positive, Positive, Natural]


_FLAT_RUNS: TypeAdapter[Any] = TypeAdapter(Annotated[list[FlatRun], Field(max_length=1, fail_fast=True)])
_PADDED_RUNS: TypeAdapter[Any] = TypeAdapter(Annotated[list[PaddedRun], Field(max_length=MAX_NUM_SEQS, fail_fast=True)])


class Reality:
    """Corrects one config's outlines."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._warmed = {"prefill": frozenset(config.prompt_buckets), "decode": frozenset(config.decode_buckets)}
        # Checks a step's passes in their JSON form. A step whose shapes could not be read has none.
        self.runs = _PADDED_RUNS if config.layout == "padded" else _FLAT_RUNS

    def correct(self, expected: Outline, runs: list[FlatRun | PaddedRun]) -> tuple[Outline, bool]:
        """Also says whether the engine ran the shapes expected. Runs that cannot hold the step are passed over."""
        if not runs or not expected.passes:
            return expected, True
        first, run = expected.passes[0], runs[0]
        if isinstance(first, FlatPass) and isinstance(run, FlatRun):
            return _flat(expected, first, run)
        return self._padded(expected, [each for each in runs if isinstance(each, PaddedRun)])

    def _padded(self, expected: Outline, runs: list[PaddedRun]) -> tuple[Outline, bool]:
        decode, extend, prefill = expected.counts.tokens
        if sum(run.num_tokens for run in runs) != decode + extend + prefill or not all(map(_holds_its_load, runs)):
            return expected, False
        passes = [*map(self._pass, runs)]

        def rows() -> list[list[Row]]:
            in_order = (row for group in expected.rows() for row in group)
            return [[*islice(in_order, run.num_reqs)] for run in runs]

        shapes = sorted((each.phase, each.shape) for each in expected.passes if isinstance(each, PaddedPass))
        outline = Outline(count_passes((decode, extend, prefill), passes), passes, expected.num_swaps, rows)
        return outline, shapes == sorted((run.phase, run.shape) for run in runs)

    def _pass(self, run: PaddedRun) -> PaddedPass:
        warmed, reason = self._warmed[run.phase], why_bypass(self._config, run.shape, run.phase == "decode")
        # The engine may round or cut a warmed bucket, and keeps the shapes that it made up for earlier misses.
        is_miss = run.shape not in warmed and not any(all(map(int.__le__, run.need, each)) for each in warmed)
        sizes = run.num_reqs, run.num_tokens, run.phase, run.need, run.shape, run.num_blocks
        return PaddedPass("NONE" if reason else "FULL", reason, *sizes, is_miss, False)


def _holds_its_load(run: PaddedRun) -> bool:
    """Or a counter of padding would fall."""
    rows, query, blocks = run.shape
    entries = blocks if run.phase == "decode" else rows * blocks
    is_sound = run.phase == "prefill" or query == 1
    return is_sound and run.need[0] <= rows and run.num_tokens <= run.need[0] * query and run.num_blocks <= entries


def _flat(expected: Outline, modelled: FlatPass, run: FlatRun) -> tuple[Outline, bool]:
    if (run.graph_mode, run.num_tokens_after_padding) == (modelled.graph_mode, modelled.num_tokens_after_padding):
        return expected, True
    padding = run.num_tokens_after_padding - modelled.num_tokens
    if padding < 0:
        return expected, False
    reason: Reason | None = None
    if run.graph_mode == "NONE":
        reason = modelled.reason or ("data_parallel" if run.is_data_parallel else "engine_choice")
    tokens, kv_blocks, (own, _, *others) = expected.counts[:3]
    for_graph = min(own, padding) if run.is_data_parallel else padding
    counts = FlatCounts(tokens, kv_blocks, (for_graph, padding - for_graph, *others))
    ran = modelled._replace(
        graph_mode=run.graph_mode, reason=reason, num_tokens_after_padding=run.num_tokens_after_padding
    )
    # A rank cannot know its peers' loads, so following them is no fault of the model.
    return expected._replace(counts=counts, passes=[ran]), run.is_data_parallel
