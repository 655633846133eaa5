"""vLLM's own Scheduler or AsyncScheduler, run on seeded requests with a made-up model behind it.

    driver = SchedulerDriver(Setup(kv_groups=(FULL, WINDOW), num_spec_tokens=3, depth=2))
    for step in driver.steps(500):
        planner.plan(to_step(step.output, step.num_rejected_tokens))

`steps` is lazy, so a test may reach into `driver.scheduler` between two steps.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from tests.benchmarks.peer.host import HAS_V1_RUNNER, vllm_config

# KV groups, in the words of Slotwise's config.
FULL = {"block_size": 16}
WINDOW = {"block_size": 16, "sliding_window": 40}
CHUNKED = {"block_size": 16, "attention_chunk_size": 64}
MAMBA = {"block_size": 16, "recurrent": True}


def graphs(mode, prefill_tokens=None, decode_requests=None, **others):
    """A `--compilation-config`. vLLM chooses a list that is left out."""
    lists = {
        "prefill_cudagraph_capture_token_sizes": prefill_tokens,
        "decode_cudagraph_capture_request_sizes": decode_requests,
    }
    return {"cudagraph_mode": mode, **{name: sizes for name, sizes in lists.items() if sizes is not None}, **others}


@dataclass(frozen=True)
class Setup:
    kv_groups: tuple = (FULL,)
    num_spec_tokens: int = 0
    depth: int = 1  # Steps in flight. From 2 on, scheduling is async; vLLM 0.33 stops at 2.
    num_blocks: int = 90  # Few enough that requests are preempted.
    max_num_seqs: int = 12
    max_num_batched_tokens: int = 192
    max_model_len: int = 1024
    policy: str = "fcfs"
    prefix_match_unit: int | None = None
    eagle: bool = False  # The scheduler reserves lookahead slots for a drafter that has a cache of its own.
    streaming: bool = False  # Some requests get more input after they stop.
    compilation: dict = field(default_factory=lambda: graphs("FULL_AND_PIECEWISE"))
    seed: int = 0

    def vllm_config(self):
        has_mamba = any(group.get("recurrent") for group in self.kv_groups)
        settings = vars(self) | {
            "prefix_caching": True,
            "async_scheduling": self.depth > 1,
            "async_scheduling_depth": self.depth if self.depth > 2 else None,
            "mamba_cache_mode": "align" if has_mamba and HAS_V1_RUNNER else None,
        }
        config = vllm_config(settings, v2=True, compilation=self.compilation)
        if self.eagle:  # Set afterwards, since vLLM would look for the drafter's weights.
            config.speculative_config.method = "eagle"
            config.speculative_config.draft_model_config = config.model_config
        return config


@dataclass(frozen=True)
class ScheduledStep:
    output: Any  # vLLM's SchedulerOutput, in the V2 runner's format.
    # By id, the drafts that the output's computed counts include, but that the steps still in flight reject.
    num_rejected_tokens: dict[str, int]
    # By id, the tokens that are truly in the cache when the step starts, as the device would know them.
    context_lens: dict[str, int]
    # By id, how many of this step's own drafts will be accepted.
    num_accepted_tokens: dict[str, int]
    # By id, the accepted drafts and the token after them. Empty for a request in mid-prefill.
    sampled_token_ids: dict[str, list[int]] = field(default_factory=dict)


def kv_cache_config(groups, num_blocks, num_spec_tokens=0):
    from vllm.v1.kv_cache_interface import KVCacheConfig

    make = _group_by_spec if _has_group_specs() else _group_by_manager
    return KVCacheConfig(num_blocks, [], [make(f"layer{at}", each, num_spec_tokens) for at, each in enumerate(groups)])


def _has_group_specs():
    """Up to 0.34 a group's kind is the class of its spec. Later it is the class of its manager."""
    from vllm.v1 import kv_cache_interface

    return not hasattr(kv_cache_interface, "KVCacheGroup")


def _page(group):
    import torch

    if group.get("recurrent"):
        return {"block_size": group["block_size"], "shapes": ((4,),), "dtypes": (torch.float32,)}
    return {"block_size": group["block_size"], "num_kv_heads": 1, "head_size": 64, "dtype": torch.float32}


def _group_by_spec(layer, group, num_spec_tokens):
    from vllm.v1 import kv_cache_interface as kv

    if group.get("recurrent"):
        spec = kv.MambaSpec(**_page(group), mamba_cache_mode="align", num_speculative_blocks=num_spec_tokens)
    elif window := group.get("sliding_window"):
        spec = kv.SlidingWindowSpec(**_page(group), sliding_window=window)
    elif chunk := group.get("attention_chunk_size"):
        spec = kv.ChunkedLocalAttentionSpec(**_page(group), attention_chunk_size=chunk)
    else:
        spec = kv.FullAttentionSpec(**_page(group))
    return kv.KVCacheGroupSpec([layer], spec)


