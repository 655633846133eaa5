"""The cost model and the tuner, on made-up devices."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from slotwise.analysis.tuning.prices import flat_passes
from slotwise.client import Config
from slotwise.planner.layouts.flat.dispatcher import Dispatcher
from slotwise.planner.shape import EAGER, FULL, PIECEWISE
from slotwise.stats.cost_model import fit_cost_model
from slotwise.stats.least_squares import solve_non_negative
from slotwise.stats.shapes import ShapeHistogram
from slotwise.stats.step_times import MAX_SAMPLES, WarmUp
from tests.timing.devices import CURVES, FLAT, GAUDI, LIMITS, NO_GRAPH_MS, histogram_of, planned, timed, true_ms
from tests.tuning.loads import DECODE, PREFILL, run, tuned, write_json

LONG = {"count": 1500}


def saved(tmp_path, histogram):
    return write_json(tmp_path / "shapes.json", histogram.to_dict())


def needs_of(steps):
    return Counter((each.num_tokens, each.uniform_decode) for stats in steps for each in stats.passes)


def true_total(curve, config, needs):
    dispatcher = Dispatcher(config)
    shapes = ((dispatcher.dispatch(*need), count) for need, count in needs.items())
    return sum(
        n * (CURVES[curve](each.num_tokens_after_padding) + NO_GRAPH_MS * bool(each.reason)) for each, n in shapes
    )


def best_total(curve, needs, length):
    """Of any list of that length up to the token budget, by a search that shares no code with the tuner's."""
    sizes = np.arange(LIMITS["max_num_batched_tokens"] + 1)
    counts = np.bincount([tokens for tokens, _ in needs], [*needs.values()], len(sizes))
    held, prices = counts.cumsum(), np.array([*map(CURVES[curve], sizes)])
    eager = (counts * (prices + NO_GRAPH_MS)).cumsum()
    steps = np.where(sizes[:, None] <= sizes, (held - held[:, None]) * prices, np.inf)
    totals = np.where(sizes == 0, 0, np.inf)
    for _ in range(length):
        totals = (totals[:, None] + steps).min(0)
    return (totals + eager[-1] - eager).min()


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_meets_the_conditions_for_an_optimum(seed):
    rng = np.random.default_rng(seed)
    rows, values = rng.random((30, 8)) * 10.0 ** rng.integers(-3, 6, 8), rng.normal(1, 1, 30)
    solution = solve_non_negative(rows.T @ rows, rows.T @ values)
    slopes = rows.T @ (values - rows @ solution) / np.linalg.norm(rows, axis=0)
    assert solution.min() >= 0
    assert np.where(solution > 0, abs(slopes), slopes).max() < 1e-5


@pytest.mark.parametrize("curve", CURVES)
def test_the_model_finds_the_curve_and_the_cost_of_no_graph_despite_stalls_and_first_runs(curve):
    model = fit_cost_model(timed(FLAT, curve, 0, **LONG).times.weighted())
    small, large = model.price(flat_passes(PIECEWISE, [256, 512])) * 1000
    with_graph, without = model.price(flat_passes([PIECEWISE, EAGER], 640)) * 1000

    assert large - small == pytest.approx(CURVES[curve](512) - CURVES[curve](256), rel=0.1)
    assert without - with_graph == pytest.approx(NO_GRAPH_MS, rel=0.3)
    assert 0.04 < model.error < 0.06  # The noise alone gives 0.05.
    assert (model.terms.form.tile == 64) == (curve == "staircase")


def test_it_refuses_shapes_far_from_those_that_it_has():
    config = Config(**LIMITS | {"max_num_batched_tokens": 128}, capture_sizes=[128])
    model = fit_cost_model(timed(config, "linear", 0).times.weighted())
    prices = model.price(flat_passes([FULL, FULL, FULL, FULL, EAGER], [128, 80, 16, 1024, 128]))
    assert np.isnan(prices).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [FLAT.capture_sizes, None], ids=["12 sizes", "vLLM's default"])
