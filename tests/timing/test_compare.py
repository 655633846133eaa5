"""`slotwise compare`, on made-up devices."""

import json
import random
from collections import Counter

import pytest
from typer.testing import CliRunner

from slotwise.cli import app
from slotwise.client import Config
from slotwise.stats.shapes import shapes_document, shapes_hash
from tests.timing.devices import CURVES, FLAT, GAUDI, LIMITS, histogram_of, planned, timed, true_ms
from tests.tuning.loads import trace, write_json, write_trace


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


def compared(tmp_path, before, after, *options):
    paths = (write_json(tmp_path / name, each.to_dict()) for name, each in (("before", before), ("after", after)))
    result = compare(*paths, *options, "--json")
    return json.loads(result.stdout) | {"status": result.exit_code}


@pytest.mark.parametrize("config", [FLAT, GAUDI], ids=["flat", "padded"])
def test_another_mix_of_traffic_is_no_gain_and_three_percent_is(tmp_path, config):
    verdicts, naive = Counter(), 0
    for seed in range(20):
        rng, curve = random.Random(seed), [*CURVES][seed % 3]
        lighter = {"rate": rng.uniform(6, 10), "prompt": rng.uniform(4.8, 5.3), "output": rng.uniform(3.3, 4)}
        before = timed(config, curve, seed)
        for scale in 1, 0.97:
            report = compared(tmp_path, before, timed(config, curve, 1000 + seed, scale, **lighter))
            verdicts[scale] += report["verdict"] == "faster"
            naive += scale == 1 and report["after"]["step_ms"] < 0.97 * report["before"]["step_ms"]
    print(verdicts)
    assert naive >= 18  # The mean step would have called these gains.
    assert verdicts[1] <= 1
    assert verdicts[0.97] >= 18


def test_other_shapes_are_compared_by_their_real_work(tmp_path):
    coarse = Config(**LIMITS, capture_sizes=[16, 64, 256, 512])
    before, after = (sum(true_ms("linear", stats) for stats in planned(each, 1)) for each in (coarse, FLAT))
    report = compared(tmp_path, timed(coarse, "linear", 0), timed(FLAT, "linear", 1), "--device-hour-price", 4)

    assert (report["verdict"], report["status"]) == ("faster", 0)
    assert report["interval"][0] < after / before - 1 < report["interval"][1]
    assert report["money"]["per_hour"] == -4 * report["change"]


@pytest.mark.parametrize("scale", [0.85, 1, 1.15])
def test_a_change_in_the_machine_is_told_from_one_in_the_shapes(tmp_path, scale):
    coarse = Config(**LIMITS, capture_sizes=[64, 256, 512])
    fine = Config(**LIMITS, capture_sizes=[1, 2, 4, 8, 16, 32, 48, 64, 256, 512])
    report = compared(tmp_path, timed(coarse, "linear", 0), timed(fine, "linear", 1, scale))
    text = compare(tmp_path / "before", tmp_path / "after").stdout

    assert report.get("unchanged_steps", {"change": 0})["change"] == pytest.approx(scale - 1, abs=0.03)
    assert ("something other than the shapes" in text) == (scale != 1)


@pytest.mark.parametrize("scale", [0.85, 1.15])
def test_shapes_that_change_nothing_get_no_credit_or_blame_for_the_machine(tmp_path, scale):
    idle_size = Config(**LIMITS, capture_sizes=[3, *FLAT.capture_sizes])
    report = compared(tmp_path, timed(FLAT, "linear", 0), timed(idle_size, "linear", 1, scale))
    assert (report["verdict"], report["status"]) == ("no clear difference", 4)


@pytest.mark.parametrize(("scale", "verdict", "status"), [(1.1, "slower", 3), (1, "no clear difference", 4)])
def test_the_exit_status_gates_a_canary(tmp_path, scale, verdict, status):
    report = compared(tmp_path, timed(FLAT, "linear", 0), timed(FLAT, "linear", 1, scale))
    assert (report["verdict"], report["status"]) == (verdict, status)


@pytest.mark.parametrize("count", [0, 60])
def test_too_little_data_is_said(tmp_path, count):
    few = histogram_of(FLAT, planned(FLAT, 0)[:count], [10_000] * count)
    report = compared(tmp_path, timed(FLAT, "linear", 0), few)
    assert (report["verdict"], report["status"], "change" in report) == ("too little data", 4, False)
    assert "Too little data" in compare(tmp_path / "before", tmp_path / "after").stdout


def test_one_sidecar_can_hold_both_sides(tmp_path):
    coarse = Config(**LIMITS, capture_sizes=[16, 64, 256, 512])
    gone, running = timed(coarse, "linear", 0), timed(FLAT, "linear", 1)
    running.num_workers = 1
    path = write_json(tmp_path / "shapes", shapes_document([gone, running]))

    result = compare(path, path, "--before-shapes", shapes_hash(coarse))
    assert (result.exit_code, result.stdout.splitlines()[-1][:7]) == (0, "Faster:")
    assert "no engine has the shapes 'x'; there are " in compare(path, path, "--before-shapes", "x").stderr


def test_a_trace_is_refused(tmp_path):
    path = write_trace(tmp_path / "trace", trace())
    result = compare(path, path)
    assert (result.exit_code, "is a request trace, which has no step times" in result.stderr) == (2, True)
