"""A small first-come-first-served scheduler that turns a request trace into steps. docs/replay.md has its rules."""

import math
import random
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from slotwise.analysis.block_pool import BlockPool
from slotwise.analysis.pace import DEFAULT_PACE, Pace
from slotwise.analysis.traces import TraceRequest
from slotwise.client import Config
from slotwise.planner.config import Config as BaseConfig
from slotwise.planner.errors import ConfigError, FileError
from slotwise.planner.layouts import has_buckets
from slotwise.planner.settings.profiles import PROFILES

DRAFT_ACCEPTANCE = 0.6


@dataclass(slots=True, eq=False)
class _Request:
    id: str
    trace: TraceRequest
    num_tokens: int  # Prompt plus output so far.
    length: int  # Once it has finished.
    num_computed: int = 0
    num_remembered: int = 0  # Tokens whose full blocks are in the prefix cache.
    num_rejected: int | None = None  # Set if it had drafts in the step before.
    tables: list[list[int]] = field(default_factory=list)

    def content(self, group: int, end: int) -> Hashable:
        """What a block that ends at token `end` holds. Tokens that no hash id covers are the request's own."""
        hash_block = (end - 1) // self.trace.hash_block_tokens
        if end <= self.trace.num_prompt_tokens and hash_block < len(self.trace.hash_ids):
            return group, self.trace.hash_ids[hash_block], end
        return group, self.id, end


