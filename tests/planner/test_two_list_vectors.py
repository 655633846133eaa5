"""The planner against outputs of vLLM 0.36's own code, whose graphs have two lists of sizes."""

import gzip
import json

import pytest

from slotwise.client import Config, Step, Verifier, agree, connect, verify
from tests.cases import step
from tests.planner.test_vllm_vectors import graph_of, requests_of
from tests.streams import VECTORS
from tests.vector_files import each_case

each_graph_case = each_case("vllm/graph_two_lists")


def config_of(case):
    return Config(profile="cuda-v2", **case["config"] | {"num_blocks": 10_000, "max_model_len": 4096})


def requests_for(load):
    num_reqs, num_tokens, uniform_decode = load
    query_len = num_tokens // num_reqs
    return requests_of([(1, 1, query_len, query_len - 1)] * num_reqs if uniform_decode else [(4000, 0, num_tokens, 0)])


def planned_shape(config, load, **fields):
    requests = requests_for(load)
    plan = connect("embedded", config).plan(step(*requests, **fields))
    verify(config, requests, plan)
    return graph_of(plan.batches[0])


@each_graph_case
def test_the_lists_resolve_as_in_vllm(case):
    config, expected = config_of(case), case["resolved"]
    if config.graph_mode == "NONE":
        # Without graphs, vLLM keeps the two lists as they were given and never reads them. Slotwise empties them.
        expected = dict.fromkeys(expected, expected["cudagraph_capture_sizes"])
    assert {name: list(getattr(config, name.removeprefix("cudagraph_"))) for name in expected} == expected


@each_graph_case
def test_each_load_runs_in_vllms_graph(case):
    config = config_of(case)
    for load, shape in case["queries"]:
        assert planned_shape(config, load) == shape, load


@each_graph_case
def test_data_parallel_ranks_agree_as_in_vllm(case):
    config = config_of(case)
    planner = connect("embedded", config)
    for loads, shapes in case["data_parallel"]:
        agreed = agree(config, [planner.dispatch(step(*requests_for(load))) for load in loads])
        found = [planned_shape(config, load, agreed=vars(each)) for load, each in zip(loads, agreed, strict=True)]
        assert found == shapes, loads


def check_stream(name, target):
    with gzip.open(VECTORS / f"stream_two_lists_{name}.jsonl.gz", "rt") as file:
        header, *records = map(json.loads, file)
    config = Config(profile="cuda-v2", **header["config"])
    verifier, num_compared = Verifier(config), 0
    with connect(target, config, fallback=False) as planner:
        for number, record in enumerate(records):
            plan = planner.plan(Step.from_dict(record["step"]))
            verifier.check(record["step"], plan)
            assert plan.req_ids == record["order"], number
            for batch in plan.batches:
                assert graph_of(batch) == record["shape"], number
                starts = batch.query_start_loc[: len(plan.req_ids)]
                assert batch.positions[starts].tolist() == record["context_lens"], number
                num_compared += 1
    assert num_compared == header["stats"]["steps"] > 300


@pytest.mark.parametrize("name", ["drafts", "chunked"])
def test_a_stream_gives_the_runners_order_and_shape(name):
    check_stream(name, "embedded")


def test_a_stream_gives_them_over_every_transport(target):
    check_stream("async_hybrid", target)
