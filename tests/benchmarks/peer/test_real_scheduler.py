"""Slotwise beside vLLM's own scheduler and the host code of its V2 runner, step by step. `-s` shows the counts."""

from collections import Counter
from functools import cache
from importlib.util import find_spec

import pytest

from slotwise.client import connect
from slotwise.vllm import to_step
from tests.benchmarks.peer.host import HAS_TWO_GRAPH_LISTS
from tests.vllm_host.scheduler import CHUNKED, FULL, MAMBA, WINDOW, SchedulerDriver, Setup, graphs
from tests.vllm_host.settings import planner_config

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")

STEPS = 400
SETUPS = {
    "plain": Setup(num_blocks=50),
    "async, by priority": Setup(depth=2, policy="priority", num_blocks=50),
    "drafts": Setup(num_spec_tokens=3, num_blocks=50),
    "async drafts, window": Setup((FULL, WINDOW), 3, depth=2),
    "async drafts, Mamba": Setup((FULL, MAMBA), 2, depth=2),
    "chunked, full graphs": Setup((FULL, CHUNKED), compilation=graphs("FULL")),
    "Mamba, decode graphs only": Setup((FULL, MAMBA), compilation=graphs("FULL_DECODE_ONLY")),
    "drafts, piecewise graphs": Setup((FULL, WINDOW), 2, compilation=graphs("PIECEWISE")),
    "async drafts, no graphs": Setup((FULL, WINDOW, MAMBA), 1, depth=2, compilation=graphs("NONE")),
    "one list": Setup(
        num_spec_tokens=2, num_blocks=50, compilation=graphs("FULL_AND_PIECEWISE", cudagraph_capture_sizes=[4, 10, 50])
    ),
    "async drafts up to the model's length": Setup(num_spec_tokens=3, depth=2, num_blocks=30, max_model_len=96),
}
if HAS_TWO_GRAPH_LISTS:
    SETUPS |= {
        "two lists": Setup((FULL, WINDOW), compilation=graphs("FULL_AND_PIECEWISE", [6, 20, 100], [1, 3, 5])),
        "two lists, async drafts, Mamba": Setup(
            (FULL, MAMBA), 3, depth=2, compilation=graphs("FULL_AND_PIECEWISE", [10, 30, 70], [2, 3])
        ),
        "two lists, full graphs": Setup((FULL, CHUNKED), 2, depth=2, compilation=graphs("FULL", [5, 14, 64], [2, 7])),
        "two lists, decode graphs only": Setup(
            num_spec_tokens=1, num_blocks=50, compilation=graphs("FULL_DECODE_ONLY", [64], [1, 4])
        ),
        "two lists, capped decodes": Setup(
            num_spec_tokens=3,
            depth=2,
            compilation=graphs("FULL_AND_PIECEWISE", [], [1, 2, 4, 8], max_decode_cudagraph_capture_tokens=20),
        ),
        "depth 3, window": Setup((FULL, WINDOW), depth=3),
        "depth 3, drafts": Setup(num_spec_tokens=3, depth=3, num_blocks=50),
        "depth 3, drafts, window, Mamba": Setup((FULL, WINDOW, MAMBA), 2, depth=3, num_blocks=120),
    }


@cache
def compare(name):
    """Fails at the first step that differs. Returns counts of what the steps held."""
    driver = SchedulerDriver(SETUPS[name])
    # It imports torch, which may be missing too.
    from tests.benchmarks.peer.runners import V2Host

    host, seen = V2Host.of_engine(driver.vllm_config, driver.kv_cache_config), Counter()
    planner = connect("embedded", planner_config(driver))
    for number, step in enumerate(driver.steps(STEPS)):
        plan = planner.plan(to_step(step.output, step.num_rejected_tokens))
        host.step(step.output)
        assert plan.req_ids == host.order, number
        if not host.order:
            continue
        (batch,), (mode, num_tokens, num_reqs) = plan.batches, host.graph
        ours = batch.graph_mode, batch.num_tokens_after_padding, batch.num_reqs_after_padding
        assert ours == (mode, num_tokens, num_reqs or len(host.order)), number
        first_positions = batch.positions[batch.query_start_loc[: len(host.order)]].tolist()
        assert first_positions == [step.context_lens[req_id] for req_id in host.order], number
        seen[mode] += 1
        seen["reordered"] += host.order != list(step.output.num_scheduled_tokens)
        seen["padded_tokens"] += num_tokens > step.output.total_num_scheduled_tokens
        seen["padded_requests"] += ours[2] > len(host.order)
    return seen + driver.seen


@pytest.mark.parametrize("name", SETUPS)
def test_order_padded_shape_and_graph_mode_equal_the_runners(name):
    setup, seen = SETUPS[name], compare(name)
    expected = {"preemptions", "resumptions", "prefix_hits", "aborts"}
    expected |= {f"null_blocks_{kind}" for group in setup.kv_groups for kind in group.keys() - {"block_size"}}
    if setup.num_spec_tokens:
        expected |= {*["drafts", "late_rejections", "rejections_of_two_steps"][: setup.depth]}
    assert expected <= seen.keys()


def test_the_comparison_is_long_and_meets_every_kind_of_padding():
    seen = sum(map(compare, SETUPS), Counter())
    print(dict(seen))
    assert seen["steps"] >= (5000 if HAS_TWO_GRAPH_LISTS else 3000)
    for kind in ("FULL", "PIECEWISE", "NONE", "reordered", "padded_tokens", "padded_requests"):
        assert seen[kind] >= 100, kind
