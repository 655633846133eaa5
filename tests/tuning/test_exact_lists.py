"""The two lists of graphs against brute force over pairs of lists, scored by the planner's dispatcher."""

import random
from itertools import combinations, product

import pytest

from slotwise.analysis.tuning.graph_lists import captured_lists, settle_lists
from slotwise.analysis.tuning.prices import Prices
from slotwise.client import Config
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from tests.tuning.loads import DECODE, PREFILL, flat_load

MODES = ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE"]


def dispatcher(settings, lists):
    return Dispatcher(Config(**settings | lists))


def cost(settings, lists, needs, no_graph_cost):
    graphs = dispatcher(settings, lists)
    shapes = ((graphs.dispatch(*need), count) for need, count in needs.items())
    return sum(count * (shape.num_tokens_after_padding + no_graph_cost * bool(shape.reason)) for shape, count in shapes)


def fit(settings, needs, budgets, no_graph_cost=256, max_size=None, min_passes=0):
    lists, unchanged = settle_lists(flat_load(Config(**settings), needs), budgets, max_size, min_passes)
    return {name: lists[name].fit(budget, Prices(no_graph_cost)) for name, budget in budgets.items()} | unchanged, lists


def small_config(rng, **settings):
    sizes = {PREFILL: rng.sample(range(1, 10), 2), DECODE: rng.sample(range(1, 5), 2)}
    return {"profile": "cuda-v2", "num_blocks": 8, "max_num_seqs": rng.randint(4, 7), **sizes, **settings}


def every_list(ladder, largest, budget):
    others = sorted(set(range(1, largest + 1)) - ladder)
    more = (each for count in range(budget - len(ladder) + 1) for each in combinations(others, count))
    return [sorted(ladder.union(each)) for each in more]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("drafts", [0, 1, 2])
@pytest.mark.parametrize("decode_tokens", [None, 7])
def test_no_pair_of_lists_costs_less(mode, drafts, decode_tokens):
    rng, max_size = random.Random(f"{mode} {drafts} {decode_tokens}"), 13
    for _ in range(5):
        settings = small_config(
            rng, graph_mode=mode, num_spec_tokens=drafts, max_decode_cudagraph_capture_tokens=decode_tokens
        )
        seqs, no_graph_cost = settings["max_num_seqs"], rng.choice([0, 2, 50])
        needs = {(rng.randint(1, 16), False): rng.randint(1, 9) for _ in range(8)}
        needs |= {(rng.randint(1, seqs) * (1 + drafts), True): rng.randint(1, 9) for _ in range(6)}
        budgets = {name: rng.randint(1, 3) for name in captured_lists(Config(**settings))}
        largest = {PREFILL: max_size, DECODE: min(seqs, max_size // (1 + drafts))}

        fitted, lists = fit(settings, needs, budgets, no_graph_cost, max_size)

        choices = {name: every_list(lists[name].ladder(most), largest[name], most) for name, most in budgets.items()}
        assert all(fitted[name] in choices[name] for name in budgets)
        pairs = (dict(zip(choices, pair, strict=True)) for pair in product(*choices.values()))
        least = min(cost(settings, pair, needs, no_graph_cost) for pair in pairs)
        assert cost(settings, fitted, needs, no_graph_cost) == least


@pytest.mark.parametrize("mode", MODES)
def test_every_load_keeps_its_graph_and_no_graph_outgrows_the_largest(mode):
    rng = random.Random(mode)
    for _ in range(60):
        drafts, decode_tokens = rng.randint(0, 3), rng.choice([None, 9])
        settings = small_config(
            rng, graph_mode=mode, num_spec_tokens=drafts, max_decode_cudagraph_capture_tokens=decode_tokens
        )
        budgets = {name: rng.randint(1, 8) for name in captured_lists(Config(**settings))}
        needs = {(1 + drafts, True): rng.randint(1, 9), (30, False): rng.randint(1, 9)}
        fitted, _ = fit(settings, needs, budgets, min_passes=5)
        before, after = dispatcher(settings, {}), dispatcher(settings, fitted)

        decodes = [(count * (1 + drafts), True) for count in range(1, settings["max_num_seqs"] + 1)]
        for need in [(tokens, False) for tokens in range(1, 40)] + decodes:
            assert after.dispatch(*need).graph_mode in {before.dispatch(*need).graph_mode, "FULL"}
        assert max(after.decode_sizes + after.general_sizes) == max(before.decode_sizes + before.general_sizes)


SETTINGS = {"profile": "cuda-v2", "num_blocks": 8, "max_num_seqs": 16, PREFILL: [64], DECODE: [16]}


def test_a_decode_above_the_token_budget_is_fitted_in_the_token_list():
    settings = SETTINGS | {"num_spec_tokens": 2, "max_decode_cudagraph_capture_tokens": 20}
    fitted, _ = fit(settings, {(9, True): 5, (33, True): 5}, {PREFILL: 2, DECODE: 2})
    assert fitted == {PREFILL: [33, 64], DECODE: [3, 6]}


def test_a_decode_above_a_list_that_is_kept_is_fitted_in_the_token_list():
    needs = {(11, True): 4, (30, False): 9}
    assert fit(SETTINGS | {DECODE: [4]}, needs, {PREFILL: 3, DECODE: 2}, min_passes=5)[0] == {
        PREFILL: [11, 30, 64],
        DECODE: [4],
    }


def test_no_size_is_one_that_vllm_would_drop_as_longer_than_any_batch():
    rounded_up = {(30, False): 1, (40, False): 1}  # A full histogram rounds its needs up.
    fitted, _ = fit(SETTINGS | {"max_model_len": 2, PREFILL: [16]}, rounded_up, {PREFILL: 3, DECODE: 1}, max_size=64)
    assert fitted[PREFILL] == [16, 30]
