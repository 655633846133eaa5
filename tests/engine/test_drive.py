"""`vllm serve` on the paged worker, with the sidecar planning."""

from tests.commands import eventually, total
from tests.paged.reference import MAX_TOKENS, expected, prompt_ids

FALLBACK = "planning in this process"


def test_concurrent_calls_get_the_tokens_of_transformers_from_verified_plans(engine):
    hard_cases = "vllm:num_preemptions_total", "vllm:prefix_cache_hits_total"
    before = {name: engine.metric(name) for name in hard_cases}
    tokens, padding = total(engine.driven, "tokens"), total(engine.driven, "padding_tokens")
    fallbacks = engine.log.read_text().count(FALLBACK)

    def was_hard():
        assert engine.complete(prompt_ids()) == expected()
        return all(engine.metric(name) > before[name] for name in hard_cases)

    # Calls that happen to arrive far apart preempt nothing: then they are sent again.
    eventually(was_hard, timeout_s=300)
    assert total(engine.driven, "tokens") - tokens > len(expected()) * MAX_TOKENS
    assert total(engine.driven, "padding_tokens") > padding
    assert engine.log.read_text().count(FALLBACK) == fallbacks
    eventually(lambda: total(engine.driven, "verified_steps") >= total(engine.driven, "steps"))
    samples = engine.driven.scrape()
    assert [samples["slotwise_verified_steps_total", result] for result in ("failed", "skipped")] == [0, 0]


def test_the_profile_follows_the_step_format(engine):
    (worker,) = engine.http.get(f"{engine.driven.url}/debug/workers").json()["workers"]
    assert worker["config"]["profile"] == ("cuda-v2" if engine.v2 else "cuda")


def test_a_seed_gives_the_same_sample_in_any_batch(engine):
    prompt, warm = prompt_ids()[0], {"temperature": 1.5, "max_tokens": 4}
    (alone,) = engine.complete([prompt], seed=1, **warm)
    assert engine.complete([prompt] * 3, seed=1, **warm) == [alone] * 3
    assert engine.complete([prompt], seed=2, **warm) != [alone] != [expected()[0][:4]]


def test_each_filter_can_narrow_a_sample_to_the_likeliest_token(engine):
    for narrow in {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}:
        assert engine.complete(prompt_ids()[:1], temperature=2, max_tokens=2, **narrow) == [expected()[0][:2]]


def test_a_stop_token_ends_a_request(engine):
    tokens = expected()[2]
    assert engine.complete([prompt_ids()[2]], stop_token_ids=[tokens[1]]) == [tokens[: tokens.index(tokens[1]) + 1]]


def test_what_the_worker_lacks_is_refused_by_name_and_the_engine_lives(engine):
    lacking = {
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "min_tokens": 2,
        "logprobs": 0,
        "prompt_logprobs": 0,
        "logit_bias": {"11": 5},
        "allowed_token_ids": [11],
        "bad_words": ["rain"],
        "structured_outputs": {"choice": ["yes", "no"]},
    }
    cases = [({name: value}, name) for name, value in lacking.items()]
    cases += [({"vllm_xargs": {"a": 1}}, "extra_args"), ({"use_beam_search": True, "n": 2}, "logprobs")]
    for fields, name in cases:
        response = engine.post("Rain", **fields)
        assert response.status_code == 400, fields
        assert f"does not support {name}" in response.json()["error"]["message"]
    assert "does not support min_tokens" in engine.post("Rain", min_tokens=2, stream=True).text
    extreme = {"temperature": 1e-9, "top_k": 2**31 - 1, "seed": -(2**63), "logit_bias": {}, "max_tokens": 1}
    assert engine.post("Rain", **extreme).status_code == 200
    assert engine.post("Rain", **extreme | {"temperature": 2, "top_p": 0.999999}).status_code == 200


def test_killing_the_sidecar_in_mid_generation_changes_no_token(engine):
    engine.survive_a_kill("driven", FALLBACK)
    assert total(engine.driven, "fallback_steps") > 0
