"""The adapter on objects that have only a release's own names, which shows that it guards those that come and go."""

from types import SimpleNamespace

import pytest

from slotwise.vllm.adapter.outputs import listed_columns
from slotwise.vllm.observe.engines import recognise
from tests.cases import config
from tests.observe.engines import vllm_config
from tests.releases.names import CACHE, CPU, OWNERS, V1, V2

KINDS = {
    "FullAttention": {},
    "SlidingWindow": {"sliding_window": 8},
    "ChunkedLocalAttention": {"attention_chunk_size": 16},
    "Mamba": {"num_speculative_blocks": 2},
    "RSWA": {},
}


@pytest.fixture
def source(source_of, release):
    return source_of(release)


def trimmed(source, owner, **members):
    return SimpleNamespace(**{name: value for name, value in members.items() if source.has(f"{owner}.{name}")})


def kv_group(source, kind, params):
    if source.has(CACHE + "KVCacheGroup"):
        manager = type(f"{kind}Manager", (), {})
        manager_config = trimmed(source, OWNERS["manager_config"], params=SimpleNamespace(**params))
        members = {"block_size": 4, "dcp_sharded": True, "manager_cls": manager, "manager_config": manager_config}
        return trimmed(source, OWNERS["group"], prefix_replay_tokens=0, uses_slot_mapping=True, **members)
    spec = trimmed(source, f"{CACHE}{kind}Spec", block_size=4, dcp_sharded=True, **params)
    base = type("FullAttentionSpec", (SimpleNamespace,), {}) if kind == "RSWA" else SimpleNamespace
    return SimpleNamespace(kv_cache_spec=type(f"{kind}Spec", (base,), {})(**vars(spec)))


def worker(source, runner_class):
    mode, whole = SimpleNamespace(name="FULL_AND_PIECEWISE"), vllm_config(config(num_spec_tokens=2))
    whole.use_v2_model_runner = runner_class != V1
    whole.speculative_config = trimmed(source, OWNERS["speculation"], **vars(whole.speculative_config))
    whole.compilation_config = trimmed(
        source,
        OWNERS["compilation"],
        cudagraph_mode=mode,
        cudagraph_capture_sizes=[3, 6, 16],
        prefill_cudagraph_capture_token_sizes=[16],
        decode_cudagraph_capture_request_sizes=[1, 2],
        max_decode_cudagraph_capture_tokens=12,
    )
    groups = [kv_group(source, kind, params) for kind, params in KINDS.items()]
    members = trimmed(
        source,
        runner_class,
        kv_cache_config=SimpleNamespace(num_blocks=64, kv_cache_groups=groups),
        cudagraph_manager=SimpleNamespace(cudagraph_mode=mode),
        cudagraph_dispatcher=SimpleNamespace(cudagraph_mode=mode),
        reorder_batch_threshold=1,
    )
    runner = type(runner_class.split(":")[1], (SimpleNamespace,), {})(**vars(members))
    return SimpleNamespace(model_runner=runner, vllm_config=trimmed(source, OWNERS["vllm_config"], **vars(whole)))


def test_each_runner_of_a_release_is_recognised(source, release):
    is_new = tuple(map(int, release.split(".")[:2])) >= (0, 34)
    for runner_class in (V2, CPU if is_new else V1):
        engine = recognise(worker(source, runner_class))
        found = engine.config
        assert found.profile == ("cuda" if runner_class == V1 else "cuda-v2")
        assert [
            (group.sliding_window, group.attention_chunk_size, group.recurrent, group.num_speculative_blocks)
            for group in found.kv_groups
        ] == [(None, None, False, 0), (8, None, False, 0), (None, 16, False, 0), (None, None, True, 2)]
        assert engine.kept_groups == [0, 1, 2, 3]
        if runner_class == CPU:
            assert found.graph_mode == "NONE"
        else:
            assert found.capture_sizes == (3, 6, 16)
            lists = found.prefill_cudagraph_capture_token_sizes, found.decode_cudagraph_capture_request_sizes
            assert (*lists, found.max_decode_cudagraph_capture_tokens) == (
                ((16,), (1, 2), 12) if is_new else (None,) * 3
            )


def test_a_step_of_a_release_is_read(source):
    is_cut = source.has(OWNERS["request"] + ".prompt_embeds_offset")
    prompt = {"prompt_token_ids": None, "prompt_embeds": [0.5] * (1 if is_cut else 5), "prompt_len": 5}
    progress = {"prefill_token_ids": [0] * 5, "num_computed_tokens": 4, "block_ids": ([1, 2],)}
    counts = {"num_computed_tokens": [7], "num_output_tokens": [3]}
    output = trimmed(
        source,
        OWNERS["scheduler_output"],
        scheduled_new_reqs=[trimmed(source, OWNERS["request"], req_id="b", **prompt, **progress)],
        scheduled_cached_reqs=trimmed(
            source, OWNERS["cached"], req_ids=["a"], resumed_req_ids=set(), new_block_ids=[None], **counts
        ),
        num_scheduled_tokens={"a": 1, "b": 1},
    )
    assert listed_columns(output) == (["a", "b"], [3, 0], [7, 4], [None, ([1, 2],)], {1: 5})
