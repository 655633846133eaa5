"""Shapes, and the reason whenever there is no graph."""

import pytest

from slotwise.client import StepError, dispatch
from tests.cases import batch, config, embedded, new, step


@pytest.mark.parametrize(
    ("settings", "num_tokens", "uniform", "reason"),
    [
        ({"graph_mode": "NONE"}, 1, True, "graphs_disabled"),
        ({"capture_sizes": [1, 2], "num_spec_tokens": 3}, 4, True, "above_max_capture_size"),
        ({"capture_sizes": [4]}, 5, False, "above_max_capture_size"),
        ({"graph_mode": "FULL_DECODE_ONLY"}, 3, False, "not_uniform_decode"),
        ({"graph_mode": "FULL_DECODE_ONLY", "capture_sizes": [4, 16]}, 5, True, "no_decode_graph"),
    ],
)
def test_an_eager_step_says_why_and_is_not_padded(settings, num_tokens, uniform, reason):
    shape = dispatch(config(**settings), num_tokens, uniform)
    assert (shape.graph_mode, shape.reason, shape.num_tokens_after_padding) == ("NONE", reason, num_tokens)


@pytest.mark.parametrize(("profile", "padded"), [("cuda", 9), ("cuda-v2", 8)])
def test_only_v1_rounds_mixed_batches_to_whole_decodes(profile, padded):
    assert dispatch(config(profile=profile, num_spec_tokens=2), 7).num_tokens_after_padding == padded


@pytest.mark.parametrize(("profile", "mode"), [("cuda", "FULL"), ("cuda-v2", "PIECEWISE")])
def test_only_v1_takes_a_prompt_chunk_of_decode_length_for_a_decode(profile, mode):
    planner = embedded(profile=profile, num_spec_tokens=3)
    assert batch(planner, new("A", 20, 4, 4, [1, 2]))["graph_mode"] == mode


def test_padding_for_other_ranks_is_counted_apart():
    agreed = {"num_tokens": 16, "graph_mode": "PIECEWISE"}
    plan = embedded().plan(step(new("A", 3, 0, 3, [1]), agreed=agreed))
    assert plan.counts.to_dict()["padding_tokens"] == {"graph": 1, "data_parallel": 12}


def test_an_idle_rank_joins_a_decode_graph_with_pad_rows_only():
    result = batch(embedded(), agreed={"num_tokens": 2, "graph_mode": "FULL"})
    assert (result["query_start_loc"], result["seq_lens"], result["slot_mapping"]) == ([0, 0, 0], [0, 0], [[-1, -1]])


def test_a_proposal_changes_nothing():
    planner = embedded()
    assert planner.dispatch(step(new("A", 3, 0, 3, [1]))).num_tokens_after_padding == 4
    with pytest.raises(StepError, match="unknown"):
        planner.fixed_row("A")
