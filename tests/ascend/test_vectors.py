"""Against the recorded output of vllm-ascend's own code, on every rank."""

from itertools import count, islice

import numpy as np
import pytest

from slotwise.client import VerificationError, verify
from tests.ascend.cases import ascend, on_every_rank, only_batch, planned
from tests.cases import altered, new
from tests.vector_files import each_case

# Upstream 0.13 takes a short prompt or chunk for a decode, which crashed its kernels.
SHORT_PREFILL_AS_DECODE = {f"{kind}_short_prefill_{number}" for kind in ("mixed", "spec_mixed") for number in (0, 1)}


def config_of(case, **settings):
    group = {"block_size": case["block_size"], "kernel_block_size": case.get("kernel_block_size")}
    return ascend(
        **{
            "num_blocks": 10**6,
            "kv_groups": [group],
            "max_num_seqs": 32,
            "max_model_len": 4096,
            "order": "none",
            "pcp_size": case["pcp"],
            "dcp_size": case["dcp"],
            "cp_interleave": case["interleave"],
            "num_spec_tokens": case.get("num_speculative_tokens"),
        }
        | settings
    )


def requests_of(case):
    """Where the vector gives no prompt length, every request is in mid-prefill."""
    num_reqs = len(case["block_tables"])
    counts = (
        case.get("num_prompt_tokens", [4096] * num_reqs),
        case["num_computed_tokens"],
        case["num_scheduled_tokens"],
    )
    drafts = case.get("num_draft_tokens", [0] * num_reqs)
    return [
        new(str(row), *(each[row] for each in counts), table, draft=drafts[row])
        for row, table in enumerate(case["block_tables"])
    ]


def assert_rejected(config, requests, plan, slots):
    wrong = altered(plan.batches[0], slot_mapping=np.array([slots], config.slot_dtype))
    with pytest.raises(VerificationError, match="slot_mapping"):
        verify(config, requests, altered(plan, batches=[wrong]))


@each_case("ascend/cp_slot_mapping")
@pytest.mark.parametrize("profile", ["ascend", "ascend-310p", "cuda", "cuda-v2"])
def test_sharded_slots(case, profile):
    """Under cuda, all the ranks are DCP's."""
    as_dcp = {"pcp_size": 1, "dcp_size": case["pcp"] * case["dcp"]} if profile.startswith("cuda") else {}
    requests = requests_of(case)
    for rank, config in enumerate(on_every_rank(config_of(case, profile=profile, **as_dcp))):
        plan = planned(config, *requests)
        (batch,) = plan.batches
        is_token = slice(None) if as_dcp else batch.unpad_mask
        assert batch.slot_mapping[0][is_token].tolist() == case["expected"][rank]
        for row, expanded in zip(batch.block_table[0].tolist(), case["kernel_block_tables"], strict=True):
            assert row == expanded + [0] * (len(row) - len(expanded))
        if "before_fix" in case and case["before_fix"][rank] != case["expected"][rank]:
            slots = batch.slot_mapping[0].copy()
            slots[is_token] = case["before_fix"][rank]
            assert_rejected(config, requests, plan, slots)


