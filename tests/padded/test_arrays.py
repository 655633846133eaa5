"""Cases that the vectors lack: drafts, replays, graph reasons and counts."""

import pytest

from slotwise.client import connect
from tests.cases import known, new, step
from tests.padded.cases import batches, gaudi, planned

DRAFTS = [new("a", 2, 3, 3, [7, 2], draft=2), new("b", 2, 5, 1, [1, 4])]


@pytest.mark.parametrize("contiguous", [False, True])
def test_each_draft_takes_a_row_that_reads_up_to_its_own_slot(contiguous):
    (batch,) = batches(gaudi(num_spec_tokens=2, contiguous_pa=contiguous), *DRAFTS)
    expected = {
        "shape": [8, 1, 8],
        "contiguous": False,  # Three rows read block 7.
        "positions": [3, 4, 5, 5, 0, 0, 0, 0],
        "slot_mapping": [[31, 8, 9, 17, 192, 193, 194, 195]],  # The rows that b leaves over write no live slot.
        "block_list": [7, 7, 2, 7, 2, 1, 4, 48],  # The drafts cross into block 2.
        "block_groups": [0, 1, 1, 2, 2, 3, 3, -1],
        "block_usage": [4, 4, 1, 4, 2, 4, 2, 1],
        "token_groups": [0, 0, 0, 1, -1, -1, -1, -1],
        "logits_indices": [0, 1, 2, 3, 0, 0, 0, 0],
        "target_logits_indices": [0, 1],
        "bonus_logits_indices": [2, 3],
    }
    assert {name: batch[name] for name in expected} == expected


def test_rejected_drafts_correct_the_position_and_the_blocks():
    planner = connect("embedded", gaudi(num_spec_tokens=2, async_spec=True))
    planner.plan(step(new("a", 2, 2, 3, [7, 2], draft=2)))
    (batch,) = planner.plan(step(known("a", 5, 1, rejected=2))).batches
    assert (batch.slot_mapping[0, 0], batch.block_list[:2].tolist(), batch.block_usage[0]) == (31, [7, 48], 4)


@pytest.mark.parametrize(
    ("counts", "output", "expected"),
    [
        ((100, 0, 1), 0, ("prefill", ["prefill"], [True])),
        ((12, 11, 1), 0, ("prefill", ["extend"], [False])),
        ((4, 0, 4), 0, ("prefill", ["prefill"], [False])),
        ((8, 10, 6), 12, ("prefill", ["extend"], [True])),
        ((8, 10, 1), 12, ("decode", ["extend"], [True])),
        ((8, 19, 1), 12, ("decode", ["decode"], [False])),
    ],
)
def test_short_prompts_and_replays(counts, output, expected):
    (batch,) = batches(gaudi(num_spec_tokens=3), new("a", *counts, [1, 2, 3, 4, 5], output=output))
    assert (batch["phase"], batch["phases"], batch["discard_mask"]) == expected


def test_slots_are_computed_in_64_bits():
    config = gaudi(num_blocks=2**24 + 1, kv_groups=[{"block_size": 128}])
    prefill, decode = batches(config, new("p", 1, 0, 1, [2**24]), new("d", 1, 1, 1, [2**24 - 1]))
    assert (prefill["slot_mapping"][0][0], decode["slot_mapping"][0][:2]) == (2**31, [2**31 - 127, 2**31 + 128])


def test_a_smaller_step_keeps_nothing_of_a_larger_one():
    planner = connect("embedded", gaudi())
    planner.plan(step(*(new(str(row), 1, 1, 1, [row]) for row in range(1, 5))))
    (batch,) = planner.plan(step(*(known(str(row), 2, 1) for row in range(1, 4)))).batches
    assert (batch.slot_mapping.ravel().tolist(), batch.block_list.tolist()) == ([6, 10, 14, 192], [1, 2, 3, *[48] * 5])


@pytest.mark.parametrize(
    ("settings", "reasons"),
    [
        ({}, [None, None, None]),
        ({"max_cudagraph_capture_size": 3, "graph_bypass": "padded_tokens"}, ["above_max_capture_size"] * 3),
        ({"max_cudagraph_capture_size": 4, "graph_bypass": "padded_tokens"}, ["above_max_capture_size", None, None]),
        (
            {"max_cudagraph_capture_size": 4},
            ["above_max_capture_size", "context_above_max_capture_size", None],
        ),
        ({"graph_mode": "NONE"}, ["graphs_disabled"] * 3),
    ],
)
def test_each_bypass_carries_its_reason(settings, reasons):
    found = batches(gaudi(**settings), new("d", 1, 1, 1, [1]), new("p", 8, 0, 8, [2, 3]), new("e", 6, 4, 2, [4, 5]))
    assert [(batch["graph_mode"], batch["reason"]) for batch in found] == [
        ("NONE" if reason else "FULL", reason) for reason in reasons
    ]


def test_padding_is_counted_by_cause():
    fresh = [new(str(row), 5 + row, 0, 5 + row, [2 * row, 2 * row + 1]) for row in range(3)]
    plan = planned(gaudi(max_prefill_batch_size=4), new("d", 1, 5, 1, [8, 9]), *fresh, new("e", 6, 3, 3, [10, 11]))
    assert [batch.shape for batch in plan.batches] == [(4, 8, 0), (1, 4, 4), (4, 1, 8)]
    assert plan.counts.to_dict() == {
        "tokens": {"decode": 1, "extend": 3, "prefill": 18},
        "kv_blocks": {"decode": 2, "extend": 1, "prefill": 0},
        "padding_tokens": {"query_length": 3 + 2 + 1 + 1, "prefill_pad_rows": 8, "decode_pad_rows": 3},
        "padding_kv_blocks": {"decode": 6, "extend": 3, "prefill": 0},
    }
