"""The benchmark's peers do the work that was recorded from vLLM."""

import math
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.benchmarks.peer.host import HAS_V1_RUNNER
from tests.benchmarks.peer.outputs import scheduler_outputs, stream_config, stream_records

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")

VECTORS = Path(__file__).parents[2] / "vectors" / "vllm"
STREAM = VECTORS / "stream_preempt.jsonl.gz"
needs_v1 = pytest.mark.skipif(not HAS_V1_RUNNER, reason="vLLM dropped its V1 runner in 0.34")
each_runner = pytest.mark.parametrize("v2", [pytest.param(False, marks=needs_v1), True])


def make_host(v2, split=True, stream=STREAM):
    # It imports torch, which may be missing too.
    from tests.benchmarks.peer.runners import V1Host, V2Host

    return (V2Host if v2 else V1Host)(stream_config(stream), split)


def replay(host, v2):
    """Steps through the stream, and yields what was recorded for each step that ran tokens."""
    for output, record in zip(scheduler_outputs(STREAM, v2), stream_records(STREAM), strict=True):
        host.step(output)
        if "expect" in record:
            yield record["expect"]


@needs_v1
@pytest.mark.parametrize("split", [False, True])
def test_v1_gives_the_recorded_order_graph_and_discards_before_and_after_a_reset(split):
    host = make_host(v2=False, split=split)
    for _ in range(2):
        for expect in replay(host, v2=False):
            assert (host.order, host.graph) == (expect["order"], expect["graph"])
            discard = host.runner.discard_request_mask.np
            assert {req_id for row, req_id in enumerate(host.order) if discard[row]} == set(expect["discard"])
        host.reset()
        assert not host.runner.requests


@pytest.mark.parametrize("split", [False, True])
def test_v2_gives_the_recorded_order_and_padding_before_and_after_a_reset(split):
    host = make_host(v2=True, split=split)
    for _ in range(2):
        for expect in replay(host, v2=True):
            assert (host.order, host.graph[1]) == (expect["order_v2"], expect["graph"][1])
        host.reset()
        assert not host.runner.req_states.num_reqs


@each_runner
def test_only_a_split_host_gives_the_replaced_part(v2):
    total, replaced = make_host(v2).step(scheduler_outputs(STREAM, v2)[0])
    assert 0 < replaced < total
    total, replaced = make_host(v2, split=False).step(scheduler_outputs(STREAM, v2)[0])
    assert total > 0
    assert math.isnan(replaced)


@pytest.mark.parametrize("name", ["async_spec", "hybrid"])
def test_a_stream_that_the_hosts_would_run_wrongly_is_refused(name):
    with pytest.raises(ValueError, match="one full-attention KV group"):
        make_host(v2=True, stream=VECTORS / f"stream_{name}.jsonl.gz")
