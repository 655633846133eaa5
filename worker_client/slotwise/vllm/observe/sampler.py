"""Choosing the steps whose arrays the sidecar compares with its plan, and cutting those arrays to a bounded size."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from slotwise.planner.config import Config
from slotwise.vllm.adapter.arrays import FlatPass, GaudiPass
from slotwise.vllm.adapter.outputs import by_request
from slotwise.vllm.adapter.readers import Reader
from slotwise.vllm.observe.gaudi_passes import flatten
from slotwise.vllm.observe.log import logger
from slotwise.vllm.observe.probes import Watch
from slotwise.vllm.observe.ring import HostCopies, Ring, copies_from
from slotwise.wire.observed import MAX_SAMPLE_INT32S, Listing, Sample, SampledGroup

VARIABLE = "SLOTWISE_OBSERVE_SAMPLE_EVERY"
DEFAULT_INTERVAL = 64
NOT_COMPARING = "Slotwise does not compare this engine's arrays with its plan"
_MAX_TABLE_INT32S = MAX_SAMPLE_INT32S // 4


class Sampling(NamedTuple):
    reader: Callable[[Callable[[Any], None]], Reader]  # Made from the function that takes each pass.
    groups: dict[int, int]  # The config's index of each KV group that is compared, by vLLM's index.
    max_drafts_in_flight: int


def read_interval() -> int:
    """The steps for each sample, or 0 for no samples."""
    text = os.environ.get(VARIABLE, "").strip() or str(DEFAULT_INTERVAL)
    interval = int(text) if text.isdecimal() and len(text) < 10 else -1
    if interval < 0:
        logger.warning("%s: %s must be a number of steps, and is %r", NOT_COMPARING, VARIABLE, text)
    elif interval == 0:
        logger.info("%s: %s is 0", NOT_COMPARING, VARIABLE)
    return max(interval, 0)


class Sampler:
    """Takes one step of each `interval`: the first that is of interest, or else the last. Nothing here raises."""

    def __init__(self, config: Config, sampling: Sampling, interval: int) -> None:
        self._config, self._sampling, self._interval = config, sampling, interval
        self._reader = sampling.reader(self._take)
        self._watch = Watch(self._reader, NOT_COMPARING)
        self._copies: HostCopies | Ring | None = None
        self._num_steps = self._num_sampled = self._num_in_flight = 0
        self._sizes_seen: set[tuple[int, int]] = set()
        self._number = self._longest = self._room = 0  # Of the step that is being sampled. Its room is in int32s.
        self._is_sampling = False

    def start(self, number: int, output: Any, int32s: bytes, has_arrivals: bool) -> None:
        """For each step that has tokens. `int32s` are the step's own."""
        turn, place = divmod(self._num_steps, self._interval)
        self._num_steps += 1
        if turn < self._num_sampled or self._watch.is_broken or (self._copies and not self._copies.has_room):
            return
        scheduled = by_request(output)[0]
        size = len(scheduled), sum(scheduled.values()).bit_length()
        # Arrivals get only every other turn, or a busy engine's steps of pure decodes would never be seen.
        if size not in self._sizes_seen or (has_arrivals and turn % 2 == 0) or place == self._interval - 1:
            self._sizes_seen.add(size)
            _, computed, counts = np.frombuffer(int32s, np.int32, 3 * len(scheduled)).reshape(3, -1)
            self._number, self._longest, self._room = number, int((computed + counts).max()), MAX_SAMPLE_INT32S
            self._num_sampled, self._is_sampling = turn + 1, True
            self._reader.start(output)

    def finish(self) -> tuple[bool, list[Sample], bytes]:
        """Whether this step was sampled. Then the samples that have reached the host, and their int32s."""
        if not (self._is_sampling or self._num_in_flight):
            return False, [], b""
        self._is_sampling, is_sampled = False, self._is_sampling and self._room < MAX_SAMPLE_INT32S
        self._reader.stop()
        try:
            arrived = [*self._copies.collect()] if self._copies and not self._watch.is_broken else []
        except Exception as error:
            self._watch.give_up("a copy from the device", error)
            arrived = []
        self._num_in_flight -= len(arrived)
        return is_sampled, [sample for sample, _ in arrived], b"".join([data for _, data in arrived])

    def _take(self, found: FlatPass | GaudiPass) -> None:
        if isinstance(found, FlatPass):
            self._cut(found, "sequence", self._sampling.groups)
        else:
            groups = {index: kept for index, kept in self._sampling.groups.items() if index == found.kv_group}
            self._cut(*flatten(found, self._config.kv_groups[0].block_size), groups)

    def _cut(self, found: FlatPass, listing: Listing, groups: dict[int, int]) -> None:
        """Where not all groups or rows fit, those that are taken change from one sample to the next."""
        arrays, num_reqs, turn = [found.query_start_loc, found.positions], len(found.req_ids), self._num_sampled
        room, taken, indices = self._room - num_reqs - 1 - len(found.positions), [], [*groups]
        if room < 0:
            return
        for place in range(len(indices)):
            index = indices[(turn + place) % len(indices)]
            kernel_block_size, slots, table = found.group(index)
            if len(slots) > room:
                break
            room -= len(slots)
            table = table[:num_reqs, : -(-self._longest // kernel_block_size) + (listing == "unordered")]
            num_rows = min(room, _MAX_TABLE_INT32S // len(indices)) // max(table.shape[1], 1)
            first_row = turn * num_rows % len(table) if num_rows < len(table) else 0
            table = table[first_row : first_row + num_rows]
            room -= table.shape[0] * table.shape[1]
            arrays += slots, table
            taken.append(SampledGroup(groups[index], int(kernel_block_size), len(slots), first_row, *table.shape))
        slack = self._sampling.max_drafts_in_flight
        self._copies = self._copies or copies_from(found.positions)
        self._copies.put(Sample(self._number, found.req_ids, len(found.positions), slack, listing, taken), arrays)
        self._room, self._num_in_flight = room, self._num_in_flight + 1