@each_case("ascend/cp_local_seq_lens")
def test_local_lengths(case):
    lengths, blocks = case["seq_lens"], count(1)
    span = 128 * case["interleave"] * case["pcp"] * case["dcp"]
    tables = [list(islice(blocks, length // span + 1)) for length in lengths]
    settings = config_of(case | {"block_size": 128 * case["interleave"]}, max_model_len=2**18)
    chunks = [new(str(row), length + 1, length, 1, tables[row]) for row, length in enumerate(lengths)]
    last_tokens = [new(str(row), length, length - 1, 1, tables[row]) for row, length in enumerate(lengths) if length]
    for config in on_every_rank(settings):
        assert only_batch(config, *chunks).local_kv_lens.tolist() == case["expected"]
        own = [each[config.pcp_rank][config.dcp_rank] for each in case["expected"] if np.sum(each)]
        assert not own or only_batch(config, *last_tokens).local_seq_lens.tolist() == own


@each_case("ascend/pcp_split")
def test_pcp_split(case):
    requests, expected = requests_of(case), dict(case["expected"])
    if case["name"] in SHORT_PREFILL_AS_DECODE:
        assert only_batch(config_of(case, order="four_region"), *requests).num_decodes < expected["num_decodes"]
        # The split itself is the same, once those requests are past their prompts.
        for request in requests[: expected["num_decodes"]]:
            request["num_prompt_tokens"] = 1
        if any(request["num_computed_tokens"] == 0 for request in requests[: expected["num_decodes"]]):
            return assert_same_under_three_region(case)
    slots, by_pcp_rank = expected.pop("padded_slot_mapping"), expected.pop("pcp_ranks")
    for rank, config in enumerate(on_every_rank(config_of(case))):
        batch = only_batch(config, *requests)
        found = batch.to_dict() | {
            "tokens_per_rank": np.diff(batch.query_start_loc).tolist(),
            "local_kv_lens": batch.local_kv_lens.tolist(),
        }
        on_this_rank = (
            expected | by_pcp_rank[config.pcp_rank] | {"slot_mapping": [slots[rank]], "slot_layout": "padded"}
        )
        assert {name: found[name] for name in on_this_rank} == on_this_rank
    return None


def assert_same_under_three_region(case):
    """That order has upstream's rule, but also moves extends before prefills. So compare request by request."""
    expected = case["expected"]
    starts = case["pcp"] * np.array(expected["query_start_loc"])
    for rank, config in enumerate(on_every_rank(config_of(case, order="three_region"))):
        batch = only_batch(config, *requests_of(case))
        slots = [
            expected["padded_slot_mapping"][rank][starts[index] : starts[index + 1]] for index in batch.step_indices
        ]
        assert (batch.num_decodes, batch.slot_mapping[0].tolist()) == (
            expected["num_decodes"],
            np.concatenate(slots).tolist(),
        )


@each_case("ascend/pcp_mla_slots")
def test_mla_compaction(case):
    requests = requests_of(case)
    plain, compacting = on_every_rank(config_of(case)), on_every_rank(config_of(case, mla=True))
    for rank, config in enumerate(compacting):
        assert only_batch(plain[rank], *requests).slot_mapping[0].tolist() == case["padded_slot_mapping"][rank]
        plan = planned(config, *requests)
        (batch,) = plan.batches
        assert (batch.slot_layout, batch.slot_mapping[0].tolist()) == ("compacted", case["expected"][rank])
        assert batch.slot_mapping[0][: batch.num_decode_tokens].tolist() == case["decode_slots"][rank]
        assert batch.num_reqs - batch.num_decodes == case["num_prefills"]
        if case["before_fix"][rank] != case["expected"][rank]:
            assert_rejected(config, requests, plan, case["before_fix"][rank])


@each_case("ascend/attention_state")
@pytest.mark.parametrize(("profile", "revision"), [("ascend", "main"), ("ascend-310p", "main_310p")])
@pytest.mark.parametrize("pcp_size", [1, 2])
def test_attention_state(case, profile, revision, pcp_size):
    config = ascend(
        profile=profile,
        kv_groups=[{"block_size": 1024}],
        max_model_len=1024,
        num_spec_tokens=case["num_speculative_tokens"],
        spec_method=case["spec_method"],
        chunked_prefill=case["enable_chunked_prefill"],
        pcp_size=pcp_size,
    )
    tables = [[1 + row] for row in range(len(case["num_draft_tokens"]))]
    batch = only_batch(config, *requests_of(case | {"block_tables": tables, "num_prompt_tokens": [1] * len(tables)}))
    expected = case["expected"]
    assert (batch.attention_state, batch.backend_attention_state) == (
        expected[revision],
        expected[f"{revision}_backend"],
    )
    assert profile != "ascend" or batch.backend_attention_state == expected["v0_13"]
