"""Torch buffers, and tensors as input."""

import numpy as np
import pytest

from slotwise.client import ConfigError, StalePlanError, Step, StepError, connect
from slotwise.planner.requests.block_table import DenseTable
from tests.cases import config, embedded, known, new, step
from tests.streams import load_stream

torch = pytest.importorskip("torch")

from slotwise.client.buffers import TorchBuffers  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def named(tensors):
    for name, value in tensors._asdict().items():
        for group, tensor in enumerate(value) if isinstance(value, tuple) else [(None, value)]:
            yield name, group, tensor


@pytest.mark.parametrize("name", ["async_spec", "hybrid"])
def test_tensors_hold_each_plan_at_addresses_that_never_change(target, name):
    settings, steps = load_stream(name)
    buffers, addresses = TorchBuffers(settings), {}
    with connect(target, settings, fallback=False) as planner:
        for fields, _ in steps:
            (batch,) = planner.plan(Step.from_dict(fields)).batches
            for field, group, tensor in named(buffers.load(batch)):
                array = getattr(batch, field) if group is None else getattr(batch, field)[group]
                assert tensor.numpy().dtype == array.dtype
                assert np.array_equal(tensor.numpy(), array), field
                address = tensor.untyped_storage().data_ptr() + tensor.storage_offset()
                assert addresses.setdefault((field, group), address) == address


def test_a_view_kept_from_a_larger_batch_shows_padding_not_stale_values():
    planner = embedded(graph_mode="NONE")
    buffers = TorchBuffers(planner.config)
    kept = buffers.load(planner.plan(step(new("a", 1, 1, 1, [1]), new("b", 3, 1, 2, [2]))).batches[0])
    buffers.load(planner.plan(step(known("a", 2, 1))).batches[0])
    assert (kept.slot_mapping[0].tolist(), kept.positions.tolist()) == ([6, -1, -1], [2, 0, 0])
    assert (kept.query_start_loc.tolist(), kept.seq_lens.tolist()) == ([0, 1, 1], [3, 0])
    assert kept.block_table[0][:, 0].tolist() == [1, 0]


def test_a_stale_batch_or_another_config_is_refused():
    planner = embedded()
    (batch,) = planner.plan(step(new("a", 1, 0, 1, [1]))).batches
    with pytest.raises(ConfigError):
        TorchBuffers(config(max_num_seqs=2)).load(batch)
    planner.plan(step())
    with pytest.raises(StalePlanError):
        TorchBuffers(planner.config).load(batch)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_table_is_refused_if_another_thread_plans_while_it_is_made(monkeypatch, is_loaded):
    planner, update = embedded(), DenseTable.update
    (batch,) = planner.plan(step(new("a", 1, 0, 1, [1]))).batches

    def overtaken(*arguments):
        planner.plan(step(new("b", 1, 0, 1, [2])))
        update(*arguments)

    monkeypatch.setattr(DenseTable, "update", overtaken)
    with pytest.raises(StalePlanError):
        TorchBuffers(planner.config).load(batch) if is_loaded else batch.block_table


def test_cpu_tensors_are_columns():
    columns = Step(["a"], torch.tensor([0]), [torch.tensor(2)], num_prompt_tokens=[2], block_ids=torch.tensor([[[3]]]))
    assert embedded().plan(columns).batches[0].slot_mapping.tolist() == [[12, 13]]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_device_tensors_are_refused_wherever_they_stand(device):
    def on_device(values):
        return torch.tensor(values, device=device)

    for field, column in [
        ("num_rejected_tokens", on_device([1])),
        ("num_rejected_tokens", [on_device(1)]),
        ("block_ids", on_device([[[3]]])),
        ("block_ids", [on_device([[3]])]),
        ("new_block_ids", [[on_device([3])]]),
        ("new_block_ids", [[[on_device(3)]]]),
    ]:
        with pytest.raises(StepError, match=f"{field}: is a tensor on device {device}"):
            Step(["a"], [0], [1], **{field: column})


def test_buffers_stay_on_the_host_under_another_default_device_and_are_pinned_with_a_gpu():
    planner = embedded()
    with torch.device("meta"):
        buffers = TorchBuffers(planner.config)
    tensors = buffers.load(planner.plan(step(new("a", 1, 0, 1, [1]))).batches[0])
    assert tensors.positions.device.type == "cpu"
    assert tensors.positions.is_pinned() == torch.cuda.is_available()
