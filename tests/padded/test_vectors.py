"""Against the recorded output of vllm-gaudi's own code. Each departure is named, with the upstream fault."""

import numpy as np
import pytest

from slotwise.client import Config, ConfigError, StepError, read_gaudi_env
from slotwise.planner.compiler import compiled
from slotwise.planner.kernel import Pinned, view
from slotwise.planner.layouts.padded.buckets.file import parse_bucket_file
from slotwise.planner.layouts.padded.buckets.lookup import decode_shape, fallback_value, prompt_shape
from slotwise.planner.layouts.padded.bypass import why_bypass
from slotwise.planner.layouts.padded.settings import PaddedSettings, padded_settings_of
from slotwise.planner.shape import REASON_CODES
from tests.cases import new
from tests.padded.cases import groups, planned, prefills, settings_of
from tests.vector_files import each_case

FILES_TAKEN_LENIENTLY = {"bucket_file-1-019": "256.9", "bucket_file-1-020": "-3"}
# Upstream leaves the lists at their raw length of 24, so that each new length is a new graph.
ABOVE_EVERY_BUCKET = {"decode_tensors-1-028": (8, 1, 96), "decode_tensors-1-029": (8, 1, 65)}
SHARED_UNDER_CONTIGUOUS = "decode_tensors-1-031"  # Upstream silently drops one reader.


def from_env(case, **variables):
    settings = read_gaudi_env(case["config"]["env"] | variables)
    settings["bucketing"]["skip_decode_block_clamp"] = case["config"].get("skip_decode_block_clamp")
    return Config(**(settings_of(case) | settings))


def assert_same_buckets(config, case):
    for name in ("prompt_buckets", "decode_buckets"):
        assert config.to_dict()[name] == case["expected"][name]


@each_case("gaudi/buckets")
def test_variables_give_the_same_buckets(case):
    assert_same_buckets(from_env(case), case)


@each_case("gaudi/bucket_file")
def test_bucket_file(case, tmp_path):
    path, expected = tmp_path / "buckets.txt", case["expected"]
    path.write_text(case["text"])
    if case["id"] in FILES_TAKEN_LENIENTLY or "error" in expected["parsed_prompt"]:
        with pytest.raises(ConfigError, match=f"line 3: .*{FILES_TAKEN_LENIENTLY.get(case['id'], '')}"):
            from_env(case, VLLM_BUCKETING_FROM_FILE=str(path))
        return
    parsed = [sorted(map(list, triples)) for triples in parse_bucket_file(case["text"])]
    assert parsed == [expected["parsed_prompt"], expected["parsed_decode"]]
    if lacking := [phase for phase in ("prompt", "decode") if "error" in expected[f"{phase}_buckets"]]:
        with pytest.raises(ConfigError, match=f"{lacking[0]} bucket"):
            from_env(case, VLLM_BUCKETING_FROM_FILE=str(path))
    else:
        assert_same_buckets(from_env(case, VLLM_BUCKETING_FROM_FILE=str(path)), case)


def look_up(address: int, is_prompt: bool, rows: int, query: int, blocks: int):
    settings = view(PaddedSettings, address)
    return prompt_shape(settings, rows, query, blocks) if is_prompt else decode_shape(settings, rows, blocks, 1)


@each_case("gaudi/bucket_lookup", lambda case: case["kind"] == "lookup")
def test_lookup_is_upstreams_wherever_that_covers_the_need(case):
    settings = Pinned(padded_settings_of(Config(**settings_of(case))))
    for lookup in case["lookups"]:
        *shape, is_warmed = compiled(look_up)(settings.address, lookup["phase"] == "prompt", *lookup["need"])
        if lookup["covers"]:
            assert (shape, is_warmed) == (lookup["bucket"], not lookup["fallback"])
        else:  # The vector marks upstream's capping bug.
            assert not is_warmed
            assert (np.array(shape) >= lookup["need"]).all()


@each_case("gaudi/bucket_lookup", lambda case: case["kind"] == "fallback_value")
def test_fallback_value(case):
    assert [[need, fallback_value(need, case["step"])] for need, _ in case["pairs"]] == case["pairs"]


@each_case("gaudi/step_order")
def test_step_order(case):
    config = Config(profile="gaudi", num_blocks=1000, num_spec_tokens=3 * case["speculative"])
    tables = prefills((each["query_len"], each["context_len"]) for each in case["requests"])
    requests = [
        request | {"num_prompt_tokens": each["prompt_len"], "num_draft_tokens": each["num_draft_tokens"]}
        for request, each in zip(tables, case["requests"], strict=True)
    ]
    plan, expected = planned(config, *requests), case["expected"]
    assert plan.swaps.tolist() == expected["swaps"]
    assert plan.step_indices.tolist() == expected["decodes"] + expected["prefills"]
    launched = [(index, batch.phase) for batch in plan.batches for index in batch.step_indices.tolist()]
    assert launched == [(index, phase) for phase in ("prefill", "decode") for index in expected[f"{phase}s"]]


