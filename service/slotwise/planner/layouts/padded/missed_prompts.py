"""The stock runner adds each missed prompt shape to its buckets, where later prefills may find it first."""

import numpy as np

from slotwise.planner.counts import StepStats
from slotwise.planner.layouts.padded.buckets.lookup import prompt_shape
from slotwise.planner.layouts.padded.executed import ExecutedPass, as_executed
from slotwise.planner.layouts.padded.settings import PaddedSettings
from slotwise.planner.settings.bucketing import Bucket


class MissedPrompts:
    """Follows one engine's prefills, in the order in which they ran."""

    def __init__(self, settings: PaddedSettings) -> None:
        self._warmed = settings
        self._present = settings._replace(prompt_buckets=settings.prompt_buckets.astype(object))
        # A merged pass takes only its query from a bucket, and a runner that warms every bucket is not the stock one.
        is_stock = not (settings.merged_prefill or settings.warms_every_bucket)
        self._remembers = is_stock and len(settings.prompt_buckets) > 0
        self._shapes: dict[Bucket, Bucket] = {}

    def shape_of(self, need: Bucket) -> Bucket:
        if need not in self._shapes:
            rows, query, blocks, is_covered = prompt_shape(self._present, *need)
            if self._remembers and not is_covered:
                buckets = sorted([*self._present.prompt_buckets.tolist(), [rows, query, blocks]])
                self._present, self._shapes = self._present._replace(prompt_buckets=np.array(buckets, object)), {}
            self._shapes[need] = rows, query, blocks
        return self._shapes[need]

    def as_run(self, stats: StepStats) -> StepStats:
        shapes = [self.shape_of(each.need) if each.phase == "prefill" else each.shape for each in stats.passes]
        if not self._remembers or shapes == [each.shape for each in stats.passes]:
            return stats
        passes = [
            ExecutedPass(each.phase or "decode", *each[2:4], each.num_blocks, each.need, shape)
            for each, shape in zip(stats.passes, shapes, strict=True)
        ]
        return as_executed(stats, passes, self._warmed)[0]