@pytest.mark.parametrize("curve", CURVES)
def test_tuned_sizes_save_nine_tenths_of_what_the_best_list_would(tmp_path, curve, sizes, seed):
    config = Config(**LIMITS, capture_sizes=sizes)
    report = tuned(saved(tmp_path, timed(config, curve, seed, **LONG)))
    needs = sum((needs_of(planned(config, other, **LONG)) for other in (100, 101, 102)), Counter())
    fitted = Config(**LIMITS, capture_sizes=report["capture_sizes"])
    before, after = (true_total(curve, each, needs) for each in (config, fitted))

    assert report["helps"]
    assert before - after >= 0.9 * (before - best_total(curve, needs, len(config.capture_sizes)))
    expected_ms = (
        true_total(curve, config, own := needs_of(planned(config, seed, **LONG))) - true_total(curve, fitted, own)
    ) / own.total()
    assert report["time"]["saved_ms"] == pytest.approx(expected_ms, rel=1 / 3, abs=report["time"]["margin_ms"])


def test_two_lists_are_tuned_by_time(tmp_path):
    config = Config(**LIMITS, profile="cuda-v2", **{PREFILL: FLAT.capture_sizes, DECODE: [1, 2, 4, 8, 16, 32, 64, 128]})
    report, needs = tuned(saved(tmp_path, timed(config, "linear", 0, **LONG))), needs_of(planned(config, 0, **LONG))
    fitted = Config(**LIMITS, profile="cuda-v2", **{name: report[name] for name in (PREFILL, DECODE)})
    gain = true_total("linear", config, needs) - true_total("linear", fitted, needs)
    assert report["time"]["saved_ms"] == pytest.approx(gain / needs.total(), rel=1 / 3)


@pytest.mark.parametrize("contiguous", [False, True])
def test_buckets_are_tuned_by_time(tmp_path, contiguous):
    config = Config(**GAUDI.to_dict() | {"contiguous_pa": contiguous, "num_blocks": 600, "decode_buckets": None})
    report = tuned(saved(tmp_path, timed(config, "linear", 0, **LONG)))
    fitted = Config(**config.to_dict() | {name: report[name] for name in ("prompt_buckets", "decode_buckets")})
    before, after = (
        np.mean([true_ms("linear", stats) for stats in planned(each, 0, **LONG)]) for each in (config, fitted)
    )
    assert report["helps"]
    assert report["time"]["saved_ms"] == pytest.approx(before - after, rel=1 / 3)


def test_a_larger_graph_comes_with_its_memory_and_a_saving_with_its_money(tmp_path):
    histogram = timed(FLAT, "staircase", 0, **LONG)
    histogram.times.warm_up = WarmUp(6 * 10**6, 300 * 2**20)
    path = saved(tmp_path, histogram)
    report, limited = tuned(path, "--device-hour-price", 2), tuned(path, "--max-capture-size", 512)

    assert report["time"]["largest_graph"] == {"before": 512, "after": 1024}
    assert "Graphs take 300 MiB of device memory now, and would take up to about 600 MiB." in report["notes"]
    assert report["time"]["money"]["per_hour"] == 2 * report["time"]["saved_share"]
    assert report["before"]["warm_up_s"] == 6
    assert max(limited["capture_sizes"]) == 512


def test_where_padding_is_free_the_verdict_is_to_leave_it(tmp_path):
    steps, rng = planned(FLAT, 0), np.random.default_rng(0)
    path = saved(tmp_path, histogram_of(FLAT, steps, rng.normal(20_000, 1500, len(steps)).astype(int).tolist()))
    text = " ".join(run(path, "--out", tmp_path / "out").stdout.split())
    assert "which is within the model's error. Leave it as it is." in text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("count", "reason"), [(0, "the input has no step times"), (150, "timed steps are too few")])
def test_too_few_times_are_said_and_not_fitted(tmp_path, count, reason):
    steps = planned(FLAT, 0)
    histogram = histogram_of(FLAT, steps, [10_000] * len(steps))
    histogram.times = histogram_of(FLAT, steps[:count], [10_000] * count).times
    report = tuned(saved(tmp_path, histogram))
    assert (report["time"], reason in report["method"]) == (None, True)


def test_the_sample_stays_bounded_and_even_and_reads_back():
    steps = planned(FLAT, 0) * 10
    times = ShapeHistogram.from_dict(
        json.loads(json.dumps(histogram_of(FLAT, steps, [9] * len(steps)).to_dict()))
    ).times
    weights, samples = zip(*times.weighted(), strict=True)
    fifths = np.histogram([each.order for each in samples], 5, (0, len(steps)), weights=weights)[0]

    assert MAX_SAMPLES / 2 < len(samples) <= MAX_SAMPLES
    assert sum(weights) == pytest.approx(len(steps), abs=30)  # Less each shape's first run.
    assert all(one == pytest.approx(other, rel=0.3) for one, other in pairwise(fifths))
