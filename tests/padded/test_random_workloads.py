"""Random configs under a crowded scheduler, against the verifier and a cache that remembers what each slot holds."""

import random
from itertools import product

import numpy as np
import pytest

from slotwise.analysis.simulator import Simulator
from slotwise.analysis.traces import TraceRequest
from slotwise.client import Config, Step, Verifier, connect
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.padded.buckets.coverage import find_gaps


def random_config(rng):
    prompts, decodes = product([1, 2, 4], [4, 8, 24], [0, 2, 12]), product([1, 3, 8, 24], [1], [2, 9, 40, 300])
    listed = {
        "prompt_buckets": [(1, 4, 0), *rng.sample(list(prompts), 9)],
        "decode_buckets": rng.sample(list(decodes), 5),
    }
    return Config(
        profile="gaudi",
        num_blocks=rng.choice([25, 90]),
        kv_groups=[{"block_size": rng.choice([2, 3, 4])}],
        max_num_seqs=rng.choice([3, 8]),
        max_num_batched_tokens=rng.choice([13, 40, 130]),
        max_model_len=48,
        num_spec_tokens=rng.choice([0, 0, 2]),
        async_spec=rng.random() < 0.5,
        slot_dtype=rng.choice(["int64", "int32"]),
        order=rng.choice(["decode_first", "decode_first", "none", "sorted"]),
        max_prefill_batch_size=rng.choice([1, 4]),
        merged_prefill=rng.random() < 0.3,
        contiguous_pa=rng.random() < 0.3,
        always_one_logit=rng.random() < 0.3,
        graph_bypass=rng.choice(["padded_tokens", "with_context"]),
        max_cudagraph_capture_size=rng.choice([None, 12]),
        prefill_grouping=rng.choice(["greedy", "cheapest"]),
        prefill_memory_budget=rng.choice([None, 2000, 10**6]),
        warms_every_bucket=rng.random() < 0.3,
        num_kv_heads=1,
        head_size=2,
        **rng.choice([listed, {"bucketing": {"strategy": rng.choice(["exp", "lin", "pad", "none"])}}]),
    )


def random_trace(rng):
    """Prompts of one family are prefixes of each other."""
    return [
        TraceRequest(index // 6 * 0.2, rng.randint(1, 30), rng.randint(1, 16), (rng.randrange(4),))
        for index in range(30)
    ]


def token(trace, req_id, position):
    request = trace[int(req_id[1:])]
    return request.hash_ids[0] if position < request.num_prompt_tokens else req_id, position


def run_on_cache(config, batch, cache, trace):
    """Stands in for attention. Returns what each token saw, beside what it should have."""
    size, (rows, query, blocks) = config.kv_groups[0].block_size, batch.shape
    real = [tuple(cell) for cell in np.argwhere(batch.token_groups >= 0)]
    tokens = {cell: token(trace, batch.req_ids[batch.token_groups[cell]], batch.positions[cell]) for cell in real}
    # Context is gathered before the pass writes, which is the harder case. Pads write last, so that a stray one shows.
    before = list(cache)
    for cell in sorted(np.ndindex(rows, query), key=lambda cell: cell not in tokens):
        cache[batch.slot_mapping[0][cell]] = tokens.get(cell, "padding")
    mask = batch.attention_mask() if batch.phase == "prefill" else None
    for row, column in real:
        if mask is None:
            entries = np.flatnonzero(batch.block_groups == row)
            starts = entries if batch.contiguous else batch.block_list[entries]
            reads = zip(starts * size, batch.block_usage[entries], strict=True)
            seen = [key for start, usage in reads for key in cache[start : start + usage]]
        else:
            context = batch.block_list.reshape(rows, blocks)[row] % (config.num_blocks + 1) * size
            keys = [key for start in context for key in before[start : start + size]]
            keys += [tokens.get((row, each), "padding") for each in range(query)]
            seen = [keys[at] for at in np.flatnonzero(mask[row, column])]
        req_id, position = batch.req_ids[batch.token_groups[row, column]], batch.positions[row, column]
        yield seen, [token(trace, req_id, earlier) for earlier in range(position + 1)]


def need_of(config, batch):
    real = batch.block_groups >= 0
    if batch.phase == "decode":
        rows = batch.num_reqs * np.bincount(batch.token_groups[batch.token_groups >= 0]).max()
        return rows, 1, np.flatnonzero(real)[-1] + 1
    if config.merged_prefill:
        return 1, batch.num_tokens, real.sum()
    return batch.num_reqs, batch.query_lens.max(), real.reshape(batch.shape[0], -1).sum(axis=1).max()


def is_in(gap, phase, need):
    return gap.phase == phase and all(low <= value <= high for value, (low, high) in zip(need, gap[1:4], strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_every_token_sees_exactly_its_own_past(seed):
    rng = random.Random(seed)
    config, trace = random_config(rng), random_trace(rng)
    planner, verifier, gaps = connect("embedded", config), Verifier(config), find_gaps(config)
    largest = layout_of(config).largest_batch
    cache = ["never written"] * (config.num_blocks + 1) * config.kv_groups[0].block_size
    for fields in Simulator(config, trace).steps():
        plan = planner.plan(Step.from_dict(fields))
        verifier.check(fields, plan)
        for batch in plan.batches:
            for seen, past in run_on_cache(config, batch, cache, trace):
                assert sorted(seen, key=str) == sorted(past, key=str)
            inside = [gap for gap in gaps if is_in(gap, batch.phase, need_of(config, batch))]
            assert inside if batch.bucket_miss else all(gap.is_covered for gap in inside)
            assert batch.positions.size <= largest["rows"] * largest["query"]
            assert batch.block_list.size <= largest["blocks"]
