"""What is read from each kind of engine, and what is said when it cannot be."""

import logging
import sys
from types import SimpleNamespace

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.planner.settings.kv_group import KVGroup
from slotwise.vllm.observe.engines import UnknownEngineError, recognise
from slotwise.vllm.observe.observer import Observer
from slotwise.vllm.plugin import register
from tests.cases import config, known, new
from tests.commands import eventually
from tests.observe.engines import GaudiRunner, Runner, V1Runner, observe, spec_of, worker
from tests.scheduler_outputs import scheduler_output

FLAT = config(capture_sizes=[1, 2, 4, 8])
PADDED = config(
    profile="gaudi", max_prefill_batch_size=2, prompt_buckets=[(2, 8, 0)], decode_buckets=[(2, 1, 4), (2, 1, 32)]
)


@pytest.fixture(scope="module")
def own_sidecar():
    with local_sidecar() as running:
        yield running


@pytest.fixture
def counted(own_sidecar):
    """Observes steps, each with a function that plays the runner's part, and gives the counters that rose."""

    def run(engine, *steps):
        before, observer = own_sidecar.scrape(), Observer(own_sidecar.target, engine)
        for requests, play in steps:
            engine.model_runner.scheduler_output = scheduler_output({"requests": requests})
            observer.before_step(engine.model_runner.scheduler_output)
            play(engine.model_runner)
        observer._session._finish_step()

        def risen():
            rises = {key: value - before.get(key, 0) for key, value in own_sidecar.scrape().items()}
            rises = {" ".join(key).removeprefix("slotwise_"): rise for key, rise in rises.items() if rise}
            return sum(rise for key, rise in rises.items() if key.startswith("observed_steps")) == len(steps) and rises

        rises = eventually(risen)
        observer.close()
        return rises

    return run


def ran(mode, size):
    return lambda runner: runner._determine_batch_execution_and_padding(mode, size)


def pick(rises, *prefixes):
    return {key: rise for key, rise in rises.items() if key.startswith(prefixes)}


@pytest.mark.parametrize(
    ("shape", "ranks", "padding", "passes", "mismatches"),
    [
        (("PIECEWISE", 4), 1, {"graph": 1}, "PIECEWISE none", 0),
        (("PIECEWISE", 8), 1, {"graph": 5}, "PIECEWISE none", 1),
        (("NONE", 3), 1, {}, "NONE engine_choice", 1),
        (("PIECEWISE", 8), 2, {"graph": 1, "data_parallel": 4}, "PIECEWISE none", 0),
        (("NONE", 3), 2, {}, "NONE data_parallel", 0),
        (("FULL", 2), 1, {"graph": 1}, "PIECEWISE none", 1),  # Too small to be true.
    ],
)
def test_the_shape_that_ran_is_counted_and_compared(counted, shape, ranks, padding, passes, mismatches):
    rises = counted(worker(FLAT, data_parallel_size=ranks), ([new("a", 3, 0, 3, [1])], ran(*shape)))
    assert pick(rises, "padding_tokens") == {f"padding_tokens_total {cause}": n for cause, n in padding.items()}
    assert pick(rises, "forward") == {f"forward_passes_total {passes}": 1}
    assert rises.get("observed_mismatches_total", 0) == mismatches


def test_a_dummy_pass_between_steps_is_not_taken_for_a_step(counted):
    rises = counted(
        worker(FLAT), ([new("a", 3, 0, 3, [1])], lambda runner: [ran("PIECEWISE", n)(runner) for n in (4, 8)])
    )
    assert pick(rises, "padding_tokens", "observed_mis") == {"padding_tokens_total graph": 1}


