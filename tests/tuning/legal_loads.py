"""Random Gaudi configs, buckets tuned for them, and the loads at the edges of what each config allows."""

import random
from itertools import product

from slotwise.analysis.tuning.interface import Options
from slotwise.analysis.tuning.tuners import tuner_of
from slotwise.planner.counts import PassStats, StepStats
from slotwise.stats.shapes import ShapeHistogram

MODELS = [
    *[{"kv_groups": [{"block_size": 128}]}] * 3,
    {"kv_groups": [{"block_size": 528}], "mamba_chunk_size": 256},  # Granite 4.0-H
    {"kv_groups": [{"block_size": 1152, "kernel_block_size": 128}], "mamba_chunk_size": 128},  # Qwen3.5
    {"kv_groups": [{"block_size": 1024, "kernel_block_size": 128}], "mamba_chunk_size": 256, "prompt_block_size": 1024},
]


def random_settings(seed, skips_clamp=False):
    rng = random.Random(seed)
    model, strategy = rng.choice(MODELS), rng.choice(["exp", "exp", "exp", "lin", "pad"])
    drafts, is_plain = rng.choice([0, 0, 0, 1, 3]), "mamba_chunk_size" not in model
    return model | {
        "profile": "gaudi",
        "num_blocks": rng.choice([300, 1039, 2500]),
        "max_num_seqs": rng.choice([4, 16, 48, 100, 128]),
        "max_num_batched_tokens": rng.choice([1024, 2048, 3072, 8192]),
        "max_model_len": rng.choice([2048, 4096, 4352, 5000, 8192, *[32768] * (strategy == "exp")]),
        "max_prefill_batch_size": rng.choice([1, 1, 2, 4]),
        "merged_prefill": is_plain and strategy == "exp" and rng.random() < 0.15,
        "contiguous_pa": not drafts and rng.random() < 0.4,
        "num_spec_tokens": drafts,
        "bucketing": {"strategy": strategy, "lin_includes_max": False, "skip_decode_block_clamp": skips_clamp},
    }


def load_of(config, prompts, decodes):
    histogram = ShapeHistogram(config)
    for phase, need in [*(("prefill", each) for each in prompts), *(("decode", each) for each in decodes)]:
        only = PassStats("FULL", None, need[0], need[0] * need[1], need, need, phase=phase, num_blocks=need[2])
        histogram.add(StepStats(None, [only], 0, list))
    return histogram


def tuned_shapes(config, seed):
    """Fitted to a load that crowds the end of the context, where the warm-up falls short."""
    rng, (size, decode_size), length = random.Random(seed), config.capacity[:2], config.max_model_len
    queries = [rng.randint(1, min(config.max_num_batched_tokens, length - 1)) for _ in range(60)]
    prompts = [(1, each, rng.choice([0, rng.randint(0, most := (length - each) // size), most])) for each in queries]
    rows = [rng.randint(1, config.max_num_seqs) for _ in range(60)]
    decodes = [(each, 1, min(each * rng.randint(1, length // decode_size), config.num_blocks)) for each in rows]
    tuner = tuner_of(config)
    budgets = {name: min(count, 120) for name, count in tuner.counts().items()}
    lists = tuner.lists(load_of(config, prompts, decodes), budgets, Options(256))
    return {name: lists.unchanged.get(name) or lists.fit(name, budget) for name, budget in budgets.items()}


def _edges(configs, name, axis, least, most, rng):
    values = {bucket[axis] + above for config in configs for bucket in getattr(config, name) for above in (0, 1)}
    inside = sorted(each for each in values if least < each < most)
    return sorted({least, most, *rng.sample(inside, min(len(inside), 48))})


def edge_loads(*configs):
    """Chunks as (context, query), groups as (rows, query), and decodes as (requests, blocks read, highest id + 1)."""
    config, rng = configs[0], random.Random(0)
    (size, decode_size), group, budget = config.capacity[:2], config.kv_groups[0], config.max_num_batched_tokens
    length, cache = config.max_model_len, config.num_blocks * group.kernel_blocks_per_block
    queries = _edges(configs, "prompt_buckets", 1, 1, min(budget, length), rng)
    contexts = [max((each - 1) * size + 1, 0) for each in _edges(configs, "prompt_buckets", 2, 0, length // size, rng)]
    chunks = [(at, query) for query in queries for at in {*contexts, length - query} if at + query <= length]
    counts = range(2, min(config.max_prefill_batch_size, config.max_num_seqs) + 1)
    groups = [(rows, query) for rows, query in product(counts, queries) if rows * query <= budget]
    per_row, decodes = -(-length // decode_size), []
    most = cache if config.contiguous_pa else config.max_num_seqs * per_row
    totals = _edges(configs, "decode_buckets", 2, 1, most, rng)
    for rows, blocks in product(_edges(configs, "decode_buckets", 0, 1, config.max_num_seqs, rng), totals):
        if config.contiguous_pa and rows <= blocks:
            decodes += [(rows, rows, blocks), (rows, min(blocks, rows * per_row), blocks)]
        elif rows <= blocks <= rows * per_row:
            decodes.append((rows, blocks, blocks))
    return chunks, groups, decodes
