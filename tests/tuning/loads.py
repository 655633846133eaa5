"""Small loads, and what the planner itself makes of them."""

import json
import random

from typer.testing import CliRunner

from slotwise.analysis.simulator import Simulator
from slotwise.analysis.traces import TraceRequest
from slotwise.analysis.tuning.inputs import read_inputs
from slotwise.analysis.tuning.playback import play
from slotwise.cli import app
from slotwise.client import Config
from slotwise.planner.counts import Counts, PassStats, StepStats
from slotwise.planner.layouts.ascend.layout import AscendLayout
from slotwise.stats.shapes import ShapeHistogram

LIMITS = {"kv_groups": [{"block_size": 16}], "max_num_seqs": 16, "max_num_batched_tokens": 256, "max_model_len": 512}
GAUDI = {"profile": "gaudi", "num_blocks": 200, **LIMITS}
FRAGMENTED = GAUDI | {"contiguous_pa": True, "num_blocks": 50}  # It preempts, too.
MISSING = {"profile": "gaudi", "num_blocks": 2000, "max_model_len": 8192}
CUDA = {"num_blocks": 200, **LIMITS}
PREFILL, DECODE = "prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes"
TWO_LISTS = CUDA | {"profile": "cuda-v2", PREFILL: [1, 2, 4, 8, 16, 32, 48, 64], DECODE: [1, 2, 4, 8, 16]}


def trace(num_requests=200, seed=0):
    """In bursts, so that prompts meet in a step."""
    rng = random.Random(seed)
    return [
        TraceRequest(index // 3 * 0.12, min(3 + int(rng.lognormvariate(4, 0.8)), 450), rng.randint(2, 20))
        for index in range(num_requests)
    ]


def long_prompts():
    """Under MISSING, some of their chunks have no bucket."""
    rng = random.Random(0)
    return [TraceRequest(index // 4 * 0.5, int(7600 * rng.random() ** 2) + 2, 5) for index in range(600)]


def write_json(path, *values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def write_trace(path, requests):
    rows = ({"timestamp": at, "prompt_tokens": size, "completion_tokens": output} for at, size, output, *_ in requests)
    return write_json(path, *rows)


def write_recording(path, settings, requests):
    config = Config(**settings)
    return write_json(path, {"version": 1, "config": config.to_dict()}, *Simulator(config, requests).steps())


def histogram_of(path):
    fitted, unseen = play(read_inputs([str(path)], {}), {})
    fitted.merge(unseen)
    return fitted


def flat_step(tokens, uniform, reason=None):
    need = 1, tokens, 0
    counts = Counts((tokens, 0, 0), (0, 0, 0), (0,) * len(AscendLayout.causes), (), AscendLayout.causes)
    return StepStats(counts, [PassStats("NONE" if reason else "FULL", reason, 1, tokens, need, need, uniform)], 0, list)


def flat_load(config, needs):
    """`needs` maps (tokens, whether a uniform decode) to a number of steps."""
    histogram = ShapeHistogram(config)
    for (tokens, uniform), count in needs.items():
        for _ in range(count):
            histogram.add(flat_step(tokens, uniform))
    return histogram


def run(*arguments, **variables):
    return CliRunner().invoke(app, ["tune", *map(str, arguments)], env=variables, catch_exceptions=False)


def tuned(*arguments, **variables):
    result = run(*arguments, "--json", **variables)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)
