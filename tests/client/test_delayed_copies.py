"""A copy to a device reads its host buffer only when the device gets to it."""

import pickle
from types import SimpleNamespace

import pytest

from tests.cases import embedded, known, new, step

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from slotwise.client.buffers import TorchBuffers  # noqa: E402


class LazyDevice(TorchDispatchMode):
    """Stands in for an accelerator on the meta device. Its stream runs only as far as the host waits for."""

    def __init__(self):
        super().__init__()
        self.queued, self.done, self.is_capturing = [], [], False

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if getattr(result, "is_meta", False) and not self.is_capturing:
            self.queued += [each.numpy().tolist for each in arguments if getattr(each, "is_cpu", False)]
        return result

    def run(self, end=None):
        self.done += [work() for work in self.queued[len(self.done) : end]]
        return self.done

    def event(self):
        recorded = []
        return SimpleNamespace(
            record=lambda _: recorded.append(len(self.queued)), synchronize=lambda: self.run(recorded[-1])
        )


@pytest.fixture
def device(monkeypatch):
    device = LazyDevice()
    module = SimpleNamespace(
        Event=device.event, current_stream=lambda _: 0, is_current_stream_capturing=lambda: device.is_capturing
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    return device


def loads():
    planner = embedded(graph_mode="NONE")
    buffers = TorchBuffers(planner.config, pin_memory=False)
    steps = step(new("a", 2, 0, 2, [1])), step(known("a", 2, 1))
    return buffers, (buffers.load(planner.plan(each).batches[0]) for each in steps)


@pytest.mark.parametrize(
    ("copy", "expected"),
    [
        (lambda tensors: tensors.positions.to("meta", non_blocking=True), [0, 1]),
        (lambda tensors: tensors.slot_mapping[0][:1].view(1, 1).to("meta", non_blocking=True), [[4]]),
        (lambda tensors: torch.empty(2, device="meta").copy_(tensors.slot_mapping[0], non_blocking=True), [4, 5]),
    ],
)
def test_the_next_load_waits_for_the_copy_and_for_no_later_work(device, copy, expected):
    _, loaded = loads()
    first = next(loaded)
    with device:
        copy(first)
    device.queued.append(lambda: "the forward pass")
    assert next(loaded).positions.data_ptr() == first.positions.data_ptr()
    assert device.done == [expected]


@pytest.mark.parametrize(("is_told", "expected"), [(False, [[0, 1], "sampling"]), (True, [[0, 1]])])
def test_a_copy_inside_a_graph_is_waited_for(device, is_told, expected):
    buffers, loaded = loads()
    positions, device.is_capturing = next(loaded).positions, True
    positions.to("meta", non_blocking=True)
    device.is_capturing = False
    device.queued.append(positions.numpy().tolist)  # The replay.
    if is_told:
        buffers.record_use("meta")
    device.queued.append(lambda: "sampling")
    next(loaded)
    assert device.done == expected


def test_what_is_made_from_a_buffer_is_a_plain_tensor(device):
    positions = next(loads()[1]).positions
    made = positions + 1, positions.to("meta"), torch.arange(4)[positions], pickle.loads(pickle.dumps(positions))
    assert {type(each) for each in made} == {torch.Tensor}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_copy_behind_slow_work_gets_its_own_batch():
    planner = embedded(graph_mode="NONE")
    buffers = TorchBuffers(planner.config)
    first = buffers.load(planner.plan(step(new("a", 2, 0, 2, [1]))).batches[0])
    torch.cuda._sleep(10**9)
    copied = first.positions.to("cuda", non_blocking=True)
    buffers.load(planner.plan(step(known("a", 2, 1))).batches[0])
    assert copied.tolist() == [0, 1]
