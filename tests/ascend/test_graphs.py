"""ACL graph padding, and the 310P."""

import numpy as np
import pytest

from slotwise.client import Agreed, Config, StepError, agree, connect, dispatch
from tests.ascend.cases import ascend, only_batch, planned
from tests.cases import known, new, step

GRAPHS = {"graph_mode": "FULL_AND_PIECEWISE", "capture_sizes": [2, 8, 16]}
MIXED = [new("d", 1, 2, 1, [1]), new("p", 5, 0, 5, [2, 3])]


def decodes(count, drafts=0):
    return [new(str(row), 1, 1, 1 + drafts, [1 + row], draft=drafts) for row in range(count)]


def on_310p(**settings):
    return ascend(**({"profile": "ascend-310p", "kv_groups": [{"block_size": 4, "kernel_block_size": 2}]} | settings))


def test_a_decode_graph_gets_whole_padding_requests():
    batch = only_batch(ascend(**GRAPHS, num_spec_tokens=1), *decodes(3, drafts=1))
    assert (batch.query_start_loc.tolist(), batch.seq_lens.tolist()) == ([0, 2, 4, 6, 8], [3, 3, 3, 0])
    assert (batch.slot_mapping[0, 6:].tolist(), batch.block_table[0][3].any()) == ([-1, -1], False)


@pytest.mark.parametrize(
    ("mode", "sizes", "starts"), [("FULL", [8], [0, 1, 6, 8]), ("FULL", [6], [0, 1, 6]), ("PIECEWISE", [8], [0, 1, 6])]
)
def test_a_general_full_graph_gets_one_request_for_what_is_left(mode, sizes, starts):
    assert only_batch(ascend(graph_mode=mode, capture_sizes=sizes), *MIXED).query_start_loc.tolist() == starts


def test_the_padding_request_is_not_lost_in_a_full_batch():
    batch = only_batch(ascend(graph_mode="FULL", capture_sizes=[8], max_num_seqs=2), *MIXED)
    assert (batch.query_start_loc.tolist(), len(batch.block_table[0])) == ([0, 1, 6, 8], 3)


def test_the_310p_adds_that_request_even_when_it_is_empty():
    assert only_batch(on_310p(graph_mode="FULL", capture_sizes=[2]), *decodes(2)).query_start_loc.tolist() == [
        0,
        1,
        2,
        2,
    ]


def test_sizes_are_rounded_up_to_whole_decodes():
    batch = only_batch(ascend(**GRAPHS | {"capture_sizes": [3, 5]}, num_spec_tokens=1), *decodes(2, drafts=1))
    assert (batch.graph_mode, batch.num_tokens_after_padding) == ("FULL", 4)


@pytest.mark.parametrize(("rows", "drafts", "largest"), [(12, 0, 12), (100, 2, 300), (256, 3, 512)])
def test_the_default_sizes_end_at_the_fullest_decode_batch(rows, drafts, largest):
    assert (
        Config(profile="ascend", num_blocks=8, max_num_seqs=rows, num_spec_tokens=drafts).capture_sizes[-1] == largest
    )


def test_pcp_pads_each_ranks_rows_and_counts_all_ranks():
    plan = planned(ascend(**GRAPHS, pcp_size=2), *MIXED)
    (batch,) = plan.batches
    assert (batch.num_tokens, len(batch.positions), len(batch.restore_idx), batch.slot_mapping.shape) == (
        5,
        8,
        10,
        (1, 16),
    )
    assert batch.seq_lens.tolist() == [3, 5]
    padding = {"prefill_alignment": 3, "decode_duplication": 1, "graph": 2 * 3, "data_parallel": 0}
    assert plan.counts.to_dict()["padding_tokens"] == padding


@pytest.mark.parametrize(
    ("sizes", "mode"), [({}, "FULL"), ({"pcp_size": 2}, "PIECEWISE"), ({"dcp_size": 2}, "PIECEWISE")]
)
def test_on_a_sharded_cache_a_prompts_last_token_is_not_in_a_decode_graph(sizes, mode):
    assert only_batch(ascend(**GRAPHS, **sizes), *decodes(1), new("tail", 3, 2, 1, [5])).graph_mode == mode


def test_a_prompt_as_long_as_a_speculative_step_is_split_as_a_prefill():
    requests = new("p", 4, 0, 4, [1]), new("d", 1, 1, 4, [2], draft=3)
    batch = only_batch(ascend(**GRAPHS, pcp_size=2, num_spec_tokens=3), *requests)
    assert (batch.req_ids, batch.num_decodes, batch.graph_mode) == (["d", "p"], 1, "PIECEWISE")


