"""The page and a report in real Chromium."""

import re
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import httpx
import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.report import write_report
from slotwise.analysis.workloads import load_workload
from slotwise.client import StepError, connect
from slotwise.views.activity import Activity
from tests.cases import config, new, step
from tests.views.browser import chromium, needs_browser, requested, require_sound, texts, until
from tests.views.pages import HOSTILE, prompt, stats_of

pytestmark = needs_browser

FLEET = (
    {"profile": "gaudi", "max_prefill_batch_size": 2, "prompt_buckets": [(1, 512, 0), (2, 1024, 8)]},
    {"profile": "cuda", "max_cudagraph_capture_size": 64, "engine_id": "w" * 500},
    {"profile": "ascend", "pcp_size": 2},
)


@contextmanager
def behind_prefix(url):
    """A reverse proxy that serves `url` under /team/sidecar."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/team/sidecar/"):
                return self.send_error(404)
            try:
                answer = client.get(self.path.removeprefix("/team/sidecar"))
            except httpx.TransportError:
                return self.send_error(502)
            self.send_response_only(answer.status_code)
            answer.headers.pop("transfer-encoding", None)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(answer.content)

    client = httpx.Client(base_url=url, trust_env=False, timeout=30)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/team/sidecar"
        finally:
            server.shutdown()


def number(text):
    return int(text.split()[0].replace(",", ""))


def figures(browser):
    """The shown config's totals, under the names of their metrics."""
    tiles = dict(zip(texts(browser, ".tiles dt"), texts(browser, ".tiles dt + dd"), strict=True))
    found = {
        ("slotwise_steps_total",): tiles["Steps"],
        ("slotwise_tokens_total",): tiles["Real tokens"],
        ("slotwise_bucket_misses_total",): tiles.get("Bucket misses", "0"),
        ("slotwise_forward_passes_total", "NONE"): tiles["Without a graph"],
    }
    causes = zip(texts(browser, "[id^=cause-] code"), texts(browser, "[id^=cause-] .bar + td"), strict=True)
    found |= {("slotwise_padding_tokens_total", cause): count for cause, count in causes}
    return {key: number(text) for key, text in found.items()}


def watch_a_fleet(browser, sidecar, base, workers):
    browser.get(f"{base}/")
    assert texts(browser, "h2") == ["No worker has attached yet"]
    assert texts(browser, "pre")[0] == f"SLOTWISE_OBSERVE={sidecar.target} vllm serve MODEL"
    require_sound(browser)
    browser.execute_script("window.neverReloaded = true")

    running = []
    for settings, model in zip(FLEET, HOSTILE, strict=True):
        workload = load_workload(None, settings | {"model": model}, None)
        planner = workers.enter_context(connect(sidecar.target, workload.config, fallback=False, timeout_s=30))
        running.append((planner, workload.steps()))

    def run_and_count():
        for planner, steps in running:
            for each in islice(steps, 15):
                planner.plan(each.step)
        return sum(map(number, texts(browser, "#worker-1 .figure")))

    first = until(run_and_count)
    until(lambda: run_and_count() > first)
    assert browser.execute_script("return window.neverReloaded")

    for planner, _ in running:
        with pytest.raises(StepError):
            planner.plan(step(new(HOSTILE[0], 4, 0, 4, [10**8])))
        planner.plan(step(*(prompt(req_id, 4, block) for block, req_id in enumerate(HOSTILE, 1))))
    samples, shown = sidecar.scrape(), {}
    for model in HOSTILE:
        until(lambda: len(texts(browser, "#configs a")) == len(FLEET))
        index = texts(browser, "#configs bdi").index(model)
        browser.get(browser.execute_script("return document.querySelectorAll('#configs a')[arguments[0]].href", index))
        until(lambda: re.search(r": 12 real .*(passes|for 3 requests)", texts(browser, "#latest")[0]))  # The last.
        # Under PCP, requests are not named.
        assert sorted(texts(browser, "#latest .requests code")) == ([] if model == HOSTILE[2] else sorted(HOSTILE))
        assert texts(browser, "[aria-current] bdi") == [model]
        for key, count in figures(browser).items():
            shown[key] = shown.get(key, 0) + count
        require_sound(browser)

    assert shown == {key: sum(value for each, value in samples.items() if each[: len(key)] == key) for key in shown}
    assert [
        key for key, count in shown.items() if not count and key[-1] not in ("data_parallel", "prefill_pad_rows")
    ] == []
    problems = texts(browser, "#workers .problem")
    assert sum(each.startswith(f"Last refusal: request '{HOSTILE[0]}'") for each in problems) == len(FLEET)
    assert any(each.startswith("Warning: the fullest decode batch") for each in problems)
    assert [url for url in requested(browser) if not url.startswith(f"{base}/debug")] == [f"{base}/"]
    links = browser.execute_script("return [...document.querySelectorAll('footer a')].map(each => each.href)")
    assert [httpx.get(link, trust_env=False, timeout=30).status_code for link in links] == [200] * 3


def test_the_page_and_a_report_in_one_browser(tmp_path):
    """One test, since starting Chromium and a sidecar is most of its cost."""
    with chromium() as browser:
        settings, path = config(profile="gaudi"), tmp_path / "report.html"
        activity = Activity(settings)
        activity.add(stats_of(settings, *(prompt(req_id, 3, block) for block, req_id in enumerate(HOSTILE))))
        write_report(path, activity, HOSTILE[1], HOSTILE)
        browser.get(path.as_uri())
        assert (texts(browser, "h1 span"), texts(browser, ".requests code")) == ([HOSTILE[1]], [*HOSTILE])
        require_sound(browser)
        assert {url for url in requested(browser) if not url.startswith("chrome")} == {path.as_uri()}

        with local_sidecar() as sidecar, behind_prefix(sidecar.url) as base:
            with ExitStack() as workers:
                watch_a_fleet(browser, sidecar, base, workers)
            until(lambda: texts(browser, "#workers h2") == ["Workers 0 attached"])
            assert len(texts(browser, "#configs a")) == len(FLEET)
