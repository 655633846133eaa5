"""Blocks that several requests hold."""

import pytest

from slotwise.client import Config, Step, StepError, Verifier, connect
from tests.cases import known, new, step
from tests.padded.cases import gaudi, planned
from tests.streams import load_stream, stream_path

WRITER, READER = new("writer", 6, 0, 6, [1, 2]), new("reader", 6, 4, 2, [1, 3])
UNGUARDED = [{"block_size": 4, "guarded": False}]  # For steps that the guard would refuse first.


def launches(config, *requests):
    return [(batch.phase, *batch.req_ids) for batch in planned(config, *requests).batches]


@pytest.mark.parametrize("grouping", ["greedy", "cheapest"])
def test_a_prefix_hit_runs_after_the_prefill_that_fills_it(grouping):
    decode = new("d", 1, 1, 1, [9])
    config = gaudi(prefill_grouping=grouping, max_prefill_batch_size=4)
    plan = planned(config, WRITER, READER, decode)
    assert plan.req_ids == ["d", "reader", "writer"]
    assert [batch.req_ids for batch in plan.batches] == [["writer"], ["reader"], ["d"]]


def test_cheapest_does_not_put_a_reader_in_its_writers_pass():
    budget = {"prefill_memory_budget": 2**40, "num_kv_heads": 1, "head_size": 1}
    config = gaudi(prefill_grouping="cheapest", max_prefill_batch_size=4, **budget)
    second = new("second", 6, 4, 2, [1, 4])
    assert launches(config, READER, WRITER, second) == [("prefill", "writer"), ("prefill", "reader", "second")]


def test_a_chain_of_hits_runs_in_order():
    chain = [new(str(link), 4 * link + 4, 4 * link, 4, list(range(link + 1))) for link in range(4)]
    assert launches(gaudi(), *reversed(chain)) == [("prefill", str(link)) for link in range(4)]


def test_a_decode_that_completes_a_prefills_context_runs_before_it():
    requests = READER, new("writer", 2, 3, 1, [1]), new("d", 1, 1, 1, [9])
    assert launches(gaudi(), *requests) == [("prefill", "writer"), ("prefill", "reader"), ("decode", "d")]


def test_a_write_behind_the_shared_part_of_a_block_changes_nothing():
    requests = new("reader", 9, 2, 1, [1]), new("d", 2, 3, 1, [1])
    assert launches(gaudi(kv_groups=UNGUARDED), *requests) == [("prefill", "reader"), ("decode", "d")]


def test_requests_that_wait_for_each_other_are_refused():
    with pytest.raises(
        StepError, match="request 'b': block_ids: its context in block 2 is written in this step by request 'a'"
    ):
        planned(gaudi(kv_groups=UNGUARDED), new("a", 8, 4, 4, [1, 2]), new("b", 8, 4, 4, [2, 1]))


@pytest.mark.parametrize("other", [new("b", 1, 4, 1, [3, 5]), new("b", 8, 4, 4, [3, 5])], ids=["decode", "prefill"])
def test_contiguous_attention_refuses_a_shared_block_and_nothing_changes(other):
    planner = connect("embedded", gaudi(contiguous_pa=True))
    planner.plan(step(new("a", 1, 3, 1, [3])))
    with pytest.raises(StepError, match="request 'b': block_ids: block 3 is also read by request 'a'"):
        planner.plan(step(known("a", 4, 1, [6]), other))
    assert planner.plan(step(known("a", 4, 1, [2]))).batches[0].block_groups.tolist() == [-1, -1, 0, 0, -1, -1, -1, -1]


def test_a_prefills_blocks_do_not_lengthen_a_contiguous_list():
    plan = planned(gaudi(contiguous_pa=True), new("d", 1, 1, 1, [2]), new("p", 3, 0, 3, [40]))
    assert plan.batches[-1].shape == (4, 1, 8)


@pytest.mark.parametrize(("name", "expected"), [("async_spec", 0), ("preempt", 0), ("chat", 3), ("wide", 22)])
def test_vllms_own_scheduler_makes_steps_that_row_order_would_get_wrong(name, expected):
    if not stream_path(name):
        pytest.skip("the large streams are kept in ../shared")
    flat, steps = load_stream(name)
    kept = flat.model_fields_set - {"capture_sizes", "order", "graph_mode", "null_block"}
    config = Config(profile="gaudi", **{key: getattr(flat, key) for key in kept})
    planner, verifier, num_reordered = connect("embedded", config), Verifier(config), 0
    for fields, _ in steps:
        plan = planner.plan(Step.from_dict(fields))
        verifier.check(fields, plan)
        launched = [req_id for batch in plan.batches if batch.phase == "prefill" for req_id in batch.req_ids]
        num_reordered += launched != plan.req_ids[plan.region_sizes[0] :]
    assert num_reordered == expected
