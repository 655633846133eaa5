"""The counts that are reported under vLLM's own AsyncScheduler with drafts, beside the true ones."""

from collections import deque
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from slotwise.vllm.observe import observer as observing
from tests.benchmarks.peer.host import HAS_V1_RUNNER
from tests.vllm_host.scheduler import FULL, MAMBA, WINDOW, SchedulerDriver, Setup

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")
NUM_STEPS = 500


@pytest.fixture
def reports(monkeypatch):
    """What would go to the sidecar. tests/observe/test_async_drafts.py follows reports from there on."""
    kept = []
    reporter = SimpleNamespace(is_away=False, broken_epoch=-1, add=kept.append, stop=lambda wait: None)
    monkeypatch.setattr(observing, "Reporter", lambda *_: reporter)
    return kept


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW, MAMBA)], ids=["full", "hybrid"])
@pytest.mark.parametrize("depth", [2] if HAS_V1_RUNNER else [2, 3, 4])
def test_every_count_is_the_true_one(reports, tmp_path, depth, groups):
    driver = SchedulerDriver(Setup(groups, num_spec_tokens=3, depth=depth, num_blocks=45 * len(groups), seed=depth))
    runner = SimpleNamespace(kv_cache_config=driver.kv_cache_config, cudagraph_manager=None, prepare_inputs=repr)
    worker = SimpleNamespace(vllm_config=driver.vllm_config, model_runner=runner, rank=0, execute_model=lambda _: None)
    worker.sample_tokens = lambda output: SimpleNamespace(get_output=lambda: output)
    observer, pending, expected = observing.Observer(f"unix://{tmp_path}/s", worker), deque(), []
    for step in driver.steps(NUM_STEPS):
        output, cached = step.output, step.output.scheduled_cached_reqs
        outputs = {new.req_id: len(new.prefill_token_ids) - new.prompt_len for new in output.scheduled_new_reqs}
        for req_id, count in zip(cached.req_ids, cached.num_output_tokens, strict=True):
            outputs[req_id] = count - step.num_rejected_tokens[req_id]
        expected.append(
            [counts[each] for counts in (outputs, step.context_lens) for each in output.num_scheduled_tokens]
        )
        observer.before_step(output)
        worker.execute_model(output)
        pending.append(worker.sample_tokens(driver._in_flight[-1][1]))
        if len(pending) == depth:
            pending.popleft().get_output()
    for result in pending:
        result.get_output()
    observer.close()
    assert len(reports) == NUM_STEPS
    for report, counts in zip(reports, expected, strict=True):
        assert np.frombuffer(report.int32s, "<i4")[: len(counts)].tolist() == counts, f"step {report.note.number}"
    assert min(driver.seen[name] for name in ("late_rejections", "resumptions", "aborts")) > 0
    assert (driver.seen["rejections_of_two_steps"] > 0) == (depth > 2)
