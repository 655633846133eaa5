"""Fitted buckets against the planner's lookup, its filters and its list of gaps."""

import random
from itertools import product

import numpy as np
import pytest

from slotwise.analysis.tuning.bucket_tuner import lookup_of
from slotwise.analysis.tuning.buckets import fit_decode_buckets, fit_prompt_buckets
from slotwise.analysis.tuning.fit import with_shapes, worst_padding
from slotwise.analysis.tuning.placement import Plane
from slotwise.analysis.tuning.prices import Prices
from slotwise.client import Config
from slotwise.planner.layouts.padded.buckets.coverage import find_gaps
from tests.tuning.legal_loads import load_of
from tests.tuning.loads import GAUDI


@pytest.mark.parametrize("seed", range(5))
def test_a_gain_is_what_the_lookup_would_save(seed):
    rng = np.random.default_rng(seed)
    points = list(product(range(5), range(6)))
    weights, sizes, chosen = rng.random((2, 5, 6)), np.indices((5, 6)) + 1.0, rng.random((5, 6)) < 0.2
    chosen[-1, -1] = True

    def cost(chosen):
        buckets = [(rows + 1, 1, blocks + 1) for rows, blocks in points if chosen[rows, blocks]]
        look_up = lookup_of(Config(**GAUDI, decode_buckets=buckets))
        return sum(weights[:, i, j] @ look_up("decode", (i + 1, 1, j + 1))[0][::2] for i, j in points)

    gains, now = Plane(weights, sizes, np.ones_like(chosen), chosen).gains(), cost(chosen)
    for point in (point for point in points if not chosen[point]):
        with_it = chosen.copy()
        with_it[point] = True
        assert gains[point] == pytest.approx(now - cost(with_it))


def random_config(rng):
    size = rng.choice([4, 16, 24])
    return Config(
        profile="gaudi",
        kv_groups=[{"block_size": size}],
        num_blocks=rng.choice([9, 60, 200]),
        max_num_seqs=rng.choice([1, 3, 12, 16]),
        max_num_batched_tokens=rng.choice([4 * size, 10 * size + 3, 16 * size]),
        max_model_len=rng.choice([5 * size, 7 * size + 1, 30 * size]),
        max_prefill_batch_size=rng.choice([1, 1, 2, 4, 12]),
        prefill_grouping=rng.choice(["greedy", "greedy", "cheapest"]),
        merged_prefill=rng.random() < 0.2,
        contiguous_pa=rng.random() < 0.3,
        num_spec_tokens=rng.choice([0, 0, 2]),
        warms_every_bucket=True,
        bucketing=rng.choice([{}, {}, {"slice_size": 2 * size, "slice_threshold": 3 * size}]),
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_fit_that_may_grow_is_within_budget_passes_the_filters_and_covers_every_load(seed):
    rng = random.Random(seed)
    config, budget = random_config(rng), rng.choice([8, 20, 40])
    size, budget_tokens = config.kv_groups[0].block_size, config.max_num_batched_tokens
    load = load_of(config, [(1, rng.randint(1, 3 * size), rng.randint(0, 1)) for _ in range(20)], [(1, 1, 3)] * 20)

    shapes = {
        "prompt_buckets": fit_prompt_buckets(load, budget, Prices(256), may_grow=True),
        "decode_buckets": fit_decode_buckets(load, budget, Prices(256), may_grow=True),
    }
    tuned = with_shapes(config, shapes)

    assert list(tuned.prompt_buckets) == shapes["prompt_buckets"]
    assert set(tuned.decode_buckets) >= set(shapes["decode_buckets"])
    assert max(len(tuned.prompt_buckets), len(tuned.decode_buckets)) <= budget
    assert all(
        query % size == 0 or query in (budget_tokens, config.max_model_len, config.max_model_len * config.max_num_seqs)
        for _, query, _ in tuned.prompt_buckets
    )
    for gap in find_gaps(tuned):
        if gap.phase == "decode":
            assert gap.blocks[0] > 3 * config.num_blocks
        elif config.merged_prefill:  # With few rows, the device's own filter leaves no room for the longest context.
            assert config.max_num_seqs <= 3
        else:  # Only a query that is no whole number of blocks would be within the token budget.
            assert gap.rows[0] > 1
            assert gap.query[1] % size


def test_a_steady_load_gets_its_very_shapes():
    load = load_of(Config(**GAUDI), [(1, 70, 0), (1, 200, 7)] * 50, [(11, 1, 93)] * 100)
    assert {(1, 80, 0), (1, 208, 7)} <= set(fit_prompt_buckets(load, 12, Prices(256)))
    assert (11, 1, 93) in fit_decode_buckets(load, 8, Prices(256))


def test_a_bucket_that_would_bypass_its_graph_is_a_cost():
    config = Config(**GAUDI, max_cudagraph_capture_size=96, warms_every_bucket=True)
    load = load_of(config, [(1, 90, 0)] * 40 + [(1, 110, 0)] * 60, [])
    assert (1, 96, 0) not in fit_prompt_buckets(load, 3, Prices(0), may_grow=True)
    assert (1, 96, 0) in fit_prompt_buckets(load, 3, Prices(1000), may_grow=True)


def test_the_worst_padding_is_that_of_trying_every_load():
    prompts = [(1, 16, 0), (1, 48, 9), (1, 64, 0), (1, 256, 4), (1, 256, 32)]
    config = Config(**GAUDI, prompt_buckets=prompts, decode_buckets=[(2, 1, 9), (3, 1, 70), (9, 1, 20), (16, 1, 512)])
    look_up = lookup_of(config)
    decodes = [(rows, 1, blocks) for rows in range(1, 17) for blocks in range(rows, 32 * rows + 1)]
    singles = [(1, query, blocks) for query in range(16, 257) for blocks in range(-((query - 512) // 16) + 1)]
    decodes, singles = (
        [(need, look_up(kind, need)[0]) for need in needs]
        for kind, needs in [("decode", decodes), ("prefill", singles)]
    )

    assert {name: worst["factor"] for name, worst in worst_padding(config).items()} == {
        "prompt_tokens": max(shape[1] / need[1] for need, shape in singles),
        "prompt_keys": max((shape[1] + 16 * shape[2]) / (need[1] + 16 * need[2]) for need, shape in singles),
        "decode_rows": max(shape[0] / need[0] for need, shape in decodes),
        "decode_blocks": max(shape[2] / need[2] for need, shape in decodes),
    }


def test_a_bucket_over_the_memory_budget_is_a_cost():
    prompts, heads = [(1, 96, 8)] * 40 + [(1, 112, 8)] * 60, {"num_kv_heads": 1, "head_size": 8}
    for memory, is_chosen in (None, False), (60_000, True):  # The shorter prompt takes 54,272 bytes.
        config = Config(**GAUDI, **heads, prefill_memory_budget=memory, warms_every_bucket=True)
        assert (fit_prompt_buckets(load_of(config, prompts, []), 2, Prices(0), may_grow=True)[0][1] == 96) == is_chosen
