"""The rules by which engines load, warm and run shapes. The vectors come from tests/gaudi_host/judge.py."""

import gzip
import json

import pytest

from slotwise.analysis.replay import replay
from slotwise.analysis.tuning.bucket_tuner import lookup_of
from slotwise.analysis.tuning.fit import with_shapes
from slotwise.analysis.tuning.reach import bias_entries, warmed_prompts
from slotwise.analysis.workloads import SimulatedWorkload, as_the_engine_runs, load_workload
from slotwise.client import Config, ConfigError, connect, dispatch, read_gaudi_env
from slotwise.planner.layouts import layout_of
from slotwise.planner.layouts.padded.buckets.coverage import find_gaps
from slotwise.planner.layouts.padded.executed import ExecutedPass
from slotwise.vllm.gaudi.slicing import guard_bucket_file
from tests.cases import new
from tests.padded.cases import gaudi, planned
from tests.streams import VECTORS
from tests.tuning.legal_loads import MODELS, edge_loads, random_settings, tuned_shapes
from tests.tuning.loads import (
    CUDA,
    FRAGMENTED,
    GAUDI,
    MISSING,
    histogram_of,
    long_prompts,
    trace,
    tuned,
    write_json,
    write_recording,
    write_trace,
)

ENGINE = json.loads(gzip.decompress((VECTORS.parent / "gaudi" / "warm_up.json.gz").read_bytes()))
SLICING = "VLLM_HPU_FSDPA_SLICE_ENABLED"


@pytest.mark.parametrize("recorded", ENGINE["lookups"])
def test_a_need_runs_in_the_engines_shape_and_is_warmed_when_the_engine_has_warmed_it(recorded):
    look_up = lookup_of(Config(**recorded["config"]))
    for kind, need, num_read, warmed_shape in recorded["cases"]:
        shape, is_warmed = look_up(kind, need, num_read)
        assert (is_warmed and list(shape)) == warmed_shape, need


def test_a_trace_under_contiguous_attention_runs_in_the_shapes_of_the_engines_defragmenter():
    workload = SimulatedWorkload(trace(), FRAGMENTED)
    planner, stats_of = connect("embedded", workload.config), as_the_engine_runs(workload)
    shapes, num_shortened = [], 0
    for _, fields, step in workload.steps():
        passes = stats_of(fields, plan := planner.plan(step)).passes
        shapes.append(sorted([each.phase, *each.shape] for each in passes))
        num_shortened += passes[-1].need < plan.batches[-1].need
    assert shapes == [*map(sorted, ENGINE["defragmented"])]
    assert min(num_shortened, workload.simulation()["preemptions"]) > 0


