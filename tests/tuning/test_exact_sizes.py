"""Capture sizes against brute force, scored by the planner's dispatcher."""

import random
from itertools import combinations

import pytest

from slotwise.analysis.tuning.capture_sizes import capture_ladder, fit_capture_sizes
from slotwise.analysis.tuning.prices import Prices
from slotwise.client import Config
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from tests.tuning.loads import flat_load

MODES = ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE"]


def cost(config, sizes, needs, no_graph_cost):
    dispatcher = Dispatcher(config.model_copy(update={"capture_sizes": tuple(sorted(sizes))}))
    shapes = ((dispatcher.dispatch(*need), count) for need, count in needs.items())
    return sum(count * (shape.num_tokens_after_padding + no_graph_cost * bool(shape.reason)) for shape, count in shapes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_spec_tokens": 2},
        {"profile": "cuda-v2"},
        {"profile": "cuda-v2", "num_spec_tokens": 1},
        {"profile": "cuda-v2", "num_spec_tokens": 2},
        {"profile": "ascend", "sequence_parallel_size": 2},
    ],
    ids=str,
)
def test_no_list_of_sizes_costs_less(mode, settings):
    rng = random.Random(f"{mode} {settings}")
    for _ in range(6):
        seqs, budget, no_graph_cost, max_size = rng.randint(3, 9), rng.randint(2, 5), rng.choice([0, 2, 50]), 18
        config = Config(num_blocks=8, max_num_seqs=seqs, capture_sizes=[6, 12], graph_mode=mode, **settings)
        needs = {(rng.randint(1, 22), False): rng.randint(1, 9) for _ in range(8)}
        needs |= {(rng.randint(1, seqs) * config.decode_query_len, True): rng.randint(1, 9) for _ in range(5)}
        ladder = capture_ladder(config, budget, max_size)
        others = sorted(set(range(1, max_size + 1)) - ladder)
        lists = (
            ladder.union(more) for count in range(budget - len(ladder) + 1) for more in combinations(others, count)
        )
        if len(ladder) > budget:
            continue

        sizes = fit_capture_sizes(flat_load(config, needs), budget, Prices(no_graph_cost), max_size)

        assert ladder <= set(sizes)
        assert len(sizes) <= budget
        assert cost(config, sizes, needs, no_graph_cost) == min(
            cost(config, each, needs, no_graph_cost) for each in lists
        )


def test_a_step_without_a_graph_is_a_cost():
    config = Config(num_blocks=8, max_num_seqs=4, capture_sizes=[4])
    load = flat_load(config, {(90, False): 1, (100, False): 1})
    assert fit_capture_sizes(load, 2, Prices(256), max_size=128) == [4, 100]
    assert fit_capture_sizes(load, 2, Prices(5), max_size=128) == [4, 90]
    assert fit_capture_sizes(load, 2, Prices(256)) == [4]


def test_loads_that_were_not_seen_keep_their_kind_of_graph_and_at_most_double():
    config = Config(num_blocks=8, max_num_seqs=100)
    sizes = fit_capture_sizes(flat_load(config, {(37, True): 100}), 40, Prices(256))
    before, after = Dispatcher(config), Dispatcher(Config(num_blocks=8, max_num_seqs=100, capture_sizes=sizes))

    assert 37 in sizes
    for need in [(tokens, False) for tokens in range(1, 201)] + [(tokens, True) for tokens in range(1, 101)]:
        assert after.dispatch(*need).graph_mode == before.dispatch(*need).graph_mode
        assert after.dispatch(*need).num_tokens_after_padding <= 2 * need[0]
