"""Faults that engines have shipped, each with the right result. Requests are (prompt, computed, scheduled)."""

import pytest

from slotwise.client import ConfigError, StepError, agree, connect, dispatch
from tests.cases import batch, config, embedded, known, new, step, swapped

both_runners = pytest.mark.parametrize("profile", ["cuda", "cuda-v2"])


def blocks(first, count):
    return list(range(first, first + count))


def test_a_one_token_first_chunk_is_a_prefill():
    result = batch(embedded(), new("A", 100, 0, 1, [1]), new("B", 10, 12, 1, blocks(2, 4)))
    assert (result["req_ids"], result["phases"]) == (["B", "A"], ["decode", "prefill"])
    assert result["graph_mode"] == "PIECEWISE"


@both_runners
def test_a_last_prompt_token_is_an_extend_that_may_use_the_decode_graph(profile):
    result = batch(embedded(profile=profile), new("A", 100, 99, 1, blocks(1, 25)))
    assert (result["phases"], result["graph_mode"]) == (["extend"], "FULL")


@both_runners
def test_a_prompt_as_long_as_a_speculative_step_is_a_prefill(profile):
    planner = embedded(profile=profile, num_spec_tokens=3)
    result = batch(planner, new("A", 4, 0, 4, [1]), new("B", 10, 12, 4, blocks(2, 4), draft=3))
    assert (result["req_ids"], result["phases"]) == (["B", "A"], ["decode", "prefill"])
    assert result["graph_mode"] == "PIECEWISE"


def test_replay_after_preemption_is_an_extend_that_samples_nothing():
    planner = embedded()
    batch(planner, new("A", 8, 0, 10, blocks(1, 5), output=12))
    replay = batch(planner, known("A", 10, 6))
    assert (replay["phases"], replay["discard_mask"]) == (["extend"], [True])
    assert replay["positions"][:6] == [10, 11, 12, 13, 14, 15]
    caught_up = batch(planner, known("A", 19, 1))
    assert (caught_up["phases"], caught_up["discard_mask"]) == (["decode"], [False])


@pytest.mark.parametrize("order", ["three_region", "four_region"])
def test_a_cycle_of_three_is_not_applied_backwards(order):
    rows = new("A", 8, 0, 8, [1, 2]), new("B", 4, 6, 1, [3, 4]), new("C", 20, 8, 8, blocks(5, 4))
    plan = embedded(order=order).plan(step(*rows))
    assert (plan.req_ids, plan.step_indices.tolist()) == (["B", "C", "A"], [1, 2, 0])
    assert plan.swaps.tolist() == [[1, 0], [1, 2]]
    assert swapped("ABC", plan.swaps) == ["B", "C", "A"]


def test_a_row_keeps_nothing_of_its_previous_occupant():
    planner = embedded()
    planner.plan(step(new("A", 13, 13, 1, [1, 2, 3, 4]), new("B", 5, 5, 1, [7, 8])))
    moved = planner.plan(step(known("B", 6, 1))).batches[0]
    assert moved.block_table[0][0, :4].tolist() == [7, 8, 0, 0]
    reused = planner.plan(step(new("C", 2, 0, 2, [9]), finished=["A"])).batches[0]
    assert reused.idx_mapping.tolist() == [0]
    assert reused.block_table[0][0, :4].tolist() == [9, 0, 0, 0]


def test_the_message_says_whether_to_append_or_replace():
    planner = embedded()
    batch(planner, new("A", 8, 0, 8, [3, 4]))
    assert batch(planner, known("A", 0, 8) | {"block_ids": [[9, 6]]})["slot_mapping"][0][0] == 36
    grown = planner.plan(step(known("A", 8, 1, [2]))).batches[0]
    assert grown.slot_mapping.tolist() == [[8]]
    assert grown.block_table[0][0, :4].tolist() == [9, 6, 2, 0]


def test_the_padded_tail_holds_nothing_from_a_larger_step():
    planner = embedded(capture_sizes=[4])
    first = batch(planner, *(new(req_id, 1, 1, 1, [block]) for block, req_id in enumerate("ABCD", 1)))
    assert first["slot_mapping"] == [[5, 9, 13, 17]]
    second = planner.plan(step(*(known(req_id, 2, 1) for req_id in "ABC"))).batches[0]
    assert second.slot_mapping.tolist() == [[6, 10, 14, -1]]
    assert second.positions.tolist() == [2, 2, 2, 0]
    assert (second.seq_lens.tolist(), second.query_start_loc.tolist()) == ([3, 3, 3, 0], [0, 1, 2, 3, 3])
    assert second.block_table[0][:, 0].tolist() == [1, 2, 3, 0]


def test_padding_never_names_a_live_slot_or_block():
    planner = embedded(num_blocks=20, null_block=None)
    last = planner.plan(step(new("A", 4, 1, 3, [19]))).batches[0]
    assert last.slot_mapping.tolist() == [[77, 78, 79, -1]]
    assert set(last.block_table[0][0, 1:].tolist()) == {-1}


