"""How the plugin gets between vLLM's executors and their workers."""

import os
import sys
from types import SimpleNamespace

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.vllm.observe.observer import Observer
from slotwise.vllm.plugin import register
from tests.cases import config, new
from tests.observe.engines import settled, worker
from tests.scheduler_outputs import scheduler_output


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    class WorkerWrapperBase:
        def init_worker(self):
            pass

        def execute_model(self, scheduler_output):
            if scheduler_output.num_scheduled_tokens:
                self.worker.model_runner._determine_batch_execution_and_padding("PIECEWISE", self.worker.size)

        def shutdown(self):
            pass

    modules = SimpleNamespace(
        WorkerWrapperBase=WorkerWrapperBase,
        envs=SimpleNamespace(),
        ray_env=SimpleNamespace(DEFAULT_ENV_VAR_PREFIXES={"VLLM_"}),
    )
    for name in ("vllm", "vllm.ray", "vllm.v1.worker.worker_base"):
        monkeypatch.setitem(sys.modules, name, modules)
    monkeypatch.setenv("SLOTWISE_OBSERVE", f"unix://{tmp_path}/s")
    return modules


def test_a_model_that_is_swapped_in_is_observed_with_its_own_config(vllm, monkeypatch):
    small, large = (worker(config(num_blocks=size, capture_sizes=[size])) for size in (4, 8))
    method = small.model_runner._determine_batch_execution_and_padding
    with local_sidecar() as sidecar:
        monkeypatch.setenv("SLOTWISE_OBSERVE", sidecar.target)
        register()
        wrapper = vllm.WorkerWrapperBase()
        wrapper.worker = SimpleNamespace()
        for turn, (model, size) in enumerate([(small, 4), (large, 8), (small, 4)], 1):
            vars(wrapper.worker).update(vars(model), size=size)
            wrapper.execute_model(scheduler_output({"requests": [new("a", 3, 0, 3, [size - 1])]}))
            wrapper.execute_model(scheduler_output({"requests": [], "finished": ["a"]}))
            samples = settled(sidecar, 2 * turn)
        wrapper.shutdown()
    assert (samples["slotwise_observed_steps_total", "counted"], samples["slotwise_observed_mismatches_total",]) == (
        6,
        0,
    )
    assert samples["slotwise_padding_tokens_total", "graph"] == 1 + 5 + 1
    watched = small.model_runner._determine_batch_execution_and_padding
    assert (watched.__wrapped__, len(watched.slotwise_watchers)) == (method, 1)


def test_engines_that_ray_starts_get_the_variable(vllm, caplog):
    register()
    assert "SLOTWISE_OBSERVE".startswith(tuple(vllm.ray_env.DEFAULT_ENV_VAR_PREFIXES))
    assert "Ray" not in caplog.text


def test_it_says_that_rays_older_executor_passes_it_by(vllm, caplog):
    vllm.envs.VLLM_USE_RAY_V2_EXECUTOR_BACKEND = False
    register()
    assert "no step of Ray's older executor" in caplog.text


def test_a_forked_child_leaves_its_parents_reporter_alone(monkeypatch, tmp_path):
    observer = Observer(f"unix://{tmp_path}/s", worker(config()))
    session = observer._session
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        session.stop(wait=True)
    assert not session._reporter._stopping.is_set()
    observer.close()
    assert session._reporter._stopping.is_set()


def test_the_start_up_line_comes_when_a_worker_starts_since_logging_may_be_set_up_after_the_plugin(vllm, caplog):
    register()
    register()
    caplog.set_level("INFO")
    vllm.WorkerWrapperBase().init_worker()
    assert caplog.text.count("Slotwise is loaded") == 1


def test_a_release_without_rays_list_is_still_observed(vllm, caplog):
    del vllm.ray_env.DEFAULT_ENV_VAR_PREFIXES
    register()
    assert vllm.WorkerWrapperBase.execute_model.is_observed
    assert ("workers that Ray starts" in caplog.text, "not observing" in caplog.text) == (True, False)
