"""Models of random weights are cheap enough for every layout and architecture."""

import random
from types import SimpleNamespace

import pytest

from slotwise.client import Config, ConfigError, Step, StepError, connect
from tests.paged.hard_run import TIGHT, hard_run
from tests.paged.reference import greedy, needs_transformers

pytestmark = needs_transformers

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,  # Large, so that every token of the context counts.
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_rng = random.Random(0)
_tokens = _rng.choices(range(1, 97), k=24)
PROMPTS = [_tokens[: _rng.choice([0, 0, 17, 24])] + _rng.choices(range(1, 97), k=1 + 2 * index) for index in range(16)]


def tiny(kind, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings)).eval()


def paged(module):
    from slotwise.paged import PagedModel

    return PagedModel(module)


@pytest.fixture(scope="module")
def llama():
    module = tiny("llama")
    expected = greedy(module, PROMPTS, 8)
    return paged(module), expected


@pytest.mark.parametrize(
    "settings",
    [
        {"profile": "cuda"},
        {"profile": "cuda-v2"},
        {"profile": "cuda", "graph_mode": "FULL", "kv_groups": [{"block_size": 8, "kernel_block_size": 2}]},
        {"profile": "ascend"},
        {"profile": "gaudi"},
        {"profile": "gaudi", "max_prefill_batch_size": 4, "max_num_batched_tokens": 64, "always_one_logit": True},
        {"profile": "gaudi", "merged_prefill": True},
        {"profile": "gaudi", "contiguous_pa": True},
    ],
    ids=lambda settings: "-".join([settings["profile"], *list(settings)[1:2]]),
)
def test_every_layout_gives_the_tokens_of_transformers(llama, settings):
    model, expected = llama
    outputs, seen = hard_run(model, "embedded", TIGHT | settings, PROMPTS, 8)
    assert outputs == expected
    assert seen >= {"chunked prefill", "preemption", "padding"}


@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen3", {"head_dim": 16}), ("gpt_neox", {}), ("mistral", {"sliding_window": 64})]
)
def test_other_architectures_need_no_code(kind, settings):
    module = tiny(kind, **settings)
    expected = greedy(module, PROMPTS[:4], 4)
    assert hard_run(paged(module), "embedded", TIGHT, PROMPTS[:4], 4)[0] == expected


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("bloom", {}, "attention interface"),
        ("gemma2", {}, "softcap"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("llama", {"dtype": "bfloat16"}, "not float32"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(kind, settings, cause):
    with pytest.raises(ConfigError, match=f"model: the paged worker cannot run .*{cause}"):
        paged(tiny(kind, **settings))


def test_a_model_whose_tokens_meet_outside_attention_is_refused():
    module = tiny("llama")
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with pytest.raises(ConfigError, match="its logits change"):
        paged(module)


@pytest.mark.parametrize(
    "settings",
    [{"num_spec_tokens": 1}, {"dcp_size": 2}, {"kv_groups": [{}, {}]}, {"kv_groups": [{"sliding_window": 16}]}],
    ids=str,
)
def test_a_config_that_the_worker_cannot_run_is_refused(llama, settings):
    from slotwise.paged import PagedWorker

    with pytest.raises(ConfigError) as refusal:
        PagedWorker(llama[0], SimpleNamespace(config=Config.from_dict(TIGHT | settings)))
    assert refusal.value.field in settings


def test_a_sliding_window_limits_the_length():
    with pytest.raises(ConfigError, match="max_model_len: 64 is above the 16"):
        hard_run(paged(tiny("mistral", sliding_window=16)), "embedded", TIGHT, PROMPTS, 1)


def test_a_bad_prompt_changes_nothing_and_a_stop_token_ends_its_request(llama):
    from slotwise.paged import PagedWorker, generate

    model, expected = llama
    with connect("embedded", Config.from_dict(TIGHT)) as planner:
        worker = PagedWorker(model, planner)
        with pytest.raises(StepError, match="request 'a': prompt: has a token outside"):
            worker.execute(Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]]), {"a": [97]})
        with pytest.raises(StepError, match="is unknown"):
            planner.fixed_row("a")
        for prompt, problem in ([], "has 0 tokens"), ([1] * 57, "above the 64 that max_model_len"), ([97], "outside"):
            with pytest.raises(StepError, match=f"prompt 2: .*{problem}"):
                generate(worker, [[1], prompt], 8)

        stop = expected[0][2]
        cut = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in expected]
        assert generate(worker, PROMPTS, 8, [stop]) == cut
        assert generate(worker, PROMPTS[::-1], 8) == expected[::-1]
        assert generate(worker, [], 8) == []