@pytest.mark.parametrize("seed", range(24))
def test_tuned_buckets_warm_every_load_that_was_warmed_and_take_no_more_memory(seed):
    present = Config(**random_settings(seed))
    configs = present, with_shapes(present, tuned_shapes(present, seed))
    (chunks, groups, decodes), size = edge_loads(*configs), present.capacity.block_size
    loads = [("prefill", (1, query, -(-context // size))) for context, query in chunks]
    loads += [("prefill", (rows, query, 0)) for rows, query in groups]
    loads += [("decode", (rows, 1, length), num_read) for rows, num_read, length in decodes]
    before, after = map(lookup_of, configs)

    assert [load for load in loads if before(*load)[1] and not after(*load)[1]] == []
    bias = [max(bias_entries(each, bucket) for bucket in warmed_prompts(each)) for each in configs]
    assert bias[1] <= bias[0]
    assert max(bucket[2] for bucket in configs[1].decode_buckets) <= max(bucket[2] for bucket in present.decode_buckets)


def test_larger_buckets_come_only_when_asked_for(tmp_path):
    path = write_recording(tmp_path / "steps", GAUDI, trace())
    usual, larger = tuned(path), tuned(path, "--allow-larger-buckets")
    assert usual["after"]["largest_bias_bytes"] <= usual["before"]["largest_bias_bytes"]
    assert larger["after"]["largest_bias_bytes"] > larger["before"]["largest_bias_bytes"]


def test_a_contiguous_decode_takes_its_rows_and_its_list_from_different_buckets():
    config = gaudi(contiguous_pa=True, decode_buckets=[(2, 1, 8), (4, 1, 48)])
    plan = planned(config, new("a", 1, 1, 1, [20]))
    assert (plan.batches[0].shape, plan.batches[0].bucket_miss) == ((2, 1, 48), "never_warmed")
    assert ("decode", (1, 2), (1, 1), (9, 48), False, True) in find_gaps(config)


@pytest.mark.parametrize(
    ("shape", "told", "is_miss"),
    [((2, 1, 48), None, True), ((2, 1, 8), None, False), ((2, 1, 8), False, True), ((2, 1, 48), True, False)],
)
def test_an_observed_pass_is_a_miss_when_its_shape_was_not_warmed(shape, told, is_miss):
    config = gaudi(contiguous_pa=True, decode_buckets=[(2, 1, 8), (4, 1, 48)])
    ran = [ExecutedPass("decode", 1, 1, 1, (1, 1, 3), shape, told)]
    stats, _ = layout_of(config).as_executed(planned(config, new("a", 1, 1, 1, [20])).stats(), ran)
    assert stats.passes[0].is_miss is is_miss


@pytest.mark.parametrize(("warms_every_bucket", "miss"), [(False, "never_warmed"), (True, None)])
def test_only_the_first_bucket_past_the_longest_context_is_warmed(warms_every_bucket, miss):
    config = gaudi(prompt_buckets=[(1, 64, 16), (1, 64, 24)], warms_every_bucket=warms_every_bucket)
    (batch,) = planned(config, new("a", 100, 80, 20, list(range(25)))).batches
    assert (batch.shape, batch.bucket_miss) == ((1, 64, 24), miss)
    assert (("prefill", (1, 1), (1, 64), (17, 24), False, True) in find_gaps(config)) == bool(miss)


def test_contiguous_attention_is_off_unless_its_variable_is_set():
    assert not Config(**read_gaudi_env({}), num_blocks=64).contiguous_pa


@pytest.mark.parametrize("model", MODELS[3:], ids=["Granite 4.0-H", "Qwen3.5", "prompts in the cache's blocks"])
def test_a_hybrid_is_tuned_in_whole_chunks_and_in_the_runners_blocks(tmp_path, model):
    settings = model | {"profile": "gaudi", "num_blocks": 300, "max_num_batched_tokens": 2048, "max_model_len": 8192}
    requests = [each._replace(num_prompt_tokens=13 * each.num_prompt_tokens) for each in trace()]
    path = write_recording(tmp_path / "steps", settings, requests)
    report = tuned(path, "--out", tmp_path / "out", "--force")

    assert all(query % model["mamba_chunk_size"] == 0 for _, query, _ in report["prompt_buckets"])
    assert report["after"]["waste"]["prompt_tokens"] <= report["before"]["waste"]["prompt_tokens"]
    # Replay verifies each plan's arrays.
    replayed = replay(load_workload(path, {"bucket_file": str(tmp_path / "out")}, None), "embedded", lambda: None)
    assert sum(replayed["bucket_misses"].values()) == 0


def test_a_query_that_is_not_whole_chunks_is_refused():
    with pytest.raises(ConfigError, match=r"\[1, 24, 0\] has a query that is not whole chunks of 16"):
        gaudi(mamba_chunk_size=16, prompt_buckets=[(1, 24, 0)])


@pytest.mark.parametrize("contiguous", [False, True])
def test_lists_name_kernel_blocks(contiguous):
    config = gaudi(kv_groups=[{"block_size": 12, "kernel_block_size": 4}], contiguous_pa=contiguous)
    prefill, decode = planned(config, new("p", 20, 13, 7, [5, 1]), new("d", 13, 13, 1, [0, 2])).batches
    assert prefill.block_list.tolist() == [15, 16, 17, 3]
    assert decode.block_list[decode.block_groups >= 0].tolist() == [0, 1, 2, 6]
    assert decode.need == (1, 1, 7 if contiguous else 4)


@pytest.mark.parametrize(("variables", "bypasses"), [({"PT_HPU_LAZY_MODE": "1"}, True), ({}, False), (None, True)])
def test_a_long_context_runs_without_a_graph_in_lazy_mode(tmp_path, variables, bypasses):
    settings = GAUDI | ({} if variables is None else read_gaudi_env(variables))
    report = tuned(write_trace(tmp_path / "trace", trace()), "--config", write_json(tmp_path / "config", settings))
    assert (report["before"]["without_graph"] > 0) == bypasses


@pytest.mark.parametrize(("given", "tokens", "size"), [([1, 2, 4, 8, 16], 6, 6), (None, 27, 33)])
def test_ascend_rounds_its_sizes_up_to_whole_decodes(given, tokens, size):
    config = Config(profile="ascend", num_blocks=64, num_spec_tokens=2, max_num_seqs=32, capture_sizes=given)
    shape = dispatch(config, tokens, uniform_decode=True)
    assert (shape.graph_mode, shape.num_tokens_after_padding) == ("FULL", size)


@pytest.mark.parametrize("drafts", [0, 2])
def test_ascend_with_shared_experts_keeps_every_tuned_size(tmp_path, drafts):
    settings = CUDA | {"profile": "ascend", "capture_size_multiple": 4, "num_spec_tokens": drafts}
    report = tuned(write_recording(tmp_path / "steps", settings, trace()))
    assert {size % (4 * (1 + drafts)) for size in report["capture_sizes"]} == {0}
    assert dispatch(Config(**settings, capture_sizes=[1, 2, 12]), 1).num_tokens_after_padding == 12


def test_the_waste_under_pcp_is_that_of_a_replay(tmp_path):
    path = write_recording(tmp_path / "steps", CUDA | {"profile": "ascend", "pcp_size": 2}, trace())
    report = tuned(write_json(tmp_path / "shapes", histogram_of(path).to_dict()))
    sizes = {"capture_sizes": report["capture_sizes"]}
    for scored, settings in (report["before"], {}), (report["after"], sizes):
        replayed = replay(load_workload(path, settings, None), "embedded", lambda: None)
        assert scored["waste"]["tokens"] == replayed["waste"]["tokens"] > 0.05


@pytest.mark.parametrize("variables", [{"VLLM_BUCKETING_STRATEGY": "pad"}, {SLICING: "true"}])
def test_the_plugin_turns_slicing_off_for_a_tuned_file_and_for_no_other(tmp_path, variables, caplog):
    tuned(write_recording(tmp_path / "steps", GAUDI, trace()), "--out", tmp_path / "tuned")
    (tmp_path / "own").write_text("(1, 128, 0)\n(1, 1, 8)\n")
    for name, expected in ("own", variables.get(SLICING)), ("absent", variables.get(SLICING)), ("tuned", "false"):
        environ = variables | {"VLLM_BUCKETING_FROM_FILE": str(tmp_path / name)}
        guard_bucket_file(environ)
        assert environ.get(SLICING) == expected
    assert caplog.text.count("turns sliced attention off") == 1


def test_a_missed_prompt_shape_takes_later_prompts_as_in_the_stock_runner(tmp_path):
    """The figures are vllm-gaudi's own, from the last case of tests/gaudi_host/test_judge.py."""
    report = tuned(
        write_trace(tmp_path / "trace", long_prompts()), "--config", write_json(tmp_path / "config", MISSING)
    )
    found = [
        (each["misses"], each["without_graph"], sum(each["padding_tokens"].values()))
        for each in (report["before"], report["after"])
    ]
    assert found == [(24, 24, 134_719), (13, 29, 114_988)]


def test_replay_counts_those_prompts_too():
    workload = SimulatedWorkload(long_prompts(), MISSING)
    planner, stats_of, forgetful, stock = connect("embedded", workload.config), as_the_engine_runs(workload), 0, 0
    for _, fields, step in workload.steps():
        stats = stats_of(fields, plan := planner.plan(step))
        if workload.done >= workload.total // 2:
            forgetful += sum(each.is_miss for each in plan.stats().passes)
            stock += sum(each.is_miss for each in stats.passes)
    assert forgetful < stock == 24
