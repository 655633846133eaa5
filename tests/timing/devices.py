"""Made-up devices, whose true step times are known, and loads to run on them."""

import math
import random
from functools import cache

from slotwise.analysis.simulator import Simulator
from slotwise.analysis.traces import TraceRequest
from slotwise.client import Config, Step, connect
from slotwise.planner.layouts import layout_of
from slotwise.stats.shapes import ShapeHistogram
from slotwise.stats.timed_steps import Waiting

LIMITS = {"num_blocks": 8000, "max_num_seqs": 128, "max_num_batched_tokens": 1024, "max_model_len": 4096}
FLAT = Config(**LIMITS, capture_sizes=[1, 2, 4, 8, 16, 32, 48, 80, 128, 192, 256, 512])
GAUDI = Config(**LIMITS, profile="gaudi", graph_bypass="padded_tokens")
NO_GRAPH_MS = 6
# The milliseconds of a pass with a graph, by its padded tokens.
CURVES = {
    "linear": lambda tokens: 8 + 0.06 * tokens,
    "flat, then linear": lambda tokens: max(12, 0.08 * tokens),
    "staircase": lambda tokens: 8 + 4 * math.ceil(tokens / 64),
}


def requests(seed, count=500, rate=12, prompt=5.4, output=3.6):
    rng, clock, trace = random.Random(seed), 0, []
    for index in range(count):
        clock += rng.expovariate(rate * (0.3, 1, 3)[index // 40 % 3])
        lengths = (min(2 + int(rng.lognormvariate(mean, 0.8)), 2000) for mean in (prompt, output))
        trace.append(TraceRequest(clock, *lengths))
    return trace


@cache
def planned(config, seed, **traffic):
    """Each step's stats."""
    planner = connect("embedded", config)
    return [planner.plan(Step.from_dict(each)).stats() for each in Simulator(config, requests(seed, **traffic)).steps()]


def true_ms(curve, stats):
    """Context costs a little more than in proportion, which no term of the cost model has."""
    passes = sum(
        CURVES[curve](each.num_tokens_after_padding) + NO_GRAPH_MS * bool(each.reason) for each in stats.passes
    )
    return passes + 0.002 * (sum(stats.counts.kv_blocks) + sum(stats.counts.padding_kv_blocks)) ** 1.05


def noisy_times(curve, steps, seed):
    """In microseconds, with 6% of noise, a drift of the machine, and a rare stall."""
    rng, drift = random.Random(seed), 0
    for stats in steps:
        drift = 0.97 * drift + rng.gauss(0, 0.003)
        stall = 20 if rng.random() < 0.002 else 1
        yield round(1000 * true_ms(curve, stats) * rng.lognormvariate(drift, 0.06) * stall)


def histogram_of(config, steps, times):
    histogram, waiting = ShapeHistogram(config), Waiting(layout_of(config))
    for number, (stats, microseconds) in enumerate(zip(steps, times, strict=True)):
        histogram.add(stats)
        waiting.add(number, stats)
        if step := waiting.take(number):
            histogram.times.add(step, 5 * microseconds if step.is_first_run else microseconds)
    return histogram


def timed(config, curve, seed, scale=1, **traffic):
    steps = planned(config, seed, **traffic)
    return histogram_of(config, steps, (round(scale * each) for each in noisy_times(curve, steps, seed)))