def test_gaudi_counts_the_need_after_defragmenting_and_a_kept_fallback_as_a_miss(counted):
    engine = worker(config(**PADDED.to_dict() | {"contiguous_pa": True}), GaudiRunner)
    both, dummy = ([("a", 0, 3), ("b", 0, 5)], (2, 5, 0), (2, 8, 0)), ([("-1", 0, 128)], (1, 128, 0), (1, 128, 0))
    long = [("c", 0, 9)], (1, 9, 0), (1, 32, 0)
    rises = counted(
        engine,
        ([new("a", 3, 0, 3, [20]), new("b", 5, 0, 5, [21, 22])], lambda runner: runner.run([both, dummy])),
        # By the scheduler's ids the list would need 23 entries.
        (
            [known("a", 3, 1), known("b", 5, 1), new("c", 9, 0, 9, [1, 2, 3])],
            lambda runner: runner.run([long], [([("a", 3, 1), ("b", 5, 1)], 4, (2, 1, 4))]),
        ),
    )
    assert pick(rises, "padding_tokens", "padding_kv", "kv_blocks", "bucket_misses", "observed_mis") == {
        "padding_tokens_total query_length": 8 + 23,
        "kv_blocks_total decode": 3,
        "padding_kv_blocks_total decode": 1,
        "bucket_misses_total prefill": 1,
        "observed_mismatches_total": 1,
    }


@pytest.mark.parametrize(("contiguous", "real", "listed"), [(False, 3 * 1 + 1 * 2, 9), (True, 1 + 2, 4)])
def test_gaudi_lists_a_requests_blocks_once_for_each_draft_unless_contiguous(counted, contiguous, real, listed):
    settings = {"contiguous_pa": contiguous, "num_spec_tokens": 2, "decode_buckets": [(6, 1, 32)]}
    prompts = [("a", 0, 1), ("b", 0, 5)], (2, 5, 0), (2, 8, 0)
    rises = counted(
        worker(config(**PADDED.to_dict() | settings), GaudiRunner),
        ([new("a", 1, 0, 1, [1]), new("b", 5, 0, 5, [2, 3])], lambda runner: runner.run([prompts])),
        (
            [known("a", 1, 3) | {"num_draft_tokens": 2}, known("b", 5, 1)],
            lambda runner: runner.run([], [([("a", 1, 3), ("b", 5, 1)], listed, (6, 1, 32))]),
        ),
    )
    assert pick(rises, "kv_blocks", "padding_kv") == {
        "kv_blocks_total decode": real,
        "padding_kv_blocks_total decode": 32 - real,
    }


def test_gaudi_counts_context_in_the_buckets_blocks_and_passes_over_a_dummy_decode(counted):
    engine = worker(config(**PADDED.to_dict() | {"prompt_buckets": [(1, 8, 2)]}), GaudiRunner)
    engine.model_runner.attn_block_size = 2  # Two to a block.
    passes = [([("a", 4, 3)], (1, 3, 1), (1, 8, 4))], [([("-1", 128, 1)], 4, (2, 1, 4))]
    rises = counted(engine, ([new("a", 7, 4, 3, [1, 2])], lambda runner: runner.run(*passes, is_dummy=True)))
    assert pick(rises, "kv_blocks", "padding_kv", "observed_mis") == {
        "kv_blocks_total extend": 1,
        "padding_kv_blocks_total extend": 1,
    }


