"""Which prefills share a pass."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.client import Config
from tests.padded.cases import LLAMA_8B, gaudi, groups, planned, prefills

GIB = 2**30
LONG_AMONG_FRESH = [(512, 0)] * 7 + [(512, 128_000)] + [(512, 0)] * 8


def long_among_fresh(**limits):
    buckets = list(product([1, 8, 16], [512], [0, 1000]))
    config = Config(
        profile="gaudi",
        num_blocks=2000,
        max_prefill_batch_size=16,
        prompt_buckets=buckets,
        **LLAMA_8B,
        **limits,
    )
    return planned(config, *prefills(LONG_AMONG_FRESH))


def gib(batch):
    return [round(part / GIB, 2) for part in batch.attention_bytes]


def test_greedy_runs_a_long_context_alone_between_its_neighbours():
    plan = long_among_fresh()
    assert groups(plan) == [([*range(7)], (8, 512, 0)), ([7], (1, 512, 1000)), ([*range(8, 16)], (8, 512, 0))]
    assert gib(plan.batches[1]) == [0.12, 0.49, 0.49, 0]


@pytest.mark.parametrize("budget", [None, 4 * GIB])
def test_cheapest_runs_it_alone_too_and_the_rest_in_one_pass(budget):
    plan = long_among_fresh(prefill_grouping="cheapest", prefill_memory_budget=budget)
    assert groups(plan) == [([*range(7), *range(8, 16)], (16, 512, 0)), ([7], (1, 512, 1000))]
    assert (gib(plan.batches[1]), plan.batches[1].over_budget) == ([0.12, 0.49, 0.49, 0], False)


def test_only_the_budget_holds_it_apart_when_a_launch_costs_more_than_any_padding():
    dear_launches = {"prefill_grouping": "cheapest", "launch_cost": 10**9}
    (batch,) = long_among_fresh(**dear_launches, prefill_memory_budget=18 * GIB).batches
    assert (batch.shape, gib(batch)) == ((16, 512, 1000), [1.96, 7.81, 7.84, 0])
    for budget in (None, 17 * GIB):
        assert ([7], (1, 512, 1000)) in groups(long_among_fresh(**dear_launches, prefill_memory_budget=budget))


@pytest.mark.parametrize("grouping", ["greedy", "cheapest"])
def test_a_single_request_over_the_budget_runs_alone_and_is_flagged(grouping):
    plan = long_among_fresh(prefill_grouping=grouping, prefill_memory_budget=GIB)
    assert [batch.req_ids for batch in plan.batches if batch.over_budget] == [["7"]]


def test_a_kernel_that_is_not_fused_also_holds_scores():
    config = gaudi(num_kv_heads=2, head_size=8, num_heads=6, fused_attention=False, dtype_bytes=4)
    assert planned(config, *prefills([(5, 0)], 4)).batches[0].attention_bytes == (8 * 8 * 4, 0, 0, 6 * 8 * 8 * 4)


def test_cheapest_does_not_pad_a_short_prompt_to_a_long_neighbour():
    limits = {"profile": "gaudi", "num_blocks": 100, "max_prefill_batch_size": 4}
    requests = prefills([(100, 0), (4000, 0), (120, 0)])
    assert groups(planned(Config(**limits), *requests)) == [([0, 1], (2, 4096, 0)), ([2], (1, 128, 0))]
    cheapest = Config(**limits, prefill_grouping="cheapest")
    assert groups(planned(cheapest, *requests)) == [([0, 2], (2, 128, 0)), ([1], (1, 4096, 0))]


GRID = list(product([1, 2, 3, 4, 8], [2, 4, 8, 16], [0, 2, 8]))
lengths = st.lists(st.tuples(st.integers(1, 18), st.just(0) | st.integers(0, 34)), min_size=2, max_size=10)
limits = st.fixed_dictionaries(
    {
        "prompt_buckets": st.just(GRID)
        | st.lists(st.sampled_from(GRID), max_size=30).map(lambda some: [GRID[0], *some]),
        "max_prefill_batch_size": st.sampled_from([8, 4, 3, 1]),
        "max_num_batched_tokens": st.sampled_from([180, 600]),
        "merged_prefill": st.sampled_from([False, False, True]),
        "prefill_memory_budget": st.integers(100, 12_000) | st.none(),
        "num_kv_heads": st.just(1),
        "head_size": st.just(2),
        "num_heads": st.just(2),
        "fused_attention": st.booleans(),
        "launch_cost": st.sampled_from([256, 10, 0]),
        "attention_parity_tokens": st.sampled_from([30_000, 20]),
        "num_blocks": st.just(200),
    }
)


def memory(config, rows, query, blocks):
    keys, fused = 4 * blocks + query, config.fused_attention
    bias = rows * query * keys * 2 if blocks or config.merged_prefill or not fused else 0
    copies = 2 * rows * (4 * blocks + keys) * 2 * 2 if blocks else 0
    return bias + copies + (0 if fused else 2 * bias)


def cost(config, shapes):
    parity = config.attention_parity_tokens
    return sum(
        rows * query * (1 + (4 * blocks + query) / parity) + config.launch_cost for rows, query, blocks in shapes
    )


@settings(max_examples=300)
@given(limits, lengths, st.sampled_from(["cheapest", "greedy"]))
def test_no_group_of_two_or_more_passes_the_memory_budget(limits, lengths, grouping):
    config = gaudi(**limits, prefill_grouping=grouping)
    for batch in planned(config, *prefills(lengths, 4)).batches:
        assert sum(batch.attention_bytes) == memory(config, *batch.shape)
        if batch.num_reqs > 1 and config.prefill_memory_budget:
            assert memory(config, *batch.shape) <= config.prefill_memory_budget


@settings(max_examples=400)
@given(limits, lengths)
def test_cheapest_never_costs_more_than_greedy(limits, lengths):
    """Greedy may put a group in a shape that is not warmed. That costs a compile, which outweighs any work."""
    config, requests = gaudi(**limits), prefills(lengths, 4)
    greedy = planned(config, *requests).batches
    cheapest = planned(gaudi(**limits, prefill_grouping="cheapest"), *requests).batches
    assert all(batch.num_reqs == 1 for batch in cheapest if batch.bucket_miss)

    def missed(batches):
        return {req_id for batch in batches if batch.bucket_miss for req_id in batch.req_ids}

    def warmed_cost(batches):
        return cost(config, [batch.shape for batch in batches if not batch.bucket_miss])

    assert missed(cheapest) <= missed(greedy)
    assert missed(cheapest) < missed(greedy) or warmed_cost(cheapest) <= warmed_cost(greedy) + 1e-9


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        for at, group in enumerate(rest):
            yield [*rest[:at], [items[0], *group], *rest[at + 1 :]]


@given(st.lists(st.integers(1, 16), min_size=1, max_size=6), st.sampled_from([0, 5, 256]))
def test_cheapest_finds_the_best_partition_of_fresh_prompts(queries, launch_cost):
    buckets = list(product([1, 2, 3, 4], [2, 4, 8, 16], [0]))
    config = gaudi(
        prompt_buckets=buckets,
        max_prefill_batch_size=4,
        max_num_batched_tokens=96,
        launch_cost=launch_cost,
        prefill_grouping="cheapest",
    )
    best = min(
        cost(
            config, [next(each for each in buckets if each[0] >= len(group) and each[1] >= max(group)) for group in cut]
        )
        for cut in partitions(queries)
        if max(map(len, cut)) <= 4
    )
    plan = planned(config, *prefills([(query, 0) for query in queries], 4))
    assert cost(config, [batch.shape for batch in plan.batches]) == pytest.approx(best)


def test_without_bucketing_cheapest_may_use_any_shape():
    settings = {"bucketing": {"strategy": "none"}, "max_prefill_batch_size": 4, "prefill_grouping": "cheapest"}
    plan = planned(Config(profile="gaudi", num_blocks=8, **settings), *prefills([(100, 0)] * 4))
    assert groups(plan) == [([0, 1, 2, 3], (4, 100, 0))]
