import socket
import subprocess

import httpx
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import StepError, connect
from tests.cases import config, known, new, step
from tests.commands import eventually, needs

STEPS = [
    step(new("a", 24, 0, 20, [1, 2, 3, 4, 5, 6, 7])),  # Eager.
    step(known("a", 20, 4), new("b", 1, 1, 1, [8])),  # One swap puts b first.
    step(known("a", 24, 1), known("b", 2, 1), new("c", 3, 3, 1, [9])),
    step(finished=["a", "b", "c"]),
]


@pytest.fixture
def fresh():
    with local_sidecar() as running:
        yield running


def run(target, **settings):
    with connect(target, config(**settings), fallback=False) as planner:
        for each in STEPS:
            planner.plan(each)


def test_counters_and_histograms_hold_the_totals_worked_out_by_hand(fresh):
    run(fresh.target)
    with connect(fresh.target, config(), fallback=False) as planner, pytest.raises(StepError):
        planner.plan(step(new("a", 1, 0, 1, [99])))
    expected = {
        ("steps_total", "prefill_only"): 1,
        ("steps_total", "mixed"): 1,
        ("steps_total", "decode_only"): 1,
        ("tokens_total", "prefill"): 20,
        ("tokens_total", "extend"): 4,
        ("tokens_total", "decode"): 4,
        ("padding_tokens_total", "graph"): 3 + 1,
        ("kv_blocks_total", "prefill"): 5,
        ("kv_blocks_total", "extend"): 6,
        ("kv_blocks_total", "decode"): 1 + 7 + 1 + 1,
        ("padding_kv_blocks_total", "decode"): 0,
        ("bucket_misses_total", "decode"): 0,
        ("forward_passes_total", "NONE", "above_max_capture_size"): 1,
        ("forward_passes_total", "PIECEWISE", "none"): 1,
        ("forward_passes_total", "FULL", "none"): 1,
        ("reorder_swaps_total",): 1,
        ("batch_rows_bucket", "2.0"): 2,
        ("batch_rows_sum",): 6,
        ("batch_tokens_bucket", "4.0"): 1,
        ("batch_tokens_sum",): 28,
        ("padding_ratio_bucket", "0.0"): 1,
        ("padding_ratio_sum",): 3 / 8 + 1 / 4,
        ("planning_seconds_count",): 4,
        ("refusals_total",): 1,
    }
    samples = fresh.scrape()
    assert {key: samples[(f"slotwise_{key[0]}", *key[1:])] for key in expected} == expected


def test_ranks_of_one_engine_count_a_step_once(fresh):
    def prefill_tokens():
        return fresh.scrape()["slotwise_tokens_total", "prefill"]

    for rank in (1, 0, 2):
        run(fresh.target, engine_id="e", rank=rank)
    assert prefill_tokens() == 20
    run(fresh.target, engine_id="other")
    assert prefill_tokens() == 40
    for rank in (0, 1):  # The first engine has restarted.
        run(fresh.target, engine_id="e", rank=rank)
    assert prefill_tokens() == 60


@needs("prometheus")
def test_real_prometheus_computes_the_waste(fresh, tmp_path):
    run(fresh.target)
    job = {
        "job_name": "s",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [fresh.url.removeprefix("http://")]}],
    }
    (tmp_path / "prometheus.yml").write_text(f"scrape_configs: [{job}]")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    padding = "sum(slotwise_padding_tokens_total)"

    def waste():
        query = {"query": f"{padding} / ({padding} + sum(slotwise_tokens_total))"}
        try:
            response = httpx.get(f"http://{address}/api/v1/query", params=query, trust_env=False)
        except httpx.TransportError:
            return None
        return response.is_success and response.json()["data"]["result"]

    with subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=tmp_path) as prometheus:
        try:
            assert float(eventually(waste, 60)[0]["value"][1]) == 4 / 32
        finally:
            prometheus.terminate()


def test_only_a_decode_that_could_have_had_a_graph_counts_as_without_one(sidecar):
    def rise(**settings):
        before = sidecar.scrape()["slotwise_decodes_without_graph_total",]
        run(sidecar.target, **settings)
        return sidecar.scrape()["slotwise_decodes_without_graph_total",] - before

    assert [rise(), rise(capture_sizes=[2]), rise(graph_mode="NONE")] == [0, 1, 0]
