"""Which prefills share a pass. Both rules fill `ends` with where each group of `prefills` ends."""

import math

from slotwise.planner.arrays import Int32s
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.buckets.lookup import prompt_shape
from slotwise.planner.layouts.padded.buckets.warm_up import is_prompt_warmed
from slotwise.planner.layouts.padded.cut.costs import is_over_budget, pass_cost
from slotwise.planner.layouts.padded.settings import CutScratch, PaddedSettings
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import context_len

# Rows, query tokens and context blocks.
Need = tuple[int, int, int]
NO_NEED = 0, 0, 0
_ROW_ORDER, _BY_CONTEXT, _BY_QUERY = range(3)


@kernel
def context_blocks(step: Delta, settings: PaddedSettings, index: int) -> int:
    return (context_len(step, index) + settings.context_block_size - 1) // settings.context_block_size


@kernel
def with_request(need: Need, step: Delta, settings: PaddedSettings, index: int) -> Need:
    rows, query, blocks = need
    its_query, its_blocks = step.num_scheduled_tokens[index], context_blocks(step, settings, index)
    if settings.merged_prefill:
        return 1, query + its_query, blocks + its_blocks
    return rows + 1, max(query, its_query), max(blocks, its_blocks)


@kernel
def _may_share(settings: PaddedSettings, rows: int, query: int, blocks: int) -> bool:
    """Whether a pass of this shape may hold several requests."""
    fits = rows <= settings.max_prefill_batch_size and rows * query <= settings.max_num_batched_tokens
    return fits and not is_over_budget(settings, rows, query, blocks)


@kernel
def group_greedily(step: Delta, settings: PaddedSettings, prefills: Int32s, ends: Int32s) -> int:
    """In row order. A request with context runs alone, since every row would be padded to its context."""
    need: Need = NO_NEED
    num_groups = 0
    for at, index in enumerate(prefills):
        need = with_request(need, step, settings, index)
        joins = at > 0 and need[2] == 0
        if joins:
            rows, query, blocks, _ = prompt_shape(settings, need[0], need[1], 0)
            joins = _may_share(settings, rows, query, blocks)
        if not joins:
            need, num_groups = with_request(NO_NEED, step, settings, index), num_groups + 1
        ends[num_groups - 1] = at + 1
    return num_groups


@kernel
def group_cheaply(step: Delta, settings: PaddedSettings, prefills: Int32s, cut: CutScratch) -> int:
    """Reorders `prefills`: the best cuts of three orders. Row order is one, so greedy's groups are a candidate."""
    candidates, starts = cut.candidates[: len(prefills)], cut.starts
    for at, index in enumerate(prefills):
        candidates[at] = index
    lowest, num_groups = math.inf, 0
    for key in range(_BY_QUERY + 1):
        if key != _ROW_ORDER:
            _sort(step, settings, cut.waves, key, candidates)
        cost = _best_cuts(step, settings, candidates, cut)
        if cost < lowest:
            lowest, num_groups, end = cost, 0, len(prefills)
            while end:
                num_groups, end = num_groups + 1, starts[end]
            end = len(prefills)
            for group in range(num_groups - 1, -1, -1):
                cut.ends[group], end = end, starts[end]
            for at, index in enumerate(candidates):
                prefills[at] = index
    return num_groups


@kernel
def _best_cuts(step: Delta, settings: PaddedSettings, prefills: Int32s, cut: CutScratch) -> float:
    """`costs[end]` is the least for the first `end` requests, whose last group then begins at `starts[end]`."""
    costs, starts, waves = cut.costs, cut.starts, cut.waves
    costs[0] = 0
    for end in range(1, len(prefills) + 1):
        need: Need = NO_NEED
        costs[end] = math.inf
        for start in range(end - 1, -1, -1):
            need = with_request(need, step, settings, prefills[start])
            rows, query, blocks, is_covered = prompt_shape(settings, need[0], need[1], need[2])
            if start < end - 1:
                # No longer group can mend any of these.
                if (len(settings.prompt_buckets) and not is_covered) or need[0] > settings.max_prefill_batch_size:
                    break
                if (need[2] and not settings.memory_budget) or waves[prefills[start]] != waves[prefills[end - 1]]:
                    break
                is_cold = is_covered and not is_prompt_warmed(settings, rows, query, blocks)
                if is_cold or not _may_share(settings, rows, query, blocks):
                    continue
            cost = costs[start] + pass_cost(settings, rows, query, blocks)
            if cost < costs[end]:
                costs[end], starts[end] = cost, start
    lowest: float = costs[len(prefills)]
    return lowest


@kernel
def _sort(step: Delta, settings: PaddedSettings, waves: Int32s, key: int, prefills: Int32s) -> None:
    """By insertion, which is stable and needs no memory."""
    for end in range(1, len(prefills)):
        index, at = prefills[end], end
        rank = _rank(step, settings, waves, key, index)
        while at and rank < _rank(step, settings, waves, key, prefills[at - 1]):
            prefills[at], at = prefills[at - 1], at - 1
        prefills[at] = index


@kernel
def _rank(step: Delta, settings: PaddedSettings, waves: Int32s, key: int, index: int) -> tuple[int, int, int]:
    blocks = context_blocks(step, settings, index) if key == _BY_CONTEXT else 0
    return waves[index], blocks, step.num_scheduled_tokens[index]