class Simulator:
    def __init__(self, config: BaseConfig, trace: Sequence[TraceRequest], pace: Pace = DEFAULT_PACE) -> None:
        self._config, self._pace = config, pace
        self._block_sizes = config.tokens_per_block
        self._spare_blocks = _speculative_blocks(config)
        # Nearly every decode neither begins nor fills a block of any group, and so takes a short cut.
        self._common_block = 1 if config.num_spec_tokens else math.gcd(*self._block_sizes)
        self._pool = BlockPool(config.num_blocks, config.null_block)
        for request in trace:
            self._require_room_for(request)
        self._arriving = deque(
            _Request(f"r{index}", each, each.num_prompt_tokens, _length(each)) for index, each in enumerate(trace)
        )
        self.req_ids = [request.id for request in self._arriving]  # In the trace's order.
        self._stopped: set[str] = set()
        self._unwritten_states: set[int] = set()  # The recurrent blocks that the step in hand fills.
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []
        self._rng = random.Random(0)
        self._budget = 0
        self.clock_s = 0.0
        self.num_finished = 0
        self.num_preemptions = 0
        self.num_prefix_hit_tokens = 0

    def steps(self) -> Iterator[dict[str, Any]]:
        """Steps in the JSON form, until every request has finished."""
        finished: list[str] = []
        while self._arriving or self._waiting or self._running:
            if not self._waiting and not self._running:
                self.clock_s = max(self.clock_s, self._arriving[0].trace.arrival_s)
            while self._arriving and self._arriving[0].trace.arrival_s <= self.clock_s:
                self._waiting.append(self._arriving.popleft())

            self._budget = self._config.max_num_batched_tokens
            self._unwritten_states.clear()
            preemptions_before = self.num_preemptions
            entries = self._schedule_running()
            if self.num_preemptions == preemptions_before:
                entries += self._schedule_waiting()
            yield {"finished": finished, "requests": entries}

            self.clock_s += self._pace.seconds_of(self._config.max_num_batched_tokens - self._budget)
            finished = self._run(entries)

    def stop(self, req_id: str) -> None:
        """End a request of the step in hand, short of its length in the trace."""
        self._stopped.add(req_id)

    def _schedule_running(self) -> list[dict[str, Any]]:
        """One entry for each of the first running requests. The newest ones are preempted to make room."""
        entries: list[dict[str, Any]] = []
        while self._budget and len(entries) < len(self._running):
            request = self._running[len(entries)]
            num_tokens, num_computed = request.num_tokens, request.num_computed
            missing = num_tokens - num_computed
            if missing == 1 and num_tokens % self._common_block > 1:
                self._budget -= 1
                num_outputs = num_tokens - request.trace.num_prompt_tokens
                entries.append(
                    {
                        "id": request.id,
                        "num_computed_tokens": num_computed,
                        "num_scheduled_tokens": 1,
                        "num_output_tokens": num_outputs,
                    }
                )
                continue
            decoding = missing == 1 and request.num_tokens > request.trace.num_prompt_tokens
            drafts = min(self._config.num_spec_tokens, request.length - request.num_tokens - 1) if decoding else 0
            scheduled = min(missing + drafts, self._budget)
            needed = self._blocks_needed(request.tables, request.num_computed + scheduled)
            if sum(needed) > self._pool.num_free:
                self._preempt(self._running.pop())
                continue
            new_blocks = self._allocate(request, needed)
            entries.append(self._entry(request, scheduled, max(scheduled - missing, 0)))
            if any(needed):
                entries[-1]["new_block_ids"] = new_blocks
        return entries

    def _schedule_waiting(self) -> list[dict[str, Any]]:
        entries = []
        while self._budget and self._waiting and len(self._running) < self._config.max_num_seqs:
            request = self._waiting[0]
            num_cached, tables = self._cached_prefix(request)
            # As in vLLM, a request starts only if all of its tokens fit, not just the first chunk.
            revived = sum(map(self._pool.count_free, tables))
            if sum(self._blocks_needed(tables, request.num_tokens)) + revived > self._pool.num_free:
                break
            self._running.append(self._waiting.popleft())
            for table in tables:
                self._pool.share(table)
            request.tables, request.num_computed, request.num_remembered = tables, num_cached, num_cached
            self.num_prefix_hit_tokens += num_cached
            scheduled = min(request.num_tokens - num_cached, self._budget)
            self._allocate(request, self._blocks_needed(tables, num_cached + scheduled))
            entries.append(self._entry(request, scheduled, 0))
            entries[-1]["num_prompt_tokens"] = request.trace.num_prompt_tokens
            entries[-1]["block_ids"] = [table.copy() for table in tables]
        return entries

    def _entry(self, request: _Request, scheduled: int, drafts: int) -> dict[str, Any]:
        self._budget -= scheduled
        self._remember_full_blocks(request, request.num_computed + scheduled - drafts)
        # An async scheduler has not yet heard of the last step's rejections.
        optimism = request.num_rejected or 0
        entry = {
            "id": request.id,
            "num_computed_tokens": request.num_computed + optimism,
            "num_scheduled_tokens": scheduled,
            "num_output_tokens": request.num_tokens - request.trace.num_prompt_tokens + optimism,
        }
        if drafts:
            entry["num_draft_tokens"] = drafts
        if request.num_rejected is not None:
            entry["num_rejected_tokens"] = request.num_rejected
        return entry

    def _run(self, entries: list[dict[str, Any]]) -> list[str]:
        """Stand in for the model. Returns the ids that finish."""
        finished = []
        for request in self._running[len(entries) :]:
            request.num_rejected = None
        for request, entry in zip(self._running, entries, strict=False):
            drafts, accepted = entry.get("num_draft_tokens", 0), 0
            while accepted < drafts and self._rng.random() < DRAFT_ACCEPTANCE:
                accepted += 1
            request.num_rejected = drafts - accepted if drafts and self._config.async_spec else None
            request.num_computed += entry["num_scheduled_tokens"] - (drafts - accepted)
            if request.num_computed >= request.num_tokens:
                request.num_tokens = request.num_computed + 1
            if request.num_tokens == request.length or request.id in self._stopped:
                finished.append(request)
        for request in finished:
            self._running.remove(request)
            self._release(request)
        self.num_finished += len(finished)
        return [request.id for request in finished]

    def _preempt(self, request: _Request) -> None:
        self._release(request)
        request.num_rejected = None
        self._waiting.appendleft(request)
        self.num_preemptions += 1

    def _release(self, request: _Request) -> None:
        for table in request.tables:
            self._pool.release(table)
        request.tables = []

    def _blocks_needed(self, tables: list[list[int]], num_tokens: int) -> list[int]:
        groups = zip(self._block_sizes, self._spare_blocks, tables, strict=True)
        return [max(-(-num_tokens // size) + spare - len(table), 0) for size, spare, table in groups]

    def _allocate(self, request: _Request, needed: list[int]) -> list[list[int]]:
        new_blocks = [self._pool.take(count) for count in needed]
        for table, blocks in zip(request.tables, new_blocks, strict=True):
            table += blocks
        return new_blocks

    def _remember_full_blocks(self, request: _Request, num_tokens: int) -> None:
        if self._config.contiguous_pa:  # It excludes prefix caching.
            return
        for group, size in enumerate(self._block_sizes):
            for column in range(request.num_remembered // size, num_tokens // size):
                content = request.content(group, (column + 1) * size)
                self._pool.remember(request.tables[group][column], content)
                if self._config.kv_groups[group].recurrent:
                    self._unwritten_states.add(request.tables[group][column])
        request.num_remembered = num_tokens

    def _cached_prefix(self, request: _Request) -> tuple[int, list[list[int]]]:
        """The longest prefix that every group has in whole blocks. The last token always runs, for its logits."""
        num_cached, tables = request.num_tokens - 1, []
        for group, size in enumerate(self._block_sizes):
            table = []
            for end in range(size, num_cached + 1, size):
                block = self._pool.find(request.content(group, end))
                # A pass can attend to the keys that it writes, but it reads recurrent states before it writes any.
                if block is None or block in self._unwritten_states:
                    break
                table.append(block)
            num_cached = len(table) * size
            tables.append(table)
        num_cached -= num_cached % math.lcm(*self._block_sizes)
        return num_cached, [table[: num_cached // size] for size, table in zip(self._block_sizes, tables, strict=True)]

    def _require_room_for(self, request: TraceRequest) -> None:
        length, limit = _length(request), self._config.max_model_len
        if length > limit:
            raise FileError(f"a request has {length} tokens, above max_model_len {limit}", request.line)
        needed, capacity = sum(self._blocks_needed([[] for _ in self._block_sizes], length)), self._pool.capacity
        if needed > capacity:
            raise FileError(f"a request needs {needed} blocks, and num_blocks leaves {capacity}", request.line)


def size_to_trace(settings: dict[str, Any], trace: Sequence[TraceRequest]) -> Config:
    """A config whose lengths and cache suit the trace, wherever `settings` are silent."""
    given = {key: value for key, value in settings.items() if value is not None or key == "null_block"}
    layout = {
        key: given.get(key)
        for key in ("profile", "layout", "kv_groups", "graph_rule", "pcp_size", "dcp_size", "head_size")
    }
    bare = Config.from_dict(layout | {"layout": "flat", "num_blocks": 1, "max_model_len": 1})
    lengths = [_length(request) for request in trace]
    # The shortest prompt bucket is a block long.
    is_bucketed = has_buckets(layout["layout"] or PROFILES[bare.profile]["layout"])
    longest_len = max(*lengths, bare.tokens_per_block[0] if is_bucketed else 1)
    cache_tokens = max(2 * max(lengths), 64 * sum(lengths) // len(lengths))
    sized = {
        "max_model_len": 1 << (longest_len - 1).bit_length(),
        "num_blocks": 1
        + sum(-(-cache_tokens // size) for size in bare.tokens_per_block)
        + 64 * sum(_speculative_blocks(bare)),
    }
    try:
        return Config.from_dict(sized | given)
    except ConfigError as error:
        if error.field not in sized.keys() - given.keys():
            raise
        longest = max(trace, key=_length)
        raise FileError(f"a request of {_length(longest)} tokens is too long to plan ({error})", longest.line) from None


def _speculative_blocks(config: BaseConfig) -> list[int]:
    """For each group, the blocks that a request holds past its tokens, for the recurrent states of its drafts."""
    return [group.num_speculative_blocks if group.recurrent else 0 for group in config.kv_groups]


def _length(request: TraceRequest) -> int:
    """Every request samples at least one token."""
    return request.num_prompt_tokens + max(request.num_output_tokens, 1)
