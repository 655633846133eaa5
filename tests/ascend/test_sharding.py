"""Cases that the vectors lack, and refusals."""

import numpy as np
import pytest

from slotwise.client import AscendBatch, Config, ConfigError, StepError, VerificationError, connect, verify
from slotwise.planner.format import named_items
from tests.ascend.cases import ascend, on_every_rank, only_batch, planned
from tests.cases import altered, known, new, step


@pytest.mark.parametrize("profile", ["cuda", "cuda-v2", "ascend"])
def test_ownership_does_not_depend_on_kernel_blocks_and_a_group_may_opt_out(profile):
    groups = [
        {"block_size": 4, "kernel_block_size": 2},
        {"block_size": 5, "sharded": False},
        {"block_size": 3, "recurrent": True},
    ]
    config = ascend(profile=profile, dcp_size=2, cp_interleave=2, kv_groups=groups)
    batches = [only_batch(each, new("a", 10, 0, 10, [5, 9], [2, 3], [4])) for each in on_every_rank(config)]
    assert [batch.slot_mapping.tolist() for batch in batches] == [
        [[20, 21, -1, -1, 22, 23, -1, -1, 36, 37], [*range(10, 20)], [-1] * 10],
        [[-1, -1, 20, 21, -1, -1, 22, 23, -1, -1], [*range(10, 20)], [-1] * 10],
    ]
    assert [batch.local_seq_lens.tolist() for batch in batches] == [[6], [4]]


def test_a_table_is_as_wide_as_one_ranks_share():
    config = Config(profile="ascend", num_blocks=8, max_model_len=1025, pcp_size=2, dcp_size=2)
    assert only_batch(config, new("a", 1, 0, 1, [1])).block_table[0].shape[1] == 3


def test_a_window_hides_a_block_once_all_ranks_are_past_it():
    config = ascend(pcp_size=2, kv_groups=[{"block_size": 4, "sliding_window": 4}])
    tables = [
        only_batch(config, new("a", 40, context, 12, [1, 2, 3])).block_table[0][0, :3].tolist() for context in (10, 11)
    ]
    assert tables == [[1, 2, 3], [0, 2, 3]]


def test_pad_positions_past_the_model_and_its_blocks_index_nothing():
    batch = only_batch(ascend(pcp_size=4, max_model_len=16), new("a", 16, 15, 1, [1]))
    assert (batch.positions.tolist(), batch.token_indices.tolist(), batch.token_groups.tolist()) == (
        [15, 22],
        [15, 0],
        [0, -1],
    )


@pytest.mark.parametrize(
    ("settings", "field", "cause"),
    [
        ({"dcp_size": 2, "cp_interleave": 48}, "cp_interleave", "does not divide block_size 128"),
        ({"pcp_size": 2, "pcp_rank": 2}, "pcp_rank", "outside its group"),
        ({"dcp_rank": 1}, "dcp_rank", "outside its group"),
        ({"dcp_rank": -1}, "dcp_rank", "greater than or equal to 0"),
        ({"pcp_size": 2, "pcp_split": "vllm"}, "pcp_split", "head_tail"),
        ({"profile": "cuda", "pcp_size": 2}, "pcp_size", "not supported"),
        ({"profile": "gaudi", "dcp_size": 2}, "dcp_size", "no meaning"),
        ({"pcp_size": 2, "order": "sorted"}, "order", "decodes first"),
        ({"mla": True, "num_spec_tokens": 16}, "decode_threshold", "above 16"),
        ({"profile": "cuda", "sequence_parallel_size": 2}, "sequence_parallel_size", "ascend"),
        ({"pcp_size": 64, "dcp_size": 64}, "max_num_batched_tokens", "above the limit"),
        ({"profile": "ascend-310p", "slot_dtype": "int64"}, "slot_dtype", "only int32"),
        ({"profile": "ascend-310p", "mla": True}, "mla", "no MLA"),
        ({"profile": "ascend-310p", "head_size": 512}, "kv_groups.0.kernel_block_size", "no kernel block size"),
        ({"profile": "ascend-310p", "kv_groups": [{"block_size": 96}]}, "kv_groups.0.kernel_block_size", "no kernel"),
        (
            {"profile": "ascend-310p", "head_size": 256, "kv_groups": [{"block_size": 128, "kernel_block_size": 128}]},
            "kv_groups.0.kernel_block_size",
            "at most 16384",
        ),
        ({"profile": "ascend-310p", "num_blocks": 2**24 + 1}, "slot_dtype", "overflows int32"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(settings, field, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        Config(**({"profile": "ascend", "num_blocks": 64} | settings))
    assert refusal.value.field == field


def test_the_last_int32_slot_is_usable_on_a_sharded_cache():
    config = Config(profile="ascend-310p", num_blocks=2**24, dcp_size=2, dcp_rank=1)
    assert only_batch(config, new("a", 1, 255, 1, [2**24 - 1])).slot_mapping[0, 0] == 2**31 - 1


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        (
            [new("p", 5, 0, 5, [2]), new("d", 1, 1, 1, [3])],
            "request 'd': order: puts this decode in row 1, behind prefill 'p'",
        ),
        ([new("p", 9, 0, 9, [2])], "request 'p': block_ids: position 8 is past the table"),
        ([new("c", 1, 5, 1, [2]), new("d", 1, 5, 1, [2])], "request 'd': block_ids: block 2 .* request 'c'"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(target, requests, message):
    with connect(target, ascend(pcp_size=2, order="none"), fallback=False) as planner:
        planner.plan(step(new("a", 1, 1, 1, [1])))
        with pytest.raises(StepError, match=message):
            planner.plan(step(*requests, finished=["a"]))
        assert planner.plan(step(known("a", 2, 1))).batches[0].slot_mapping.tolist() == [[5, -1]]


CONFIG = ascend(pcp_size=3, pcp_rank=1, dcp_size=2, num_spec_tokens=1, mla=True, graph_mode="FULL", capture_sizes=[12])
REQUESTS = [new("d", 3, 7, 2, [1], draft=1), new("e", 20, 5, 8, [2]), new("p", 4, 0, 4, [3])]


def assert_caught(plan, **changes):
    with pytest.raises(VerificationError):
        verify(CONFIG, REQUESTS, altered(plan, batches=[altered(plan.batches[0], **changes)]))


@pytest.mark.parametrize("field", [item.name for item in named_items(AscendBatch) if item.in_json])
def test_the_verifier_catches_any_changed_entry(field):
    plan = planned(CONFIG, *REQUESTS)
    value = getattr(plan.batches[0], field)
    if not isinstance(value, np.ndarray):
        others = {"graph_mode": "PIECEWISE", "reason": "attention_state", "slot_layout": "padded"}
        assert_caught(plan, **{field: value + 1 if isinstance(value, int) else others.get(field, "DecodeOnly")})
        return
    assert value.size
    assert_caught(plan, **{field: value[..., :-1]})
    for index in np.ndindex(value.shape):
        changed = value.copy()
        changed[index] = not value[index] if value.dtype == bool else value[index] + 1
        assert_caught(plan, **{field: changed})
