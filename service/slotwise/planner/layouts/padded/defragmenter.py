"""vllm-gaudi's defragmenter. Under contiguous attention it moves blocks down, which shortens the decodes' lists."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from slotwise.planner.counts import StepStats
from slotwise.planner.layouts.padded.buckets.lookup import contiguous_shape
from slotwise.planner.layouts.padded.executed import ExecutedPass, as_executed
from slotwise.planner.layouts.padded.settings import PaddedSettings
from slotwise.planner.plan import Plan

_MAX_HOLES, _MAX_SWAPS = 32, 512


class Defragmenter:
    """Follows steps that carry the scheduler's block ids. `requests` are those of a recording's first state."""

    def __init__(self, settings: PaddedSettings, requests: Iterable[Mapping[str, Any]]) -> None:
        self._settings, self._parts = settings, settings.block_size // settings.decode_block_size
        num_blocks = settings.scratch_block // self._parts
        self._places = np.arange(num_blocks)  # Where each of the scheduler's blocks lies.
        self._blocks = np.arange(num_blocks)  # The inverse.
        self._references = np.zeros(num_blocks, np.int64)  # By place.
        self._held: dict[str, list[int]] = {}
        self._take_in({"requests": requests})

    def stats_of(self, step: Mapping[str, Any], plan: Plan) -> StepStats:
        """`step` is in its JSON form. The plan's stats, with the decode's shape by where its blocks really lie."""
        self._take_in(step)
        self._defragment()
        stats = plan.stats()
        batch: Any = plan.batches and plan.batches[-1]
        if not batch or not batch.contiguous:
            return stats
        blocks, parts = np.divmod(batch.block_list[batch.block_groups >= 0], self._parts)
        length, (*prefills, decode) = int((self._places[blocks] * self._parts + parts).max()) + 1, stats.passes
        rows, query, entries, _ = map(int, contiguous_shape(self._settings, decode.num_reqs, len(blocks), length))
        counts = decode.num_reqs, decode.num_tokens, decode.num_blocks
        passes = [ExecutedPass("prefill", *each[2:4], each.num_blocks, each.need, each.shape) for each in prefills]
        passes.append(ExecutedPass("decode", *counts, (decode.num_reqs, 1, length), (rows, query, entries)))
        moved = as_executed(stats, passes, self._settings)[0]
        return moved._replace(passes=[*prefills, moved.passes[-1]])

    def _take_in(self, step: Mapping[str, Any]) -> None:
        """As in the engine, a preempted request's blocks count as used until it finishes."""
        for req_id in step.get("finished") or ():
            np.subtract.at(self._references, self._places[self._held.pop(req_id, [])], 1)
        for request in step["requests"]:
            if tables := request.get("block_ids") or request.get("new_block_ids"):
                self._held.setdefault(request["id"], []).extend(tables[0])
                np.add.at(self._references, self._places[tables[0]], 1)

    def _defragment(self) -> None:
        used = np.flatnonzero(self._references > 0)
        if not len(used) or used[-1] - _MAX_HOLES <= len(used):
            return
        free = (np.flatnonzero(self._references[1:] <= 0) + 1)[: min(len(used), _MAX_SWAPS)]
        highest = used[::-1][: len(free)]
        sources, targets = highest[free < highest], free[free < highest]
        these, those = np.concatenate([sources, targets]), np.concatenate([targets, sources])
        self._references[these], self._blocks[these] = self._references[those], self._blocks[those]
        self._places[self._blocks[these]] = these
