"""The worker's graphs. On a CPU, a stand-in records torch's operations and replays only those, as a graph would."""

import time

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import StepTimer
from tests.commands import eventually, total
from tests.paged.hard_run import TIGHT, hard_run
from tests.paged.reference import greedy, needs_transformers
from tests.paged.test_tiny_models import PROMPTS, paged, tiny

pytestmark = needs_transformers

# These wait for the device, or give a shape that depends on its values.
SYNCS = "_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"


def recording_capture(replays):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert operation.__name__.split(".")[0] not in SYNCS, operation
            result = operation(*args, **kwargs or {})
            if not operation.is_view:
                self.operations.append((operation, args, kwargs or {}, result))
            return result

    def capture(run):
        with Recorder() as recorder:
            recorder.operations = []
            output = run()

        def replay():
            replays.append(len(output))
            for operation, args, kwargs, result in recorder.operations:
                for kept, fresh in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if torch.is_tensor(kept) and kept.data_ptr() != fresh.data_ptr():
                        kept.copy_(fresh)

        return output, replay

    return capture


@pytest.mark.parametrize(
    "settings",
    [{}, {"null_block": None, "graph_mode": "FULL", "kv_groups": [{"block_size": 8, "kernel_block_size": 2}]}],
    ids=["default", "kernel blocks"],
)
def test_replayed_operations_give_the_tokens_of_transformers(settings):
    module, replays = tiny("llama"), []
    expected = greedy(module, PROMPTS, 8)
    outputs, seen = hard_run(
        paged(module), "embedded", TIGHT | settings, PROMPTS, 8, capture=recording_capture(replays)
    )
    assert outputs == expected
    assert seen >= {"chunked prefill", "preemption", "padding", "prefix hit"}
    assert len(set(replays)) > 2


def require_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch


def test_cuda_graphs_give_the_tokens_of_transformers_and_are_timed():
    require_gpu()
    module = tiny("llama")
    expected = greedy(module, PROMPTS, 8)
    with local_sidecar() as sidecar:
        assert hard_run(paged(module.cuda()), sidecar.target, TIGHT, PROMPTS, 8)[0] == expected
        eventually(lambda: total(sidecar, "step_times", "timed") >= total(sidecar, "steps") - 1 > 0)


def test_the_timer_agrees_with_a_synchronised_one():
    torch = require_gpu()
    timer, matrix, synchronised = StepTimer("cuda"), torch.rand(8192, 8192, device="cuda"), []
    for number in range(10):
        torch.cuda.synchronize()
        started = time.perf_counter()
        timer.start()
        torch.linalg.matrix_power(matrix, 8)
        timer.stop(number)
        torch.cuda.synchronize()
        synchronised.append(time.perf_counter() - started)
    assert [each.seconds for each in timer.finished()][1:] == pytest.approx(synchronised[1:], rel=0.03)
