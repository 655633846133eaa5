"""How the page behaves in real Chromium while workers, the sidecar and its token change."""

import socket
import time
from contextlib import ExitStack, contextmanager
from itertools import product

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import connect
from tests.cases import config, step
from tests.tuning.loads import GAUDI, run, trace, write_json, write_trace
from tests.views.browser import chromium, events, needs_browser, require_sound, resize, texts, until
from tests.views.pages import prompt

pytestmark = needs_browser

HUB = "/home/serving/.cache/huggingface/hub/models--meta-llama--Llama-3.1-{}/snapshots/" + "0e9e39f249" * 4
CUDA = config(model=HUB.format("8B"))
MANY_BUCKETS = config(
    model=HUB.format("70B"), profile="gaudi", decode_buckets=[*product(range(1, 21), [1], range(1, 21))]
)
NAMES = {CUDA.model: "meta-llama/Llama-3.1-8B@0e9e39f", MANY_BUCKETS.model: "meta-llama/Llama-3.1-70B@0e9e39f"}
REFRESHES_S = 4  # More than two.


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        resize(running, 1280)
        yield running


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def worker(sidecar, settings):
    with connect(sidecar.target, settings, fallback=False, timeout_s=30) as planner:
        planner.plan(step(prompt()))
        yield planner


def shown(browser):
    return texts(browser, "[aria-current] bdi")


def status(browser):
    return texts(browser, "#status")[0]


def test_the_page_stays_on_its_load_as_workers_leave_and_the_sidecar_restarts(browser, address):
    with local_sidecar("--http", address) as sidecar, ExitStack() as workers:
        first = workers.enter_context(worker(sidecar, CUDA))
        workers.enter_context(worker(sidecar, MANY_BUCKETS))
        browser.get(f"{sidecar.url}/debug")
        assert shown(browser) == [NAMES[CUDA.model]]
        first.close()
        until(lambda: texts(browser, "#workers h2") == ["Workers 1 attached"])
        assert shown(browser) == [NAMES[CUDA.model]]
    until(lambda: status(browser).startswith("Stale"))

    with local_sidecar("--http", address) as sidecar, worker(sidecar, MANY_BUCKETS):
        until(lambda: texts(browser, "#gone") and texts(browser, "#configs bdi") == [NAMES[MANY_BUCKETS.model]])
        assert (shown(browser), texts(browser, "#summary")) == ([], [])
        with worker(sidecar, CUDA):
            until(lambda: shown(browser) == [NAMES[CUDA.model]])
            assert (texts(browser, "#gone"), status(browser)) == ([], "Live")


def test_a_slow_click_an_open_list_and_a_held_page_survive_refreshes(browser):
    from selenium.webdriver import ActionChains

    with local_sidecar() as sidecar, worker(sidecar, CUDA) as planner, worker(sidecar, MANY_BUCKETS) as gaudi:
        browser.get(f"{sidecar.url}/debug")
        tab = browser.find_element("css selector", "#configs a:not([aria-current])")
        ActionChains(browser).click_and_hold(tab).perform()
        planner.plan(step(prompt("b", 5, 4)))  # This changes the figure on a tab.
        time.sleep(REFRESHES_S)
        ActionChains(browser).release().perform()
        until(lambda: shown(browser) == [NAMES[MANY_BUCKETS.model]])

        browser.find_element("id", "list-decode").click()
        gaudi.plan(step({"id": "a", "num_computed_tokens": 3, "num_scheduled_tokens": 1}))
        until(lambda: texts(browser, "#list-decode") == ["List the 399 unused"])
        listed = browser.find_element("css selector", "#unused-decode pre").text.splitlines()  # Only if it is visible.
        assert listed == [f"({rows}, 1, {[*range(1 + (rows == 1), 21)]})" for rows in range(1, 21)]

        browser.execute_script("getSelection().selectAllChildren(document.querySelector('#summary'))")
        until(lambda: status(browser) == "Held while text is selected")
    until(lambda: status(browser) == "Stale: no answer from the sidecar · Held while text is selected")
    browser.find_element("id", "pause").click()
    assert status(browser) == "Stale: no answer from the sidecar · Paused"


def test_a_change_of_token_is_said_and_asks_for_no_password(browser, address):
    with local_sidecar("--http", address, SLOTWISE_HTTP_TOKEN="first") as sidecar:
        browser.get(f"http://user:first@{address}/debug")
        with worker(sidecar, CUDA):
            until(lambda: shown(browser) == [NAMES[CUDA.model]] and "?config=" in browser.current_url)
    with local_sidecar("--http", address, SLOTWISE_HTTP_TOKEN="second"):
        until(lambda: status(browser) == "Stale: the token has changed; reload to give the new one")
        challenges = {
            each["response"]["headers"].get("www-authenticate") for each in events(browser, "Network.responseReceived")
        }
        assert challenges - {None} == {'Bearer realm="Slotwise"'}  # A browser prompts only for Basic.


def test_a_gaudi_tuning_report_fits_a_phone_and_its_bars_have_a_legend(browser, tmp_path):
    settings = write_json(tmp_path / "config", GAUDI | {"model": MANY_BUCKETS.model, "max_cudagraph_capture_size": 64})
    files = "--config", settings, "--out", tmp_path / ("long" * 30), "--report", tmp_path / "report.html"
    run(write_trace(tmp_path / "trace", trace()), *files)
    browser.get((tmp_path / "report.html").as_uri())
    browser.get_log("browser")
    require_sound(browser)
    resize(browser, 360)
    assert (
        browser.execute_script(
            "return [...document.querySelectorAll('.card')].filter(each => each.scrollWidth > each.clientWidth).length"
        )
        == 0
    )
    assert texts(browser, "#before-after .legend li") == ["before", "after"]
