"""Generated buckets, misses, and the faults that engines have shipped with them."""

import pytest

from slotwise.client import Config, ConfigError, StepError, connect, dispatch, read_gaudi_env
from slotwise.planner.layouts.padded.buckets.coverage import Gap, find_gaps
from tests.cases import known, new, step
from tests.padded.cases import batches, gaudi, groups, planned, prefills

LINEAR = {"VLLM_BUCKETING_STRATEGY": "lin"}
HUNDRED_ROWS = {"num_blocks": 1000, "max_num_seqs": 100, "max_model_len": 2048}


def decodes(count, context=5):
    return [new(str(row), 1, context, 1, [row]) for row in range(count)]


@pytest.mark.parametrize("strategy", ["exp", "lin", "pad"])
@pytest.mark.parametrize("count", [97, 100])
def test_the_fullest_batch_is_warmed(strategy, count):
    config = Config(profile="gaudi", bucketing={"strategy": strategy}, **HUNDRED_ROWS)
    (batch,) = planned(config, *decodes(count)).batches
    assert (batch.shape[0], batch.bucket_miss, connect("embedded", config).warnings) == (100, None, ())


def test_the_devices_own_linear_buckets_miss_the_fullest_batch_and_that_is_said():
    config = Config(**read_gaudi_env(LINEAR), **HUNDRED_ROWS)
    (batch,) = planned(config, *decodes(97)).batches
    assert (batch.shape, batch.bucket_miss) == ((100, 1, 160), "too_many_rows")
    assert "the fullest decode batch (100 rows) has no warmed bucket" in connect("embedded", config).warnings[0]
    assert Gap("decode", (97, 100), (1, 1), (1, 1600), False) in find_gaps(config)


@pytest.mark.parametrize("strategy", ["exp", "lin", "pad"])
def test_a_full_chunk_is_padded_to_the_budget_and_no_further(strategy):
    limits = {"max_num_batched_tokens": 16640, "max_model_len": 32768, "max_prefill_batch_size": 4}
    config = Config(profile="gaudi", num_blocks=1000, bucketing={"strategy": strategy}, **limits)
    (batch,) = planned(config, *prefills([(16640, 0)])).batches
    assert (batch.shape, batch.bucket_miss, batch.positions.size) == ((1, 16640, 0), None, 16640)
    assert max(rows * query for rows, query, _ in config.prompt_buckets) == 16640


def test_a_missed_shape_stays_within_the_token_budget():
    config = gaudi(prompt_buckets=[(1, 4, 0)], max_prefill_batch_size=8)
    assert groups(planned(config, *prefills([(5, 0)] * 3, 4))) == [([row], (1, 64, 0)) for row in range(3)]


@pytest.mark.parametrize(("contiguous", "top"), [(False, 22779), (True, 7593)])
def test_decode_buckets_are_bounded_by_the_cache(contiguous, top):
    config = Config(profile="gaudi", num_blocks=7593, max_model_len=40960, contiguous_pa=contiguous)
    assert max(blocks for _, _, blocks in config.decode_buckets) == top


def test_shared_blocks_above_the_top_bucket_get_a_counted_shape_that_covers_them():
    requests = [new(str(row), 1, 40, 1, [*range(10), 10 + row]) for row in range(4)]
    (batch,) = planned(gaudi(decode_buckets=[(4, 1, 16)]), *requests).batches
    assert (batch.shape, batch.bucket_miss, batch.block_groups.tolist().count(-1)) == (
        (4, 1, 128),
        "too_many_blocks",
        84,
    )


def test_a_miss_does_not_depend_on_earlier_misses():
    config = Config(profile="gaudi", num_blocks=64, prompt_buckets=[(1, 16, 0)])
    planner = connect("embedded", config)
    assert planner.plan(step(new("a", 300, 0, 300, [0, 1, 2]))).batches[0].shape == (1, 448, 0)
    assert planner.plan(step(new("b", 31, 0, 31, [3]))).batches[0].shape == (1, 128, 0)


@pytest.mark.parametrize(
    ("query", "context", "miss"), [(17, 0, "query_too_long"), (1, 17, "too_many_blocks"), (9, 4, "no_such_combination")]
)
def test_a_miss_says_why(query, context, miss):
    (batch,) = batches(gaudi(prompt_buckets=[(1, 8, 4), (1, 16, 0)]), *prefills([(query, context)], 4))
    assert batch["bucket_miss"] == miss


def test_without_bucketing_the_shape_is_the_need():
    config = Config(**read_gaudi_env({"VLLM_ENABLE_BUCKETING": "No"}), num_blocks=64)
    found = batches(config, new("p", 300, 130, 7, [1, 2]), *decodes(1))
    assert [(batch["shape"], batch["bucket_miss"]) for batch in found] == [
        ([1, 7, 2], "bucketing_disabled"),
        ([1, 1, 1], "bucketing_disabled"),
    ]


def test_sliced_attention_keeps_long_fresh_queries_to_whole_slices():
    settings = read_gaudi_env({"PT_HPU_SDPA_QKV_SLICE_MODE_FWD": "1", "VLLM_FUSEDSDPA_SLIDE_THLD": "2048"})
    config = Config(**settings, num_blocks=64)
    assert [query for _, query, blocks in config.prompt_buckets if query > 1536 and not blocks] == [2048, 4096, 8192]
    config = Config(**settings, num_blocks=64, prompt_buckets=[(1, 128, 0)])
    assert planned(config, *prefills([(2100, 0)])).batches[0].shape == (1, 3072, 0)


