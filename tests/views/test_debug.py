"""What the sidecar remembers for /debug, and what drawing it may cost."""

import gc
import json
import re
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from slotwise.client import connect
from slotwise.server.debug import MAX_WORKERS_DRAWN, Debug
from slotwise.server.fault_log import FaultLog
from slotwise.server.groups import MAX_RETIRED, Fleet
from slotwise.server.renderings import Renderings
from slotwise.stats.shapes import read_shapes_document
from tests.cases import config, step
from tests.commands import eventually
from tests.views.pages import Worker, part, prompt, stats_of


@pytest.fixture
def fleet():
    return Fleet()


@pytest.fixture
def debug(fleet):
    return Debug(fleet, FaultLog())


def page(debug, *workers, key=None):
    return "".join(debug.page(workers, key))


def steps_by_model(debug):
    return {each.config.model: each.steps for each in read_shapes_document(json.loads(debug.shapes([])))}


def test_workers_that_differ_only_in_identity_share_a_histogram(fleet, debug):
    for fields in ({"engine_id": "a"}, {"engine_id": "b", "rank": 3}, {"model": "other"}):
        Worker(fleet, config(**fields)).group.add(stats_of(config(), prompt()))
    Worker(fleet, config(model="idle"))
    assert steps_by_model(debug) == {"": 2, "other": 1}


def test_totals_keep_the_steps_of_groups_that_are_forgotten(fleet):
    for number in range(2 * MAX_RETIRED):
        Worker(fleet, config(model=str(number))).group.add(stats_of(config(), prompt()))
    assert len(fleet.groups()) == MAX_RETIRED
    assert sum(each.tally.tokens["prefill"] for each in fleet.totals().values()) == 3 * 2 * MAX_RETIRED


def test_the_latest_configs_outlive_their_workers_and_attached_ones_always_stay(fleet, debug):
    attached, stats = Worker(fleet, config(model="attached")), stats_of(config(), prompt())
    attached.group.add(stats)
    for number in range(3 * MAX_RETIRED):
        Worker(fleet, config(model=str(number))).group.add(stats)
    assert set(steps_by_model(debug)) == {"attached", *map(str, range(2 * MAX_RETIRED, 3 * MAX_RETIRED))}


def test_a_configs_address_follows_from_its_settings_alone():
    settings = config(model="a"), config(model="b"), config(model="a", profile="gaudi")
    keys, after_restart = (
        [Worker(fleet, each).group.key for each in order]
        for fleet, order in [(Fleet(), settings), (Fleet(), settings[::-1])]
    )
    assert (len(set(keys)), keys) == (3, after_restart[::-1])


def test_an_address_shows_its_own_load_or_none(fleet, debug):
    worker = Worker(fleet, config(model="only"))
    worker.group.add(stats_of(worker.config, prompt()))
    own, other = page(debug, worker, key=worker.group.key), page(debug, worker, key="0" * 24)
    assert ('id="gone"' in own, 'id="waste"' in own) == (False, True)
    assert ('id="gone"' in other, 'id="waste"' in other, f"?config={worker.group.key}" in other) == (True, False, True)


def test_the_root_leads_to_the_page_and_keeps_a_path_prefix(http):
    assert http.get("/").headers["location"] == "debug"


def test_nothing_keeps_the_plan_of_a_worker_that_has_left(fleet, debug):
    stats = stats_of(config(), prompt("kept-as-text"))
    Worker(fleet, config()).group.add(stats)
    held = weakref.ref(stats.rows.__self__)
    del stats
    gc.collect()
    assert held() is None
    assert "kept-as-text" in part(page(debug), "most-padded")


def test_the_latest_step_is_of_the_worker_that_ran_last(fleet, debug):
    workers = [Worker(fleet, config(engine_id=str(number)), number, mode="observe") for number in (1, 2, 3)]
    assert part(page(debug, *workers), "summary").startswith("No steps yet")
    for each in (workers[0], workers[2], workers[1]):
        each.latest = stats_of(each.config, prompt(f"of-{each.worker_id}"))
        each.group.add(each.latest)
    html = page(debug, *workers)
    assert re.match(r"Latest step worker 2: 3 real \+ 1 padding .* of-2", part(html, "latest"))
    assert part(html, "worker-2").startswith("2 observed")


def test_a_page_stays_small_with_many_workers_and_buckets(fleet, debug):
    buckets = list(product(range(1, 129), [1], range(1, 129)))
    settings = config(profile="gaudi", decode_buckets=buckets)
    Worker(fleet, settings).group.add(stats_of(settings, prompt()))
    workers = [Worker(fleet, config(model=f"{n}{'m' * 500}") if n else settings, n) for n in range(128)]
    workers[-1].last_refusal = "no " * 10_000
    html = page(debug, *workers)
    assert len(html) < 110_000
    assert html.count('<tr id="worker-') == MAX_WORKERS_DRAWN
    assert "Last refusal" in html
    assert "0 used, 16,384 unused" in part(html, "shapes-decode")


def test_steps_from_many_threads_are_all_counted_while_pages_are_drawn(fleet, debug):
    stats = stats_of(config(), prompt())

    def run(number):
        worker = Worker(fleet, config(engine_id=str(number)))
        for _ in range(2000):
            worker.group.add(stats)

    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(run, number) for number in range(4)]
        eventually(lambda: page(debug) and all(each.done() for each in running), interval_s=0)
    assert part(page(debug), "cause-graph").endswith("8,000 25.0%")
    assert steps_by_model(debug) == {"": 8000}


def test_viewers_share_a_rendering_for_a_second_and_a_slow_one_for_longer(monkeypatch):
    now, busy = [0.0], [0.0]
    monkeypatch.setattr(time, "thread_time", lambda: busy[0])
    renderings = Renderings(lambda: now[0])

    def view(at_s, cost_s=0.0):
        def render():
            busy[0] += cost_s
            yield str(at_s)

        now[0] = at_s
        return float(renderings.get("page", render))

    assert [view(0), view(0.9), view(1), view(1.5), view(2, cost_s=0.5), view(11), view(12)] == [0, 0, 1, 1, 2, 2, 12]


def test_a_sidecar_serves_the_shapes_of_a_worker_that_has_left(sidecar, http):
    with connect(sidecar.target, config(model="shapes-route"), fallback=False, timeout_s=30) as planner:
        planner.plan(step(prompt()))

    def served():
        histograms = read_shapes_document(http.get("/debug/shapes").json())
        return [each for each in histograms if each.config.model == "shapes-route"]

    (histogram,) = eventually(served)
    assert [(cell.query, cell.passes) for cell in histogram.cells("general")] == [(3, 1)]


def test_the_page_forbids_everything_from_outside(http):
    policy = dict(each.split(" ", 1) for each in http.get("/debug").headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert all(re.fullmatch(r"'none'|'self'|data:|'sha256-\S+'", sources) for sources in policy.values())
    assert [http.get("/debug", params={"config": number}).status_code for number in ("x", 10**30)] == [200, 200]
