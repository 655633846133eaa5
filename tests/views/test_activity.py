"""What the views count and draw, against the plans themselves."""

import random
import re
from collections import Counter

import pytest

from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, Step, connect
from slotwise.planner.counts import PHASES, PassStats
from slotwise.planner.layouts.flat.dispatcher import dispatch
from slotwise.stats.tally import Tally
from slotwise.views import activity as activities
from slotwise.views.activity import Activity
from slotwise.views.charts import line_chart, percent
from slotwise.views.history import history_of
from slotwise.views.picture import MAX_PASSES, WIDTH, picture_of
from slotwise.views.render import render_report
from slotwise.views.timeline import MAX_BINS, Timeline
from slotwise.views.usage import usage_of
from tests.ascend import workloads as flat
from tests.cases import config, new
from tests.padded import test_random_workloads as padded
from tests.views.pages import part, prompt, stats_of


def tokens_drawn(drawing):
    """Measured from the boxes' widths, by kind."""
    widths = Counter()
    for box in drawing.boxes:
        assert box.x + box.width <= WIDTH + 0.02
        assert box.y + drawing.line_height <= drawing.height
        widths[box.run.kind] += box.width
    return Counter({kind: round(drawing.total * width / widths.total()) for kind, width in widths.items()})


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("layout", [flat, padded], ids=["flat", "padded"])
def test_views_agree_with_the_plans_of_random_workloads(layout, seed):
    rng = random.Random(seed)
    settings = layout.random_config(rng)
    activity, tally, paddings, warmed = Activity(settings), Tally(), [], Counter()
    with connect("embedded", settings) as planner:
        for fields in Simulator(settings, layout.random_trace(rng)).steps():
            plan = planner.plan(Step.from_dict(fields))
            stats = plan.stats()
            activity.add(stats)
            tally.add(stats)
            paddings.append(sum(plan.counts.padding_tokens))
            for batch in plan.batches:
                kind = getattr(batch, "phase", "flat")
                warmed[kind] += not (batch.reason if kind == "flat" else batch.bucket_miss)
            if len(plan.batches) <= MAX_PASSES:
                drawn = sum(map(tokens_drawn, picture_of(stats, settings).drawings), Counter())
                assert drawn == Counter(dict(zip(PHASES, plan.counts.tokens, strict=True)), padding=paddings[-1])

    copied = activity.copy().tally
    for name in ("steps", "tokens", "kv_blocks", "padding_tokens", "padding_kv_blocks", "bucket_misses"):
        assert getattr(copied, name) == getattr(tally, name), name
    for name in ("forward_passes", "decode_batch_tokens", "decodes_without_graph", "over_budget", "swaps"):
        assert getattr(copied, name) == getattr(tally, name), name
    for name in ("batch_rows", "batch_tokens", "padding_ratio"):
        assert vars(getattr(copied, name)) == vars(getattr(tally, name)), name
    assert sum(tally.padding_tokens.values()) == sum(paddings)
    assert sum(activity.most_padded.counts.padding_tokens) == max(paddings)
    for usage in usage_of(activity):
        chips = [chip for _, line in usage.lines for chip in line]
        assert usage.num_hidden or sum(chip.passes for chip in chips if chip.state != "missed") == warmed[usage.kind]
        assert usage.kind == "flat" or usage.missed_passes == tally.bucket_misses[usage.kind]
    assert part(render_report(activity, "random"), "waste") == percent(tally.waste(settings)["tokens"])


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"capture_sizes": [1, 2, 4, 8], "num_spec_tokens": 2}, [3, 6]),
        ({"capture_sizes": [4, 8, 16], "graph_mode": "FULL_DECODE_ONLY"}, [4, 8]),
        ({"capture_sizes": [4, 16], "max_num_batched_tokens": 16}, [4, 16]),
        ({"graph_mode": "NONE"}, []),
    ],
)
def test_only_sizes_that_have_a_graph_are_listed(settings, sizes):
    assert Activity(config(**settings)).warmed["flat"] == [(size,) for size in sizes]


def test_sizes_are_used_unused_or_missed():
    settings = config(capture_sizes=[2, 4, 8])
    activity = Activity(settings)
    for length in (3, 3, 4, 9, 13):
        activity.add(stats_of(settings, prompt(length=length)))
    html = render_report(activity, "sizes")
    assert re.findall(r'<span class="(hot|unused|missed)"[^>]*>(.*?)<', html) == [
        ("unused", "2"),
        ("hot", "4"),
        ("unused", "8"),
        ("missed", "≤16"),
    ]
    assert part(html, "shapes-flat").startswith("Capture sizes 1 used, 2 unused, missed by 2 passes")
    assert part(html, "shapes-flat").endswith("4 3 2 16.7%")
    assert part(html, "reason-above_max_capture_size").endswith("2 40.0%")


def two_lists_activity(graph_mode):
    """With one draft: decodes of 1, 3, 3 and 5 requests, and prompts of 6 and 20 tokens."""
    lists = {"prefill_cudagraph_capture_token_sizes": [8, 16], "decode_cudagraph_capture_request_sizes": [2, 4]}
    settings = config(profile="cuda-v2", num_spec_tokens=1, max_num_seqs=8, graph_mode=graph_mode, **lists)
    activity, step = Activity(settings), stats_of(settings, prompt())
    for tokens, uniform in (2, True), (6, True), (6, True), (10, True), (6, False), (20, False):
        shape = dispatch(settings, tokens, uniform)
        ran = PassStats(
            shape.graph_mode, shape.reason, 1, tokens, (1, tokens, 0), (1, shape.num_tokens_after_padding, 0), uniform
        )
        activity.add(step._replace(passes=[ran]))
    return activity


