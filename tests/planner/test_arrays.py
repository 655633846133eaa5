"""The arrays of the flat layout."""

import numpy as np

from slotwise.client import connect
from tests.cases import batch, config, embedded, known, new, step


def test_a_decode_an_extend_and_a_prefill():
    rows = new("X", 5, 6, 1, [3, 7], output=2), new("Y", 10, 3, 3, [5, 2]), new("Z", 2, 0, 2, [9])
    plan = embedded().plan(step(*rows)).to_dict()
    (result,) = plan["batches"]
    assert (result["query_start_loc"], result["seq_lens"]) == ([0, 1, 4, 6], [7, 6, 2])
    assert result["positions"] == [6, 3, 4, 5, 0, 1, 0, 0]
    assert result["slot_mapping"] == [[30, 23, 8, 9, 36, 37, -1, -1]]
    assert (result["logits_indices"], result["discard_mask"]) == ([0, 3, 5], [False, True, False])
    assert plan["counts"] == {
        "tokens": {"decode": 1, "extend": 3, "prefill": 2},
        "kv_blocks": {"decode": 2, "extend": 2, "prefill": 1},
        "padding_tokens": {"graph": 2, "data_parallel": 0},
    }


def test_logits_indices_with_drafts():
    rows = new("A", 1, 1, 3, [1], draft=2), new("B", 1, 1, 1, [2]), new("C", 5, 0, 5, [3, 4])
    result = batch(embedded(order="none", num_spec_tokens=2), *rows)
    assert result["logits_indices"] == [0, 1, 2, 3, 8]
    assert (result["target_logits_indices"], result["bonus_logits_indices"]) == ([0, 1], [2, 3, 4])


def test_token_indices_gather_each_requests_own_tokens():
    planner = embedded()
    tokens = np.zeros((planner.config.max_tracked_requests, planner.config.max_model_len), int)
    planner.plan(step(new("A", 6, 0, 3, [1, 2]), new("B", 2, 0, 2, [3])))
    tokens[planner.fixed_row("A"), :6] = [10, 11, 12, 13, 14, 15]
    tokens[planner.fixed_row("B"), :3] = [20, 21, 22]
    result = planner.plan(step(known("A", 3, 3), known("B", 2, 1))).batches[0]
    assert tokens.ravel()[result.token_indices].tolist() == [22, 13, 14, 15]


def test_each_kv_group_has_its_own_slots():
    planner = embedded(kv_groups=[{"block_size": 8}, {"block_size": 2}])
    assert batch(planner, new("A", 4, 0, 4, [3], [5, 9]))["slot_mapping"] == [[24, 25, 26, 27], [10, 11, 18, 19]]


def test_kernel_blocks_expand_the_table_and_leave_the_slots():
    planner = embedded(kv_groups=[{"block_size": 32, "kernel_block_size": 16}])
    result = planner.plan(step(new("A", 40, 40, 1, [3, 5]))).batches[0]
    assert result.block_table[0].tolist() == [[6, 7, 10, 11, 0, 0, 0, 0]]
    assert result.slot_mapping.tolist() == [[5 * 32 + 8]]


def test_chunked_local_attention_reads_only_the_blocks_of_its_chunk():
    planner = embedded(kv_groups=[{"block_size": 4, "attention_chunk_size": 8}])
    plan = planner.plan(step(new("A", 13, 13, 1, [1, 2, 3, 4])))
    assert plan.counts.to_dict()["kv_blocks"]["decode"] == 2
    assert plan.batches[0].block_table[0][0, :5].tolist() == [0, 0, 3, 4, 0]


def test_blocks_behind_a_sliding_window_are_hidden_and_may_be_reused():
    planner = embedded(kv_groups=[{"block_size": 4, "sliding_window": 6}])
    plan = planner.plan(step(new("A", 20, 13, 2, [0, 7, 8, 9]), new("B", 1, 0, 1, [7])))
    assert plan.batches[0].block_table[0][:, :5].tolist() == [[0, 0, 8, 9, 0], [7, 0, 0, 0, 0]]
    assert plan.counts.to_dict()["kv_blocks"] == {"decode": 0, "extend": 2, "prefill": 1}


def test_int32_slots_up_to_the_last_that_fits(target):
    settings = config(slot_dtype="int32", num_blocks=2**24, kv_groups=[{"block_size": 128}])
    with connect(target, settings, fallback=False) as planner:
        slots = planner.plan(step(new("A", 127, 127, 1, [2**24 - 1]))).batches[0].slot_mapping[0]
    assert (slots.dtype, slots.tolist()) == (np.int32, [2**31 - 1])


def test_block_zero_is_ordinary_without_a_null_block():
    assert batch(embedded(null_block=None), new("A", 2, 0, 2, [0]))["slot_mapping"] == [[0, 1]]
