"""`to_step` on vLLM's own classes. The other tests of it use stand-ins, so that they run without vLLM."""

from importlib.util import find_spec

import pytest

from slotwise.client import connect
from slotwise.vllm import to_step
from tests.benchmarks.peer.test_peer import needs_v1
from tests.streams import STREAMS, load_stream, stream_path


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
@pytest.mark.parametrize(("profile", "order"), [pytest.param("cuda", "order", marks=needs_v1), ("cuda-v2", "order_v2")])
@pytest.mark.parametrize("name", [name for name in STREAMS if stream_path(name)])
def test_real_outputs_give_the_recorded_order(name, profile, order):
    from tests.benchmarks.peer.outputs import scheduler_outputs

    config, steps = load_stream(name, profile=profile)
    planner = connect("embedded", config)
    for output, (fields, record) in zip(scheduler_outputs(stream_path(name), profile == "cuda-v2"), steps, strict=True):
        rejected = {
            each["id"]: each["num_rejected_tokens"] for each in fields["requests"] if "num_rejected_tokens" in each
        }
        assert planner.plan(to_step(output, rejected)).req_ids == record.get("expect", {order: []})[order]