def test_gaudi_is_observed_in_lazy_mode_without_graphs(counted, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    engine, prompt = worker(PADDED, GaudiRunner), ([("a", 0, 3)], (1, 3, 0), (2, 8, 0))
    engine.model_runner.model_config.enforce_eager, engine.model_runner.max_cudagraph_capture_size = True, 0
    rises = counted(engine, ([new("a", 3, 0, 3, [1])], lambda runner: runner.run([prompt])))
    assert pick(rises, "forward") == {"forward_passes_total NONE graphs_disabled": 1}


def test_a_runner_without_a_watched_method_is_modelled(counted, caplog):
    engine = worker(FLAT)
    engine.model_runner._determine_batch_execution_and_padding = None
    assert counted(engine, ([new("a", 3, 0, 3, [1])], repr))["padding_tokens_total graph"] == 1
    assert "it has no _determine_batch_execution_and_padding" in caplog.text


def test_tables_above_the_sidecars_limit_leave_out_only_the_blocks(counted, caplog):
    engine = worker(FLAT)
    engine.vllm_config.model_config.max_model_len, engine.vllm_config.scheduler_config.max_num_seqs = 10**7, 1024
    rises = counted(engine, ([new("a", 3, 0, 3, [1])], ran("PIECEWISE", 4)))
    assert pick(rises, "padding_tokens", "kv_blocks") == {"padding_tokens_total graph": 1}
    assert "their blocks are not counted" in caplog.text


def test_a_dense_models_data_parallel_ranks_are_engines_of_their_own():
    ranks = [worker(FLAT, data_parallel_rank=0, data_parallel_index=index) for index in (0, 1)]
    assert len({recognise(rank).config.engine_id for rank in ranks}) == 2


def test_models_whose_steps_it_cannot_follow_are_named():
    pooling, diffusion = worker(PADDED, GaudiRunner), worker(FLAT)
    pooling.model_runner.is_pooling_model = diffusion.vllm_config.diffusion_config = True
    for engine, kind in ((pooling, "pooling models"), (diffusion, "diffusion models")):
        with pytest.raises(UnknownEngineError, match=kind):
            recognise(engine)


def test_trimmed_drafts_and_gaudis_window_lists_are_gaps():
    drafting, windowed = worker(config(num_spec_tokens=2)), worker(PADDED, GaudiRunner)
    assert (len(recognise(drafting).gaps), recognise(windowed).gaps) == (1, [])
    drafting.vllm_config.speculative_config.method, windowed.model_runner.interleaved_sliding_window = "ngram_gpu", 512
    assert ("trims" in recognise(drafting).gaps[1], "windowed" in recognise(windowed).gaps[0]) == (True, True)


@pytest.mark.parametrize(
    ("setting", "gap"),
    [
        ({"enable_adaptive_verification": True}, "adaptive verification"),
        ({"uses_dynamic_speculative_decoding": lambda: True}, "dynamic speculation"),
    ],
)
def test_drafts_of_varying_length_are_a_gap(setting, gap):
    engine = worker(config(num_spec_tokens=2))
    vars(engine.vllm_config.speculative_config).update(setting)
    assert recognise(engine).gaps[-1].startswith(gap)


def test_the_standalone_cpu_runner_has_no_graphs_and_no_padding(counted):
    engine = worker(FLAT, type("StandaloneCPUModelRunner", (Runner,), {}))
    rises = counted(engine, ([new("a", 3, 0, 3, [1])], repr))
    assert pick(rises, "forward", "padding_tokens") == {"forward_passes_total NONE graphs_disabled": 1}


def test_gaudi_counts_the_group_of_full_attention_and_not_a_chunked_one_before_it():
    engine = worker(PADDED, GaudiRunner)
    chunked = SimpleNamespace(kv_cache_spec=spec_of(KVGroup(block_size=4, attention_chunk_size=8)))
    engine.model_runner.kv_cache_config.kv_cache_groups.insert(0, chunked)
    assert recognise(engine).kept_groups == [1]


def test_a_runner_whose_shapes_cannot_be_read_is_modelled_and_not_disturbed(counted, caplog):
    engine = worker(FLAT)
    engine.model_runner._determine_batch_execution_and_padding = lambda: "something new"
    results = []
    rises = counted(
        engine,
        ([new("a", 3, 0, 3, [1])], lambda runner: results.append(runner._determine_batch_execution_and_padding())),
    )
    assert (results, rises["padding_tokens_total graph"]) == (["something new"], 1)
    assert "cannot read _determine_batch_execution_and_padding" in caplog.text


@pytest.mark.parametrize("kept", [0, 1])
def test_kv_groups_that_are_not_modelled_are_left_out(counted, caplog, kept):
    engine = worker(FLAT)
    groups = engine.model_runner.kv_cache_config.kv_cache_groups
    groups[:] = [SimpleNamespace(kv_cache_spec=SimpleNamespace(block_size=4)), *groups[:kept]]
    first = new("a", 4, 0, 4, [1]) | {"block_ids": [[9] * 500, [1]][: 1 + kept]}
    second = known("a", 4, 1) | {"new_block_ids": [[], [2]][: 1 + kept]}
    rises = counted(engine, ([first], ran("PIECEWISE", 4)), ([second], ran("FULL", 1)))
    assert (rises["observed_steps_total counted"], rises.get("kv_blocks_total decode", 0)) == (2, 2 * kept)
    assert "some of this model's KV groups" in caplog.text


def test_after_a_step_that_the_sidecar_refuses_counting_goes_on(own_sidecar, caplog):
    before, observer = own_sidecar.scrape(), Observer(own_sidecar.target, worker(FLAT))

    def rise(*key):
        return own_sidecar.scrape()[key] - before[key]

    observe(
        observer, [{"requests": [new("a", 3, 0, 3, [1]), new("b", 5, 0, 5, [2])]}, {"requests": [], "finished": ["b"]}]
    )
    eventually(lambda: observer._session._reporter.broken_epoch == 0 and not observer._session._reporter.is_away)
    observe(observer, [{"requests": [known("a", 3, 1)]}, {"requests": []}])
    eventually(lambda: rise("slotwise_tokens_total", "decode") == 1)
    assert rise("slotwise_observed_steps_total", "refused") >= 1
    assert "such as this one: request 'b'" in caplog.text
    observer.close()


def test_only_an_engines_first_rank_reports(caplog, tmp_path):
    caplog.set_level(logging.INFO)
    assert Observer(f"unix://{tmp_path}/absent", worker(FLAT, rank=3, tensor_parallel_size=4))._session is None
    assert "through its first rank" in caplog.text


@pytest.mark.parametrize(
    ("target", "engine", "said"),
    [
        ("unix://{}/absent", worker(FLAT, Runner), "and not tests.observe.engines.Runner"),
        ("unix://{}/absent", SimpleNamespace(), "cannot read its config"),
        ("/run/socket", worker(FLAT), "'/run/socket' is neither unix:///path nor host:port"),
    ],
)
def test_it_says_why_it_is_not_observing(caplog, tmp_path, target, engine, said):
    observer = Observer(target.format(tmp_path), engine)
    observer.before_step(None)
    observer.close()
    assert ("is not observing" in caplog.text, said in caplog.text) == (True, True)


def test_a_step_that_cannot_be_read_stops_observing_and_not_the_engine(own_sidecar, caplog):
    observer = Observer(own_sidecar.target, worker(FLAT))
    for _ in range(2):
        observer.before_step(object())
    observer.close()
    assert caplog.text.count("has stopped observing") == 1


def test_what_is_not_modelled_is_said_once(own_sidecar, caplog):
    engine = worker(FLAT, data_parallel_size=2)
    engine.vllm_config.lora_config = engine.vllm_config.model_config.is_multimodal_model = True
    observer = Observer(own_sidecar.target, engine)
    observe(observer, [{"requests": []}] * 3)
    observer.close()
    assert [caplog.text.count(gap) for gap in ("LoRA", "encoders", "data-parallel")] == [1, 1, 1]


@pytest.mark.parametrize(("module", "profile"), [("worker.model_runner_v1", "ascend"), ("_310p.runner", "ascend-310p")])
def test_ascend_is_known_by_its_runners_module(module, profile):
    members = {"__module__": f"vllm_ascend.{module}", "_pad_for_sequence_parallelism": lambda _, count: 2 * count}
    found = recognise(worker(config(kv_groups=[{"block_size": 128}]), type("NPUModelRunner", (V1Runner,), members)))
    assert (found.config.profile, found.config.sequence_parallel_size) == (profile, 2)


def test_the_plugin_says_so_where_there_is_no_worker_to_wrap(monkeypatch, caplog, tmp_path):
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.worker_base", None)
    register()
    assert not caplog.text
    monkeypatch.setenv("SLOTWISE_OBSERVE", f"unix://{tmp_path}/absent")
    monkeypatch.setenv("SLOTWISE_OBSERVE_TOLD", "1")  # Or a process would try to tell a sidecar until the tests end.
    register()
    assert "cannot observe this release" in caplog.text
