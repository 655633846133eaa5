"""The planner against outputs of vLLM's own code."""

import json
import zlib
from itertools import count, islice

import numpy as np
import pytest

from slotwise.client import Config, Step, Verifier, agree, connect, dispatch, verify
from tests.cases import new, step, swapped
from tests.streams import STREAMS, VECTORS, load_stream, stream_path

# Here the V1 runner replays its decode graph although a request has no context. Slotwise never does.
PROMPT_TAKEN_FOR_A_DECODE = {"chat": {682, 756, 1045}, "spec": {247, 587}}


def cases(name):
    loaded = json.loads((VECTORS / f"{name}.json").read_text())["cases"]
    return pytest.mark.parametrize("case", loaded, ids=[case["name"] for case in loaded])


def graph_config(case, profile):
    settings = dict(case["config"])
    settings["graph_mode"] = settings.pop("mode")
    settings["capture_sizes"] = settings.pop("cudagraph_capture_sizes")
    return Config(profile=profile, num_blocks=100_000, max_model_len=16384, **settings)


def graph_of(batch):
    padded_reqs = batch.num_reqs_after_padding if batch.graph_mode == "FULL" else None
    return [batch.graph_mode, batch.num_tokens_after_padding, padded_reqs]


def requests_of(rows):
    """Rows of (prompt, computed, scheduled, drafts), with blocks of 16."""
    blocks = count(1)
    return [
        new(str(row), prompt, computed, scheduled, list(islice(blocks, (computed + scheduled) // 16 + 1)), draft=drafts)
        for row, (prompt, computed, scheduled, drafts) in enumerate(rows)
    ]


def load_of(query, all_decode=True):
    """Requests with the query's totals."""
    lengths = [query["max_query_len"]] + [1] * (query["num_reqs"] - 1)
    spare = query["num_tokens"] - sum(lengths)
    for row in range(len(lengths)):
        extra = min(spare, query["max_query_len"] - lengths[row])
        lengths[row] += extra
        spare -= extra
    assert sum(lengths) == query["num_tokens"]
    return requests_of([(1, 1 if all_decode else 0, length, 0) for length in lengths])


@cases("reorder")
def test_reorder(case):
    requests = requests_of(zip(case["prompt_len"], case["computed"], case["scheduled"], case["drafts"], strict=True))
    for order in ("three_region", "four_region", "sorted"):
        config = Config(
            num_blocks=100_000,
            max_num_batched_tokens=2**17,
            max_model_len=8192,
            order=order,
            decode_threshold=case["threshold"],
            num_spec_tokens=case["decode_query_len"] - 1,
        )
        plan = connect("embedded", config).plan(step(*requests))
        verify(config, requests, plan)
        rows = [int(req_id) for req_id in plan.req_ids]
        assert swapped(range(len(rows)), plan.swaps) == rows
        if order == "sorted":
            assert rows == case["v2_order"]
        else:
            assert rows == case[order]["order"]
            assert plan.swaps.tolist() == case[order]["swaps"]
            assert plan.region_sizes.tolist() == list(case[order]["counts"].values())


@cases("graph_dispatch")
@pytest.mark.parametrize(("profile", "runner"), [("cuda", "v1"), ("cuda-v2", "v2")])
def test_graph_dispatch(case, profile, runner):
    config = graph_config(case, profile)
    assert list(config.capture_sizes) == case["capture_sizes"]
    for query in case["queries"]:
        # V1 looks at the shape alone, so only V2 is given the rows without context that `all_decode` stands for.
        requests = load_of(query, query["all_decode"] or runner == "v1")
        plan = connect("embedded", config).plan(step(*requests))
        verify(config, requests, plan)
        mode, tokens, reqs = query[runner]
        assert graph_of(plan.batches[0]) == [mode, tokens, reqs if mode == "FULL" else None], query


@cases("graph_dispatch")
def test_v1_pads_to_exactly_the_sizes_that_it_captures(case):
    config = graph_config(case, "cuda")
    config = config.model_copy(update={"graph_mode": config.graph_mode.replace("DECODE_ONLY", "AND_PIECEWISE")})
    shapes = [dispatch(config, size) for size in {1, *(size + 1 for size in case["capture_sizes_v1"][:-1])}]
    sizes = sorted(shape.num_tokens_after_padding for shape in shapes if shape.graph_mode != "NONE")
    assert sizes == case["capture_sizes_v1"]


@cases("dp_padding")
def test_data_parallel_padding(case):
    config = graph_config(case, "cuda")
    planners = [connect("embedded", config) for _ in case["ranks"]]
    loads = [load_of(rank) for rank in case["ranks"]]
    proposals = [planner.dispatch(step(*load)) for planner, load in zip(planners, loads, strict=True)]
    for rank, planner, load, own, agreed in zip(
        case["ranks"], planners, loads, proposals, agree(config, proposals), strict=True
    ):
        assert [own.graph_mode, own.num_tokens_after_padding, own.num_reqs_after_padding] == rank["local"]
        plan = planner.plan(step(*load, agreed=vars(agreed)))
        verify(config, load, plan)
        assert graph_of(plan.batches[0]) == rank["final"]


def crc(values):
    return zlib.crc32(np.asarray(values, "<i8").tobytes())


def by_number(req_ids):
    return sorted(req_ids, key=lambda req_id: int(req_id[1:]))


def assert_same_tokens(batch, expect):
    """These do not depend on the row order."""
    spans = dict(zip(batch.req_ids, map(range, batch.query_start_loc, batch.query_start_loc[1:]), strict=False))
    tokens = [token for req_id in by_number(spans) for token in spans[req_id]]
    assert crc(batch.positions[tokens]) == expect["positions_crc"]
    assert [crc(slots[tokens]) for slots in batch.slot_mapping] == expect["slots_crc"]
    assert by_number(np.array(batch.req_ids)[batch.discard_mask].tolist()) == expect["discard"]


def planned_stream(name, target, **settings):
    if not stream_path(name):
        pytest.skip(f"stream_{name} is large and is kept in ../shared/vectors/vllm")
    config, steps = load_stream(name, **settings)
    verifier = Verifier(config)
    with connect(target, config, fallback=False) as planner, connect("embedded", config) as twin:
        for fields, record in steps:
            plan = planner.plan(Step.from_dict(fields))
            verifier.check(fields, plan)
            assert plan.to_dict() == twin.plan(Step.from_dict(fields)).to_dict()
            yield record, plan


@pytest.mark.parametrize("name", STREAMS)
def test_stream_matches_the_v1_runner_through_a_socket(name, sidecar):
    departures = set()
    for record, plan in planned_stream(name, sidecar.target):
        expect, (batch,) = record["expect"], plan.batches
        assert plan.req_ids == expect["order"]
        assert len(plan.swaps) == expect["swaps"]
        assert_same_tokens(batch, expect)
        assert crc(batch.logits_indices) == expect["logits_crc"]
        for field, values in expect.get("arrays", {}).items():
            found = np.asarray(getattr(batch, field))
            assert found[..., : np.shape(values)[-1]].tolist() == values, field
        if graph_of(batch) != expect["graph"]:
            departures.add(record["step"])
            assert plan.counts.to_dict()["tokens"]["prefill"] > 0
            assert (expect["graph"][0], graph_of(batch)) == ("FULL", ["PIECEWISE", expect["graph"][1], None])
    assert departures == PROMPT_TAKEN_FOR_A_DECODE.get(name, set())


@pytest.mark.parametrize("name", STREAMS)
def test_stream_matches_the_v2_order_through_a_socket(name, sidecar):
    for record, plan in planned_stream(name, sidecar.target, profile="cuda-v2"):
        assert plan.req_ids == record["expect"]["order_v2"]
        assert_same_tokens(plan.batches[0], record["expect"])