@pytest.mark.parametrize(
    ("graph_mode", "passes"),
    [
        ("FULL_AND_PIECEWISE", {"tokens": {8: 1, 16: 1, "missed 32": 1}, "requests": {2: 1, 4: 2}}),
        ("FULL_DECODE_ONLY", {"requests": {2: 1, 4: 2, "missed 8": 1}}),
        ("FULL", {"tokens": {8: 4, 16: 1, "missed 32": 1}}),
        ("PIECEWISE", {"tokens": {8: 4, 16: 1, "missed 32": 1}}),
    ],
)
def test_each_of_two_lists_counts_the_passes_that_ran_in_it(graph_mode, passes):
    def name(chip):
        return f"missed {chip.shape[0]}" if chip.state == "missed" else chip.shape[0]

    usages = usage_of(two_lists_activity(graph_mode))
    assert {each.kind: {name(chip): chip.passes for chip in each.lines[0][1]} for each in usages} == passes


def test_decode_sizes_are_drawn_in_requests_and_their_padding_in_tokens():
    html = render_report(two_lists_activity("FULL_AND_PIECEWISE"), "lists")
    assert part(html, "shapes-tokens").startswith("Prefill sizes, in tokens 2 used, 0 unused, missed by 1 pass")
    assert part(html, "shapes-requests").startswith("Decode sizes, in requests 2 used, 0 unused, none missed")
    assert part(html, "shapes-requests").endswith("4 2 4 25.0% 2 1 2 50.0%")


@pytest.mark.parametrize("profile", ["cuda", "ascend"])
def test_an_idle_data_parallel_rank_is_all_padding(profile):
    settings = config(profile=profile, capture_sizes=[4])
    activity = Activity(settings)
    activity.add(stats_of(settings))
    assert part(render_report(activity, "idle"), "summary").startswith("No steps yet")
    activity.add(stats_of(settings, agreed={"num_tokens": 4, "graph_mode": "FULL"}))
    html = render_report(activity, "idle")
    assert part(html, "cause-data_parallel").endswith("4 100.0%")
    assert "4 tokens for 0 requests" in part(html, "most-padded")


def test_shapes_past_the_limit_are_counted_and_not_kept(monkeypatch):
    monkeypatch.setattr(activities, "MAX_SHAPES", 2)
    settings = config(profile="gaudi", bucketing={"strategy": "none"})
    activity = Activity(settings)
    for length in (2, 3, 5, 2, 6):
        activity.add(stats_of(settings, prompt(length=length)))
    assert {shape: use[0] for shape, use in activity.uses["prefill"].missed.items()} == {(1, 2, 0): 2, (1, 3, 0): 1}
    assert "leave out 2 passes" in render_report(activity, "many")


@pytest.mark.parametrize("profile", ["cuda", "gaudi"])
def test_a_huge_step_is_drawn_in_few_boxes(profile):
    limits = {"max_num_seqs": 2048, "max_num_batched_tokens": 2**15, "max_model_len": 64, "num_blocks": 5000}
    settings = Config(profile=profile, order="none", kv_groups=[{"block_size": 16}], **limits)
    requests = [new(f"r{n}", 8, *((8, 1) if n % 2 else (0, 8)), [n + 1]) for n in range(2048)]
    picture = picture_of(stats_of(settings, *requests), settings)
    assert (picture.real, picture.num_passes) == (9 * 1024, 1 if profile == "cuda" else 1025)
    assert sum(len(drawing.boxes) for drawing in picture.drawings) < 150
    assert tokens_drawn(picture.drawings[-1])["decode"] == 1024


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("window", [float("inf"), 900])
def test_a_timeline_puts_each_event_in_its_bin_and_stays_small(seed, window):
    rng, timeline, times = random.Random(seed), Timeline(window), [12345.6]
    for count in range(2000):
        times.append(times[-1] + rng.expovariate(1) * (300 if rng.random() < 0.002 else 1))
        timeline.advance(times[-1], lambda count=count: (count,))
    bins = timeline.bins((2000,))
    expected = Counter(int(at // timeline.width) for at in times[1:])
    assert bins == {index: (count,) for index, count in expected.items() if index > max(expected) - MAX_BINS}
    assert timeline.width == 8 if window == 900 else len(bins) == len(expected)


def test_history_shows_when_the_padding_was():
    settings = config(capture_sizes=[4])
    activity = Activity(settings, window_s=900)
    for at_s, length in ((0, 4), (1, 2), (1.5, 4), (3, 2)):
        activity.add(stats_of(settings, prompt(length=length)), at_s)
    chart = history_of(activity).charts["Padding, of tokens run"]
    assert chart.y_ticks[-1].label == "60%"
    heights = [round(0.6 * (100 - float(y))) for y in re.findall(r"V([\d.]+)h", chart.areas["graph"])]
    assert heights == [0, 25, 0, 50]
    assert [history_of(activity, now_s).is_idle for now_s in (800, 2000)] == [False, True]


def test_a_line_chart_has_round_axes_that_hold_every_point():
    chart = line_chart({"waste": [(10, 0.3), (50, 0.15), (100, 0.06)]})
    assert [tick.label for tick in chart.y_ticks] == ["0%", "10%", "20%", "30%"]
    assert chart.lines[0].points == [(10, 0), (50, 50), (100, 80)]