def test_sequence_parallelism_rounds_with_or_without_a_graph():
    config = ascend(**GRAPHS | {"capture_sizes": [2, 4, 6]}, sequence_parallel_size=4)
    shapes = [only_batch(config, *requests) for requests in (decodes(1), MIXED)]
    assert [(batch.graph_mode, batch.num_tokens_after_padding) for batch in shapes] == [("FULL", 4), ("NONE", 8)]
    assert agree(config, [dispatch(config, 1), dispatch(config, 9)]) == [Agreed(12, "NONE")] * 2


def test_an_idle_rank_runs_a_decode_of_padding():
    batch = only_batch(ascend(**GRAPHS, pcp_size=2), agreed={"num_tokens": 2, "graph_mode": "FULL"})
    assert (batch.attention_state, batch.query_start_loc.tolist(), batch.slot_mapping.tolist()) == (
        "DecodeOnly",
        [0, 1, 2],
        [[-1] * 4],
    )


@pytest.mark.parametrize(
    ("settings", "requests", "mode"),
    [
        ({}, decodes(2), "FULL"),
        ({}, MIXED[1:], "PIECEWISE"),
        ({}, MIXED, "NONE"),
        ({"chunked_prefill": False}, MIXED, "NONE"),
        ({"num_spec_tokens": 1}, decodes(2, drafts=1), "FULL"),
        ({"num_spec_tokens": 1}, decodes(2), "NONE"),
        ({"num_spec_tokens": 1}, MIXED[1:], "NONE"),
    ],
)
def test_the_310p_has_graphs_only_for_some_states(settings, requests, mode):
    batch = only_batch(on_310p(**GRAPHS, **settings), *requests)
    assert (batch.graph_mode, batch.reason) == (mode, "attention_state" if mode == "NONE" else None)


def test_other_ranks_cannot_force_the_310p_into_a_graph():
    with pytest.raises(StepError, match="attention state has no graph"):
        planned(on_310p(**GRAPHS), *MIXED, agreed={"num_tokens": 8, "graph_mode": "PIECEWISE"})


def test_the_310p_gets_finished_arrays_under_async_drafts():
    groups = [{"block_size": 128}, {"block_size": 256}, {"block_size": 1000, "recurrent": True}]
    config = on_310p(kv_groups=groups, head_size=256, max_model_len=256, num_spec_tokens=2, async_spec=True)
    planner = connect("embedded", config)
    planner.plan(step(new("a", 100, 126, 3, [5, 2], [3], [7], draft=2)))
    (batch,) = planner.plan(step(known("a", 129, 3, draft=2, rejected=2))).batches
    arrays = batch.positions, batch.seq_lens, batch.token_groups, batch.slot_mapping, *batch.block_table[:2]
    assert [(array.dtype, array.tolist()) for array in arrays] == [
        (np.int64, [127, 128, 129]),
        (np.int32, [130]),
        (np.int32, [0, 0, 0]),
        (np.int32, [[767, 256, 257], [895, 896, 897], [-1, -1, -1]]),
        (np.int32, [[10, 11, 4, 5]]),
        (np.int32, [[12, 13, 14, 15]]),
    ]


@pytest.mark.parametrize(
    ("block_size", "head_size", "expected"),
    [(128, None, 128), (128, 128, 128), (128, 129, 64), (256, 256, 64), (192, 64, 64)],
)
def test_the_310ps_kernel_block_size_follows_the_head_size(block_size, head_size, expected):
    assert (
        on_310p(kv_groups=[{"block_size": block_size}], head_size=head_size).kv_groups[0].kernel_block_size == expected
    )


def test_a_short_chunk_in_a_decode_graph_has_a_length_for_each_token():
    batch = only_batch(ascend(**GRAPHS, num_spec_tokens=1), *decodes(1, drafts=1), new("chunk", 9, 4, 2, [5, 6]))
    assert batch.graph_mode == "FULL"
    assert batch.local_kv_lens.ravel().tolist() == [2, 3, 5, 6, 0, 0, 0, 0]
    assert batch.local_kv_rows.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(("rows", "largest"), [(100, 104), (4, 8)])
def test_under_sequence_parallelism_the_fullest_batch_has_a_graph_by_default(rows, largest):
    config = Config(profile="ascend", num_blocks=8, max_num_seqs=rows, sequence_parallel_size=8)
    assert (dispatch(config, rows, True).num_tokens_after_padding, connect("embedded", config).warnings) == (
        largest,
        (),
    )


def test_a_group_that_names_no_block_size_takes_the_profiles():
    assert on_310p(kv_groups=[{"sliding_window": 4096}]).kv_groups[0].block_size == 128