def _group_by_manager(layer, group, num_spec_tokens):
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core import single_type_kv_cache_manager as managers

    if group.get("recurrent"):
        manager = managers.MambaManager.config(enable_prefix_caching=True, num_speculative_blocks=num_spec_tokens)
    elif window := group.get("sliding_window"):
        manager = managers.SlidingWindowManager.config(sliding_window=window)
    elif chunk := group.get("attention_chunk_size"):
        manager = managers.ChunkedLocalAttentionManager.config(attention_chunk_size=chunk)
    else:
        manager = managers.FullAttentionManager.config()
    spec = (kv.MambaSpec if group.get("recurrent") else kv.AttentionSpec)(**_page(group))
    return kv.KVCacheGroup({layer: spec}, manager, group["block_size"])


def build_scheduler(config, cache):
    """The scheduler that an engine would make, and the function that hashes a request's blocks for it."""
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils, single_type_kv_cache_manager
    from vllm.v1.structured_output import StructuredOutputManager

    kv_cache_utils.init_none_hash(sha256)
    config.cache_config.num_gpu_blocks = cache.num_blocks
    if _has_group_specs():
        single_type_kv_cache_manager.register_all_kvcache_specs(config)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
    cache.hash_block_size = sizes[1]
    cache.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(cache, config, *sizes)
    scheduler = config.scheduler_config.get_scheduler_cls()(config, cache, StructuredOutputManager(config), *sizes)
    return scheduler, kv_cache_utils.get_request_block_hasher(sizes[1], sha256, config.num_hash_lookahead_tokens)