def test_slots_are_computed_in_64_bits(target):
    large = {"num_blocks": 16_777_217, "kv_groups": [{"block_size": 128}]}
    with connect(target, config(**large), fallback=False) as planner:
        assert batch(planner, new("A", 1, 0, 1, [16_777_216]))["slot_mapping"] == [[2_147_483_648]]
    with pytest.raises(ConfigError, match=r"slot_dtype: slot 2147483775 .* overflows int32"):
        config(**large, slot_dtype="int32")


def test_a_position_past_the_table_never_reads_the_next_row():
    with pytest.raises(StepError, match="request 'A': block_ids: position 8 is past the table of 2 blocks"):
        batch(embedded(max_model_len=16), new("A", 8, 8, 1, [5, 6]), new("B", 7, 7, 1, [9, 10]))


def test_a_recurrent_group_is_meant_to_be_short():
    planner = embedded(kv_groups=[{"block_size": 4}, {"block_size": 4, "recurrent": True}])
    assert batch(planner, new("A", 8, 8, 1, [5, 6, 7], [9]))["slot_mapping"] == [[28], [-1]]


@pytest.mark.parametrize(
    ("group", "max_model_len", "width"),
    [({"block_size": 128, "num_speculative_blocks": 2}, 512, 6), ({"block_size": 32}, 9416, 296)],
)
def test_table_width_includes_speculative_blocks_and_alignment(group, max_model_len, width):
    planner = embedded(kv_groups=[group], max_model_len=max_model_len, num_blocks=400)
    table = planner.plan(step(new("A", 1, 0, 1, blocks(1, width)))).batches[0].block_table[0]
    assert table.tolist() == [blocks(1, width)]


@both_runners
@pytest.mark.parametrize(("limit", "batches"), [(12, range(9, 13)), (100, range(97, 101))])
def test_the_fullest_batch_has_a_graph_by_default(profile, limit, batches):
    planner = embedded(profile=profile, max_num_seqs=limit)
    assert planner.warnings == ()
    for size in batches:
        shape = dispatch(planner.config, size, uniform_decode=True)
        assert (shape.graph_mode, shape.num_tokens_after_padding) == ("FULL", limit)


def test_a_fullest_batch_without_a_graph_is_warned_of_and_explained(target, caplog):
    with connect(target, config(max_num_seqs=12, capture_sizes=[1, 2, 4, 8]), fallback=False) as planner:
        result = batch(planner, *(new(str(block), 1, 1, 1, [block]) for block in range(1, 10)))
    assert "fullest decode batch (12 requests, 12 tokens) has no graph" in caplog.text
    assert (result["graph_mode"], result["reason"]) == ("NONE", "above_max_capture_size")


def run_ranks(profile, loads):
    settings = config(profile=profile, capture_sizes=[1, 2, 4, 8, 16], max_num_seqs=16)
    planners = [connect("embedded", settings) for _ in loads]
    requests = [[new("A", tokens, 0, tokens, blocks(1, 5))] if tokens else [] for tokens in loads]
    proposals = [planner.dispatch(step(*each)) for planner, each in zip(planners, requests, strict=True)]
    return [
        batch(planner, *each, agreed=vars(agreed))
        for planner, each, agreed in zip(planners, requests, agree(settings, proposals), strict=True)
    ]


@both_runners
def test_data_parallel_ranks_run_the_same_graph(profile):
    ranks = run_ranks(profile, [3, 9, 0])
    assert {(rank["graph_mode"], rank["num_tokens_after_padding"]) for rank in ranks} == {("PIECEWISE", 16)}
    assert ranks[2]["slot_mapping"] == [[-1] * 16]


@pytest.mark.parametrize(("profile", "sizes"), [("cuda", [4, 20, 1]), ("cuda-v2", [3, 20, 1])])
def test_data_parallel_ranks_all_run_eagerly_if_one_must(profile, sizes):
    ranks = run_ranks(profile, [3, 20, 0])
    assert [rank["reason"] for rank in ranks] == ["data_parallel", "above_max_capture_size", "data_parallel"]
    assert [rank["num_tokens_after_padding"] for rank in ranks] == sizes


def test_eager_ranks_can_be_padded_to_equal_counts():
    result = batch(embedded(), new("A", 3, 0, 3, [1]), agreed={"num_tokens": 20, "graph_mode": "NONE"})
    assert result["slot_mapping"] == [[4, 5, 6] + [-1] * 17]


def test_padding_never_passes_the_token_budget():
    limits = {"num_blocks": 5000, "max_model_len": 16_640, "max_num_batched_tokens": 16_640}
    planner = embedded(**limits, capture_sizes=[16_384, 16_640, 32_768])
    assert planner.config.capture_sizes == (16_384, 16_640)
    result = batch(planner, new("A", 16_500, 0, 16_500, blocks(1, 4125)))
    lengths = {len(result["positions"]), len(result["token_indices"]), len(result["slot_mapping"][0])}
    assert lengths == {16_640}
