"""The replay simulator beside vLLM's own Scheduler, on the same requests and the same clock. `-s` shows the figures."""

from collections import deque
from importlib.util import find_spec

import pytest

from slotwise.analysis.files import read_lines
from slotwise.analysis.pace import DEFAULT_PACE
from slotwise.analysis.simulator import Simulator, size_to_trace
from slotwise.analysis.traces.reader import read_trace
from slotwise.vllm.adapter.drive import runner_output
from tests.benchmarks.peer.host import vllm_config
from tests.streams import SHARED
from tests.vllm_host.scheduler import build_scheduler, kv_cache_config

TRACE = SHARED / "traces" / "AzureLLMInferenceTrace_conv.csv"
pytestmark = [
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh"),
    pytest.mark.skipif(not TRACE.exists(), reason="the public traces are kept in ../shared/traces"),
]


def real_scheduler(config):
    """The scheduler, and the function that hashes a request's blocks for it."""
    others = {"prefix_caching": True, "async_scheduling": False, "async_scheduling_depth": None}
    engine = vllm_config(config.to_dict() | others)
    return build_scheduler(engine, kv_cache_config([{"block_size": config.kv_groups[0].block_size}], config.num_blocks))


def real_requests(trace, hasher):
    """Each prompt repeats a token of its own, since the trace tells of no shared prefix."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

    for index, each in enumerate(trace):
        params = SamplingParams(max_tokens=max(each.num_output_tokens, 1))
        prompt = [index] * each.num_prompt_tokens
        yield Request(f"r{index}", prompt, params, None, arrival_time=each.arrival_s, block_hasher=hasher)


def run_vllm(config, trace):
    """The rows of each step, and the number of preemptions."""
    scheduler, hasher = real_scheduler(config)
    requests = list(real_requests(trace, hasher))
    arriving, clock_s, rows = deque(requests), 0.0, []
    while arriving or scheduler.has_unfinished_requests():
        if not scheduler.has_unfinished_requests():
            clock_s = max(clock_s, arriving[0].arrival_time)
        while arriving and arriving[0].arrival_time <= clock_s:
            scheduler.add_request(arriving.popleft())
        output = scheduler.schedule()
        ids = list(output.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[req_id].is_prefill_chunk else [0] for req_id in ids]
        scheduler.update_from_output(output, runner_output(ids, sampled))
        rows.append(len(ids))
        clock_s += DEFAULT_PACE.seconds_of(output.total_num_scheduled_tokens)
    return rows, sum(request.num_preemptions for request in requests)


# With room to spare, arrivals decide nearly everything. Only a tight cache tries the rules.
@pytest.mark.parametrize("settings", [{}, {"num_blocks": 1200, "max_num_batched_tokens": 512}], ids=["roomy", "tight"])
def test_steps_and_rows_agree_with_vllm_within_5_percent(settings):
    trace = read_trace(read_lines(TRACE), limit=500).requests
    assert len(trace) == 500
    config = size_to_trace(settings, trace)
    simulator = Simulator(config, trace)
    ours = [len(step["requests"]) for step in simulator.steps()]
    theirs, preemptions = run_vllm(config, trace)

    for name, rows, count in ("simulator", ours, simulator.num_preemptions), ("vLLM", theirs, preemptions):
        print(f"{name}: {len(rows)} steps, {sum(rows) / len(rows):.3f} rows a step, {count} preemptions")
    assert len(ours) == pytest.approx(len(theirs), rel=0.05)
    assert sum(ours) / len(ours) == pytest.approx(sum(theirs) / len(theirs), rel=0.05)
    assert simulator.num_preemptions == pytest.approx(preemptions, rel=0.05)
    assert preemptions or not settings
