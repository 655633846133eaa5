"""The passes that an observed engine really ran, in place of those that the planner expected."""

from itertools import islice
from typing import Any, NamedTuple

from pydantic import StrictBool

from slotwise.planner.counts import PADDING_TOKENS, Counts, PassStats, Row, StepStats
from slotwise.planner.layouts.padded.buckets.lookup import prompt_shape
from slotwise.planner.layouts.padded.buckets.warm_up import is_decode_warmed, is_prompt_warmed
from slotwise.planner.layouts.padded.bypass import why_bypass
from slotwise.planner.layouts.padded.cut.passes import count_pass
from slotwise.planner.layouts.padded.settings import PaddedSettings
from slotwise.planner.settings.schema import Natural, Positive
from slotwise.planner.shape import REASON_CODES, BatchPhase


class ExecutedPass(NamedTuple):
    phase: BatchPhase
    num_reqs: Positive
    num_tokens: Positive
    num_blocks: Natural
    need: tuple[Positive, Positive, Natural]
    shape: tuple[Positive, Positive, Natural]
    is_warmed: StrictBool | None = None  # By the engine's own account, if it gave one.


def as_executed(expected: StepStats, executed: list[ExecutedPass], settings: PaddedSettings) -> tuple[StepStats, bool]:
    """Passes that cannot hold the step are not believed."""
    tokens = expected.counts.tokens
    if sum(each.num_tokens for each in executed) != sum(tokens) or not all(map(_holds_its_load, executed)):
        return expected, False
    packed: Any = [*tokens, *[0] * (PADDING_TOKENS + 3)]
    for each in executed:
        count_pass(packed, each.phase == "decode", each.need[0], each.shape, each.num_tokens, each.num_blocks)

    def rows() -> list[list[Row]]:
        in_order = (row for group in expected.rows() for row in group)
        return [[*islice(in_order, each.num_reqs)] for each in executed]

    passes = [_stats_of(each, settings) for each in executed]
    planned, ran = (sorted((str(each.phase), each.shape) for each in listed) for listed in (expected.passes, passes))
    return StepStats(
        Counts.unpack(tuple(packed), expected.counts.causes), passes, expected.num_swaps, rows
    ), planned == ran


def _stats_of(executed: ExecutedPass, settings: PaddedSettings) -> PassStats:
    phase, num_reqs, num_tokens, num_blocks, need, shape, is_warmed = executed
    reason = REASON_CODES[why_bypass(settings, shape, phase == "decode")]
    if is_warmed is None and phase == "decode":
        is_warmed = is_decode_warmed(settings, shape[0], shape[2], settings.contiguous_pa and num_tokens == num_reqs)
    elif is_warmed is None:  # A merged pass rounds its context in its own way, so only its need says anything.
        is_warmed = is_prompt_warmed(
            settings, *(prompt_shape(settings, *need)[:3] if settings.merged_prefill else shape)
        )
    sizes = num_reqs, num_tokens, need, shape
    return PassStats("NONE" if reason else "FULL", reason, *sizes, False, phase, num_blocks, not is_warmed)


def _holds_its_load(executed: ExecutedPass) -> bool:
    """If it did not, a counter of padding would fall."""
    phase, _, num_tokens, num_blocks, (needed_rows, _, _), (rows, query, blocks), _ = executed
    entries = blocks if phase == "decode" else rows * blocks
    is_sound = phase == "prefill" or query == 1
    return is_sound and needed_rows <= rows and num_tokens <= needed_rows * query and num_blocks <= entries