def test_a_merged_pass_takes_the_context_of_its_bucket():
    config = gaudi(merged_prefill=True, prompt_buckets=[(1, 8, 0), (1, 8, 4)])
    (batch,) = planned(config, *prefills([(3, 6)], 4)).batches
    assert (batch.shape, batch.bucket_miss) == ((1, 8, 4), None)


def test_variables_are_read_only_when_asked_for(monkeypatch):
    monkeypatch.setenv("VLLM_BUCKETING_STRATEGY", "pad")
    assert Config(profile="gaudi", num_blocks=64).bucketing.strategy == "exp"
    assert Config(**read_gaudi_env(), num_blocks=64).bucketing.strategy == "pad"


@pytest.mark.parametrize(
    ("name", "value"),
    [("VLLM_BUCKETING_STRATEGY", "linear"), ("VLLM_DECODE_BS_BUCKET_STEP", "0"), ("VLLM_PROMPT_BS_BUCKET_MAX", "4.0")],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(ConfigError, match=f"^{name}: "):
        read_gaudi_env(LINEAR | {name: value})


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"kv_groups": [{}, {}]}, "kv_groups"),
        ({"kv_groups": [{"sliding_window": 64}]}, "kv_groups"),
        ({"capture_sizes": [8]}, "capture_sizes"),
        ({"profile": "cuda", "contiguous_pa": True}, "contiguous_pa"),
        ({"profile": "cuda", "prompt_buckets": [(1, 8, 0)]}, "prompt_buckets"),
        ({"prefill_memory_budget": 1 << 30}, "num_kv_heads"),
        ({"num_kv_heads": 8, "head_size": 64, "fused_attention": False}, "num_heads"),
        ({"prompt_buckets": []}, "prompt_buckets"),
        ({"max_model_len": 100}, "prompt_buckets"),
        ({"prompt_buckets": [(1, 128)]}, "prompt_buckets.0.2"),
        ({"prompt_buckets": [(0, 128, 0)]}, "prompt_buckets.0.0"),
        ({"prompt_buckets": [(2, 128, 0)], "merged_prefill": True}, "prompt_buckets"),
        ({"decode_buckets": [(4, 2, 8)]}, "decode_buckets"),
        ({"bucketing": {"strategy": "lin", "decode_bs": {"min": 300}}}, "bucketing.decode_bs"),
        ({"bucketing": {"strategy": "pad", "decode_block": {"step": 1, "max": 2**31 - 1}}}, "bucketing.decode_block"),
        ({"bucketing": {"strategy": "lin", "prompt_query": {"step": 1}}}, "bucketing"),
        ({"num_blocks": 2**24, "slot_dtype": "int32"}, "slot_dtype"),  # Only the scratch block overflows.
        ({"num_blocks": 2**22, "contiguous_pa": True}, "num_blocks"),
    ],
)
def test_a_bad_config_names_its_field(settings, field):
    with pytest.raises(ConfigError) as refusal:
        Config(**({"profile": "gaudi", "num_blocks": 64} | settings))
    assert refusal.value.field == field


def test_a_config_survives_its_json_form():
    config = Config(profile="gaudi", num_blocks=900, num_spec_tokens=2, bucketing={"strategy": "pad"})
    assert Config.from_dict(config.to_dict()).to_dict() == config.to_dict()


def test_a_flat_config_sends_no_setting_of_the_padded_layout():
    assert not Config(num_blocks=8).to_dict().keys() & {"layout", "bucketing", "prompt_buckets", "contiguous_pa"}


@pytest.mark.parametrize("bucket", [(1, 2**30, 0), (1, 8, 2**30), (2**31 - 1,) * 3])
def test_a_step_that_pads_past_the_limits_is_refused_and_changes_nothing(bucket):
    planner = connect("embedded", gaudi(prompt_buckets=[bucket]))
    planner.plan(step(new("d", 1, 2, 1, [0])))
    with pytest.raises(StepError, match=r"request 'p': .*above the limit"):
        planner.plan(step(new("p", 3, 0, 3, [1]), finished=["d"]))
    assert planner.plan(step(known("d", 3, 1))).batches[0].slot_mapping[0, 0] == 3


def test_data_parallel_padding_is_refused():
    planner = connect("embedded", gaudi())
    agreed = step(agreed={"num_tokens": 4, "graph_mode": "FULL"})
    for call in (lambda: planner.plan(agreed), lambda: planner.dispatch(step()), lambda: dispatch(gaudi(), 4)):
        with pytest.raises(StepError, match="only in the flat layout"):
            call()


def test_variables_that_are_unset_or_unheeded_set_nothing():
    settings = read_gaudi_env({"VLLM_DECODE_BS_BUCKET_STEP": "0", "VLLM_DECODE_BS_BUCKET_PAD_PERCENT": "60"})
    assert (settings.keys(), settings["bucketing"]["decode_bs"]) == ({"profile", "bucketing", "graph_bypass"}, {})


def test_the_limit_counts_only_buckets_within_the_token_budget():
    config = Config(**read_gaudi_env(LINEAR | {"VLLM_PROMPT_BS_BUCKET_MAX": "5"}), num_blocks=4096)
    assert (
        len(config.prompt_buckets) == (64 + 32 + 21 + 16 + 12) * 1023 + 5
    )  # Only the shortest query has a 1,024th context.