def has_context_in_a_group(case):
    shared = (index for group in case["expected"]["groups"] if len(group) > 1 for index in group)
    return any(case["requests"][index][1] for index in shared)


@each_case("gaudi/prefill_merge")
def test_greedy_groups(case):
    found = groups(planned(Config(**settings_of(case)), *prefills(case["requests"])))
    expected = list(zip(case["expected"]["groups"], map(tuple, case["expected"]["shapes"]), strict=True))
    if case["revision"] == "pre753" and has_context_in_a_group(case):  # What ran upstream out of memory.
        assert found != expected
    else:
        assert found == expected


@each_case("gaudi/prefill_tensors")
def test_prefill_tensors(case):
    config = Config(**settings_of(case))
    requests = [
        new(str(index), each["prompt_len"], each["context_len"], each["query_len"], each["block_ids"])
        for index, each in enumerate(case["requests"])
    ]
    token_ids = np.zeros((len(requests), config.max_model_len), int)
    for row, each in enumerate(case["requests"]):
        token_ids[row, each["context_len"] :][: each["query_len"]] = each["token_ids"]

    for batch, expected in zip(planned(config, *requests).batches, case["expected"], strict=True):
        found = {
            "requests": batch.step_indices,
            "shape": np.array(batch.shape),
            "token_ids": np.where(batch.token_groups < 0, -1, token_ids.ravel()[batch.token_indices]),
            "positions": batch.positions,
            "slot_mapping": batch.slot_mapping[0],
            "context_block_list": batch.block_list,
            "query_lens": batch.query_lens,
            "context_lens": batch.context_lens,
            "logits_indices": batch.logits_indices,
            "logits_requests": batch.step_indices[batch.token_groups.ravel()[batch.logits_indices]],
        }
        if config.merged_prefill:
            found["attn_visible"] = batch.attention_mask()[0]
            expected = expected | {"attn_visible": visible(case, expected)}
        expected = expected | {"context_block_list": expected["context_block_list"] or []}
        assert {name: array.tolist() for name, array in found.items()} == expected


def visible(case, expected):
    """Upstream's mask, less the slots of a partly filled context block that it wrongly exposes."""
    mask = np.array([[key == "1" for key in row] for row in expected["attn_visible"]])
    if case["partial_context_block_bug"]:
        context, query = expected["context_lens"][0], expected["query_lens"][0]
        mask[:query, context : context + -context % case["config"]["block_size"]] = False
    return mask.tolist()


@each_case("gaudi/decode_tensors")
def test_decode_tensors(case):
    config, expected = Config(**settings_of(case)), dict(case["expected"])
    requests = [
        new(str(index), 1, each["context_len"], 1, each["block_ids"]) for index, each in enumerate(case["requests"])
    ]
    if case["id"] == SHARED_UNDER_CONTIGUOUS:
        with pytest.raises(StepError, match="is also read by request"):
            planned(config, *requests)
        return
    if shape := ABOVE_EVERY_BUCKET.get(case["id"]):
        expected["shape"] = list(shape)
        for name, pad in (("block_list", config.num_blocks), ("block_groups", -1), ("block_usage", 1)):
            expected[name] = expected[name] + [pad] * (shape[2] - 24)

    (batch,) = planned(config, *requests).to_dict()["batches"]
    ids = {
        index * config.max_model_len + each["context_len"]: each["token_id"]
        for index, each in enumerate(case["requests"])
    }
    batch |= {"slot_mapping": batch["slot_mapping"][0], "token_ids": [ids.get(at, 0) for at in batch["token_indices"]]}
    assert {name: batch[name] for name in expected} == expected
    assert (batch["bucket_miss"] is None) == (expected["shape"] in case["decode_buckets"])


@each_case("gaudi/graph_bypass")
@pytest.mark.parametrize(
    ("rule", "revisions"), [("padded_tokens", ["pre780", "pr850", "pr888"]), ("with_context", ["main"])]
)
def test_graph_bypass(case, rule, revisions):
    """The rule of PR 780 counts the batch twice, and has no name here."""
    given = case["config"]
    config = Config(
        profile="gaudi",
        num_blocks=100,
        kv_groups=[{"block_size": given["block_size"]}],
        max_num_batched_tokens=given["max_num_batched_tokens"],
        max_cudagraph_capture_size=given["max_cudagraph_capture_size"],
        graph_mode="FULL" if given["lazy_mode"] and not given["enforce_eager"] else "NONE",
        graph_bypass=rule,
    )
    reason = REASON_CODES[why_bypass(padded_settings_of(config), case["shape"], case["phase"] == "decode")]
    assert {case["bypass"][revision] is not False for revision in revisions} == {reason is not None}
