"""The observe plugin on vLLM's own GPU model runners, behind vLLM's own worker wrapper."""

from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.vllm.plugin import register
from tests.benchmarks.peer.outputs import scheduler_outputs, stream_config
from tests.benchmarks.peer.test_peer import STREAM, each_runner, make_host
from tests.observe.engines import settled

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")


@each_runner
def test_the_graphs_and_padding_counted_are_those_that_the_runner_chose(v2, monkeypatch):
    host = make_host(v2, split=False)
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from tests.benchmarks.peer.runners import kv_cache_config

    runner, outputs, passes, padding = host.runner, scheduler_outputs(STREAM, v2), Counter(), 0
    runner.kv_cache_config = kv_cache_config(stream_config(STREAM))
    for name in ("init_worker", "execute_model", "shutdown"):  # So that they are put back.
        monkeypatch.setattr(WorkerWrapperBase, name, getattr(WorkerWrapperBase, name))
    wrapper = WorkerWrapperBase()
    wrapper.mm_receiver_cache, wrapper.worker = (
        None,
        SimpleNamespace(
            model_runner=runner, vllm_config=runner.vllm_config, rank=0, execute_model=host.step, shutdown=lambda: None
        ),
    )
    with local_sidecar() as sidecar:
        monkeypatch.setenv("SLOTWISE_OBSERVE", sidecar.target)
        monkeypatch.setenv("SLOTWISE_OBSERVE_SAMPLE_EVERY", "0")  # The kernels that fill the arrays do not run here.
        register()
        register()  # vLLM may load a plugin twice.
        for output in outputs:
            wrapper.execute_model(output)
            if host.graph:
                passes[host.graph[0]] += 1
                padding += host.graph[1] - output.total_num_scheduled_tokens
        session = wrapper.slotwise_attached._observer._session
        assert (session._config.profile, session._probe._shapes.executed) == (
            "cuda-v2" if v2 else "cuda",
            [(*host.graph[:2], False)],
        )
        session._finish_step()
        samples = settled(sidecar, len(outputs))
        wrapper.shutdown()
    found = Counter()
    for (name, *labels), value in samples.items():
        if name == "slotwise_forward_passes_total":
            found[labels[0]] += value
    assert (found, samples["slotwise_padding_tokens_total", "graph"]) == (passes, padding)
    assert (samples["slotwise_observed_mismatches_total",], padding > 0) == (0, True)