class SchedulerDriver:
    """Plays the clients and the model. `seen` counts what has happened, so that a test can show its coverage."""

    def __init__(self, setup, vllm_config=None):
        """Runs that differ only in their seed may share a `vllm_config`, which is slow to make."""
        self.setup, self.seen = setup, Counter()
        self.vllm_config = vllm_config or setup.vllm_config()
        self.kv_cache_config = kv_cache_config(setup.kv_groups, setup.num_blocks, setup.num_spec_tokens)
        self.scheduler, self._hasher = build_scheduler(self.vllm_config, self.kv_cache_config)
        self._random = random.Random(setup.seed)
        self._shared_prefixes = [self._tokens(200) for _ in range(3)]
        self._in_flight = deque()  # (step, the model's output), oldest first.
        self._context_lens = {}
        self._recent_prompts = deque(maxlen=6)
        self._clock = 0

    def steps(self, count):
        """Yields `count` steps. A few may schedule nothing."""
        for _ in range(count):
            self._clock += 1
            self._play_clients()
            step = self._describe(self.scheduler.schedule())
            self._in_flight.append((step, self._sample(step)))
            self._count(step)
            yield step
            if len(self._in_flight) == self.setup.depth:
                self._deliver(*self._in_flight.popleft())

    def _tokens(self, count):
        return [self._random.randrange(1, 1000) for _ in range(count)]

    def _play_clients(self):
        from vllm.v1.request import RequestStatus

        # Busy spells fill the cache, and calm ones leave batches of decodes alone.
        rate = 0.5 if self._clock % 100 < 50 else 0.08
        while len(self.scheduler.waiting) < 3 and self._random.random() < rate:
            self.scheduler.add_request(self._new_request())
        if self.scheduler.running and self._random.random() < 0.03:
            victim = self._random.choice(self.scheduler.running)
            self.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
            self.seen["aborts"] += 1
        for request in list(self.scheduler.requests.values()):
            if request.status == RequestStatus.WAITING_FOR_STREAMING_REQ and self._random.random() < 0.3:
                self._continue_or_end(request)

    def _continue_or_end(self, session):
        from vllm.v1.request import RequestStatus

        if session.num_tokens < 300 and self._random.random() < 0.7:
            more = self._tokens(self._random.randrange(1, 30))
            self.scheduler.add_request(self._request(session.request_id, more, resumable=True))
            self.seen["streamed_inputs"] += 1
        else:
            self.scheduler.finish_requests(session.request_id, RequestStatus.FINISHED_ABORTED)

    def _new_request(self):
        draw = self._random
        if draw.random() < 0.1:
            self._shared_prefixes[draw.randrange(3)] = self._tokens(200)
        # Some prompts are as short as a decode, or leave as little after a prefix hit: those can be mistaken for one.
        shared = draw.choice([0, 16 * draw.randrange(12), draw.randrange(200)])
        own = draw.choice([1, 1 + self.setup.num_spec_tokens, draw.randrange(1, 40), draw.randrange(1, 120)])
        prompt = (draw.choice(self._shared_prefixes)[:shared] + self._tokens(own))[: self.setup.max_model_len - 1]
        # A hit ends inside a block only where an earlier prompt ended, as in a chat's next turn.
        if self.setup.prefix_match_unit and self._recent_prompts and draw.random() < 0.5:
            prompt = [*draw.choice(self._recent_prompts)[:300], *self._tokens(own)]
        self._recent_prompts.append(tuple(prompt))
        self.seen["requests"] += 1
        return self._request(f"r{self.seen['requests']}", prompt, self.setup.streaming and draw.random() < 0.5)

    def _request(self, req_id, prompt, resumable):
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        draw = self._random
        return Request(
            req_id,
            prompt,
            SamplingParams(
                temperature=0, max_tokens=min(draw.randrange(1, 90), self.setup.max_model_len - len(prompt))
            ),
            None,
            arrival_time=self._clock,
            priority=draw.randrange(3),
            block_hasher=self._hasher,
            resumable=resumable,
        )

    def _describe(self, output):
        """Draws the fate of the step's drafts, and follows each request's true length apart from the scheduler."""
        for request in output.scheduled_new_reqs:
            self.seen["resumptions"] += request.req_id in self._context_lens
            self._context_lens[request.req_id] = request.num_computed_tokens
        contexts = {req_id: self._context_lens[req_id] for req_id in output.num_scheduled_tokens}
        drafts, cached = output.scheduled_spec_decode_tokens, output.scheduled_cached_reqs
        accepted = {req_id: self._random.randint(0, len(tokens)) for req_id, tokens in drafts.items()}
        for req_id, count in output.num_scheduled_tokens.items():
            self._context_lens[req_id] += count - _rejected(output, accepted, req_id)
        rejected = {req_id: self._rejected_in_flight(req_id) for req_id in cached.req_ids}
        return ScheduledStep(output, rejected, contexts, accepted)

    def _rejected_in_flight(self, req_id):
        """Steps from before the request last arrived do not count, since its computed count was set anew."""
        count = 0
        for step, _ in self._in_flight:
            if any(request.req_id == req_id for request in step.output.scheduled_new_reqs):
                count = 0
            count += _rejected(step.output, step.num_accepted_tokens, req_id)
        return count

    def _sample(self, step):
        from vllm.v1.outputs import ModelRunnerOutput

        req_ids = list(step.output.num_scheduled_tokens)
        sampled = [
            []
            if self.scheduler.requests[req_id].is_prefill_chunk
            else self._tokens(1 + step.num_accepted_tokens.get(req_id, 0))
            for req_id in req_ids
        ]
        step.sampled_token_ids.update(zip(req_ids, map(list, sampled), strict=True))
        index = {"req_id_to_index": {req_id: row for row, req_id in enumerate(req_ids)}} if HAS_V1_RUNNER else {}
        return ModelRunnerOutput(req_ids=req_ids, sampled_token_ids=sampled, **index)

    def _deliver(self, step, model_output):
        from vllm.v1.outputs import DraftTokenIds

        self.scheduler.update_from_output(step.output, model_output)
        # An async scheduler does not wait for the drafts: it reserves room for the most that there can be.
        if (most := self.setup.num_spec_tokens) and self.setup.depth == 1:
            counts = [
                most if self._random.random() < 0.9 else self._random.randrange(most) for _ in model_output.req_ids
            ]
            self.scheduler.update_draft_token_ids(DraftTokenIds(model_output.req_ids, [*map(self._tokens, counts)]))

    def _count(self, step):
        output, seen = step.output, self.seen
        seen["steps"] += bool(output.num_scheduled_tokens)
        seen["preemptions"] += len(output.preempted_req_ids or ())
        seen["prefix_hits"] += sum(request.num_computed_tokens > 0 for request in output.scheduled_new_reqs)
        seen["copies"] += len(output.kv_cache_block_copies or ())
        seen["drafts"] += sum(map(len, output.scheduled_spec_decode_tokens.values()))
        seen["late_rejections"] += sum(step.num_rejected_tokens.values())
        seen["rejections_of_two_steps"] += sum(
            count > self.setup.num_spec_tokens for count in step.num_rejected_tokens.values()
        )
        # A group that looks only so far back gives up its older blocks, and the null block takes their place.
        for req_id in output.num_scheduled_tokens:
            tables = self.scheduler.kv_cache_manager.get_block_ids(req_id)
            for group, table in zip(self.setup.kv_groups, tables, strict=True):
                for kind in group.keys() & {"sliding_window", "attention_chunk_size", "recurrent"}:
                    seen[f"null_blocks_{kind}"] += 0 in table


def _rejected(output, accepted, req_id):
    return len(output.scheduled_spec_decode_tokens.get(req_id, ())) - accepted.get(req_id, 0)
