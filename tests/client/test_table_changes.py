"""Torch buffers write only what has changed in a block table, and still hold the whole table."""

import random
from itertools import islice

import pytest

from tests.cases import config, embedded, known, new, step

torch = pytest.importorskip("torch")

from slotwise.client import connect  # noqa: E402
from slotwise.client.buffers import TorchBuffers  # noqa: E402

SENTINEL = -77
MAX_MODEL_LEN = 64
GROUPS = [
    {"block_size": 4},
    {"block_size": 4, "sliding_window": 6},
    {"block_size": 2, "attention_chunk_size": 8},
    {"block_size": 8, "kernel_block_size": 2},
    {"block_size": 4, "kernel_block_size": 2, "sliding_window": 9},
    {"block_size": 4, "kernel_block_size": 1, "attention_chunk_size": 10},
]


class RandomWorker:
    """Schedules at random, and keeps each request's tables in plain lists."""

    def __init__(self, settings, rng):
        self.config, self.rng, self.planner = settings, rng, connect("embedded", settings)
        self.blocks = iter(rng.sample(range(1, settings.num_blocks), settings.num_blocks - 1))
        self.tables, self.contexts, self.ends = {}, {}, {}

    def plan(self):
        finished = [req_id for req_id in self.tables if self.rng.random() < 0.05]
        for req_id in finished:
            del self.tables[req_id]
        listed = self.rng.sample("abcdef", self.rng.choice([1, 3, 5, 6, 6, 6]))
        (batch,) = self.planner.plan(step(*map(self.schedule, listed), finished=finished)).batches
        return batch

    def schedule(self, req_id):
        rng, scheduled = self.rng, self.rng.choice([1, 1, 1, 2, 7])
        # A preempted request comes back with other blocks, and often with just as many.
        replaces = req_id not in self.tables or rng.random() < 0.1
        if replaces:
            self.tables[req_id] = [[] for _ in GROUPS]
        context = self.ends.get(req_id, 0)
        if rng.random() < 0.15 or context + scheduled > MAX_MODEL_LEN:  # The count falls when a load of KV fails.
            context = rng.randint(0, min(context, MAX_MODEL_LEN - scheduled))
        self.contexts[req_id], self.ends[req_id] = context, context + scheduled
        added = []
        for group, table in zip(self.config.kv_groups, self.tables[req_id], strict=True):
            added.append(list(islice(self.blocks, max(-(-self.ends[req_id] // group.block_size) - len(table), 0))))
            table += added[-1]
        return new(req_id, 9, context, scheduled, *added) if replaces else known(req_id, context, scheduled, *added)

    def expected_table(self, index, req_ids, num_rows, width):
        group, rows = self.config.kv_groups[index], [[] for _ in range(num_rows)]
        factor, pad = group.kernel_blocks_per_block, -1 if self.config.null_block is None else 0
        for row, req_id in zip(rows, req_ids, strict=False):
            context, oldest_seen = self.contexts[req_id], 0
            if group.sliding_window:
                oldest_seen = context - group.sliding_window + 1
            if group.attention_chunk_size:
                oldest_seen = context // group.attention_chunk_size * group.attention_chunk_size
            for column, block in enumerate(self.tables[req_id][index]):
                is_seen = (column + 1) * group.block_size > oldest_seen
                row += [block * factor + part if is_seen else pad for part in range(factor)]
        return [row + [pad] * (width - len(row)) for row in rows]


@pytest.mark.parametrize("num_planners", [1, 2])
@pytest.mark.parametrize("null_block", [0, None])
@pytest.mark.parametrize("order", ["four_region", "sorted", "none"])
def test_the_loaded_table_is_always_a_plain_models(order, null_block, num_planners):
    rng = random.Random(f"{order} {null_block} {num_planners}")
    settings = config(
        kv_groups=GROUPS, num_blocks=30_000, max_model_len=MAX_MODEL_LEN, order=order, null_block=null_block
    )
    workers, buffers = [RandomWorker(settings, rng) for _ in range(num_planners)], TorchBuffers(settings)
    for number in range(200):
        worker = rng.choice(workers)
        batch = worker.plan()
        if rng.random() < 0.1:  # A worker need not load every step.
            continue
        for group, table in enumerate(buffers.load(batch).block_table):
            expected = worker.expected_table(group, batch.req_ids, batch.num_reqs_after_padding, table.shape[1])
            assert table.tolist() == expected, f"step {number}, group {group}"


def test_two_planners_with_the_same_history_do_not_share_rows():
    planners = {block: embedded() for block in (3, 5)}
    buffers = TorchBuffers(config())
    for block, planner in planners.items():
        (batch,) = planner.plan(step(new("a", 1, 0, 1, [block]))).batches
        assert buffers.load(batch).block_table[0][0, 0] == block


def written_by(*requests, **group):
    """The entries that a step writes, by (row, column), after one in which a and b were decodes of two blocks."""
    planner = embedded(kv_groups=[{"block_size": 4} | group], graph_mode="NONE")
    buffers = TorchBuffers(planner.config)
    (first,) = planner.plan(step(new("a", 1, 6, 1, [1, 2]), new("b", 1, 6, 1, [3, 4]))).batches
    (table,) = buffers.load(first).block_table
    table.numpy().fill(SENTINEL)  # Torch would count this as an edit.
    buffers.load(planner.plan(step(*requests)).batches[0])
    return {(row, column): table[row, column].item() for row, column in (table != SENTINEL).nonzero().tolist()}


def test_a_step_without_new_blocks_writes_nothing():
    assert written_by(known("a", 7, 1), known("b", 7, 1)) == {}


def test_a_new_block_writes_only_its_column():
    assert written_by(known("a", 7, 1), known("b", 8, 1, [9])) == {(1, 2): 9}


def test_a_new_block_writes_only_its_kernel_blocks():
    assert written_by(known("a", 7, 1), known("b", 8, 1, [9]), kernel_block_size=2) == {(1, 4): 18, (1, 5): 19}


@pytest.mark.parametrize("group", [{"sliding_window": 4}, {"attention_chunk_size": 7}], ids=str)
def test_a_block_that_falls_out_of_sight_writes_only_its_column(group):
    assert written_by(known("a", 6, 1), known("b", 7, 1), **group) == {(1, 0): 0}


def test_a_resumed_request_writes_only_its_row():
    assert written_by(known("a", 7, 1), new("b", 1, 2, 1, [9])) == {(1, 0): 9, (1, 1): 0}


def test_a_request_that_leaves_clears_only_the_columns_that_it_had():
    assert written_by(known("a", 7, 1)) == {(1, 0): 0, (1, 1): 0}


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_table_that_the_worker_has_edited_is_written_again_whole(monkeypatch, is_inference, has_device):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: has_device)
    with torch.inference_mode(is_inference):
        planner, buffers = connect("embedded", config()), TorchBuffers(config(), pin_memory=False)
        buffers.load(planner.plan(step(new("a", 5, 0, 5, [3, 7]))).batches[0]).block_table[0].add_(100)
        (batch,) = planner.plan(step(known("a", 5, 1))).batches
        assert buffers.load(batch).block_table[0].tolist() == batch.block_table[0].tolist()
