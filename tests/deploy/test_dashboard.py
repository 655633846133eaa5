"""The dashboard's queries, run by real Prometheus."""

import math
import re
from itertools import count

import httpx
import yaml

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config, Step, connect
from tests.commands import eventually, needs
from tests.deploy.monitoring import ALERTS, DASHBOARD, per_second, promtool, queries, run_rule_tests, series
from tests.deploy.programs import free_port, running


def run_request(planner, number):
    """A prefill and a decode, both padded."""
    name = str(number)
    planner.plan(Step([name], [0], [5], num_prompt_tokens=[5], block_ids=[[[3]]], finished=[str(number - 1)]))
    planner.report_time(planner.plan(Step([name], [5], [1])).number, 0.01, 0.001)


@needs("prometheus")
@needs("promtool")
def test_prometheus_scrapes_a_sidecar_and_every_query_on_its_metrics_has_data(tmp_path):
    address, numbers = f"127.0.0.1:{free_port()}", count()
    config = Config(
        profile="gaudi", model="llm", num_blocks=64, prompt_buckets=[(1, 128, 0)], decode_buckets=[(2, 1, 4)]
    )
    ours = [query for panel in queries("llm", "vllm-.*").values() for query in panel if "vllm:" not in query]
    # A quiet alert has no data, but a misspelt name or label value would keep it quiet for ever.
    rules = " ".join(rule["expr"] for rule in ALERTS.values())
    ours += re.findall(r"\b(?:slotwise_\w+|up\b)(?:\{.*?\})?", rules)
    for variable in (each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"):
        ours.append('{}{{{}="llm"}}'.format(*re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()))

    with (
        local_sidecar("--verify", "--record", str(tmp_path / "recordings")) as sidecar,
        connect(sidecar.target, config, fallback=False) as planner,
        httpx.Client(trust_env=False, timeout=60) as http,
    ):
        labels = {"namespace": "llm", "pod": "vllm-0", "container": "slotwise"}
        target = {"targets": [sidecar.url.removeprefix("http://")], "labels": labels}
        job = {"job_name": "slotwise", "scrape_interval": "1s", "static_configs": [target]}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))

        def has_data(query):
            try:
                response = http.get(f"http://{address}/api/v1/query", params={"query": query})
            except httpx.TransportError:
                return False
            assert response.status_code in (200, 503), response.text  # 503 while it starts.
            results = response.json()["data"]["result"] if response.is_success else []
            return results and all(math.isfinite(float(each["value"][1])) for each in results)

        with running(tmp_path, "prometheus", f"--web.listen-address={address}") as check_alive:

            def is_scraped_twice():
                check_alive()
                run_request(planner, next(numbers))
                return has_data("sum(rate(slotwise_step_seconds_total[5m])) > 0")

            eventually(is_scraped_twice, 120, 0.5)
            assert [query for query in ours if not has_data(query)] == []

        exposition = http.get(f"{sidecar.url}/metrics").text
        assert promtool("check", "metrics", input=exposition) == (0, "")


@needs("promtool")
def test_the_canary_row_splits_waste_and_latency_by_bucket_set(tmp_path):
    def pod(name, hashes, padding, latency_s):
        counters = {"slotwise_tokens_total": 1000 - padding, "slotwise_padding_tokens_total": padding}
        for metric in "time_to_first_token", "inter_token_latency", "e2e_request_latency":
            counters |= {f"vllm:{metric}_seconds_count": 10, f"vllm:{metric}_seconds_sum": 10 * latency_s}
            for bound in "1", "2", "+Inf":
                counters[f'vllm:{metric}_seconds_bucket{{le="{bound}"}}'] = 10 * (latency_s <= float(bound))
        infos = [series(name, f'slotwise_bucket_set_info{{hash="{each}"}}', "1+0x20") for each in hashes]
        return infos + [series(name, metric, per_second(rate)) for metric, rate in counters.items()]

    def expect(title, rest, canary):
        # Rounded, as promtool compares exactly.
        samples = [{"labels": '{hash="old"}', "value": rest}, {"labels": '{hash="new"}', "value": canary}]
        return {"expr": f"round({queries()[title][0]}, 1/1024)", "eval_time": "10m", "exp_samples": samples}

    inputs = [
        *pod("vllm-0", ["old"], 200, 1.25),
        *pod("vllm-1", ["old"], 300, 1.25),
        *pod("vllm-canary-0", ["new"], 125, 0.75),
        *pod("observer", ["old", "new"], 900, 0.25),  # Its totals cannot be split.
    ]
    expected = [
        expect("Pods by bucket set", 2, 1),
        expect("Token waste by bucket set", 0.25, 0.125),
        expect("Real tokens per second and pod", 750, 875),
        expect("vLLM: time to first token", 1.5, 0.5),
        expect("vLLM: time between tokens", 1.25, 0.75),
        expect("vLLM: request latency", 1.5, 0.5),
    ]
    run_rule_tests(tmp_path, {"interval": "1m", "input_series": inputs, "promql_expr_test": expected})
