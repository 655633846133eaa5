"""Observing and recording a real `vllm serve`."""

import json
from types import SimpleNamespace

from slotwise.analysis.files import read_lines
from slotwise.analysis.recording import Recording
from tests.commands import eventually, slotwise
from tests.paged.reference import expected, prompt_ids

AWAY = "Slotwise drops steps until the sidecar is back"


def total(sidecar, name, *labels):
    samples = sidecar.scrape().items()
    return sum(value for (key, *its), value in samples if key == f"slotwise_{name}_total" and set(labels) <= set(its))


def test_tokens_equal_vllms_own_counts(engine):
    """vLLM does not count what it recomputes, so these prompts fit in the cache together."""

    def counts():
        eventually(lambda: total(engine.observed, "tokens") == total(engine.driven, "tokens") + behind)
        names = "prompt_tokens", "prompt_tokens_cached", "generation_tokens", "num_preemptions", "request_success"
        return [total(engine.observed, "tokens"), *(engine.metric(f"vllm:{name}_total") for name in names)]

    behind = settle(engine)
    before, prompts = counts(), sorted(prompt_ids(), key=len)[2:5]
    for _ in range(2):
        engine.complete(prompts, max_tokens=6)
    eventually(lambda: engine.metric("vllm:request_success_total") - before[-1] == 6)
    ours, prompt, cached, generated, preemptions, requests = (
        now - then for now, then in zip(counts(), before, strict=True)
    )
    # A request's last token is sampled, and never run.
    assert (ours, preemptions, cached > 0) == (prompt - cached + generated - requests, 0, True)


def settle(engine):
    """Waits until the observed sidecar has every step so far. Returns its lead in tokens over the driving one."""
    marker = 1 + total(engine.observed, "observed_steps", "counted")
    response = engine.post("Rain", max_tokens=1).json()["id"]

    def is_recorded():
        lines = [
            line for path in sorted((engine.folder / "record").iterdir()) for line in path.read_text().splitlines()
        ]
        return lines and response in lines[-1] and '"requests":[]' in lines[-1]

    eventually(lambda: total(engine.observed, "observed_steps", "counted") > marker and is_recorded())
    return total(engine.observed, "tokens") - total(engine.driven, "tokens")


def test_padding_is_that_of_vllms_dispatcher_and_the_recording_replays_to_the_same_totals(engine):
    assert [choice["token_ids"] for choice in engine.post(prompt_ids()).json()["choices"]] == expected()
    settle(engine)
    (path,), samples = (engine.folder / "record").iterdir(), engine.observed.scrape()
    assert total(engine.observed, "observed_steps") == total(engine.observed, "observed_steps", "counted")
    recording = Recording(read_lines(path))
    config = recording.config()
    assert (config.profile, config.model, config.max_num_seqs) == (
        "cuda-v2" if engine.v2 else "cuda",
        "distilbert/distilgpt2",
        8,
    )

    dispatcher, padding = vllms_dispatcher(config), 0
    for _, _, step in recording.steps():
        if counts := step.num_scheduled_tokens.tolist():
            padding += dispatcher.dispatch(sum(counts), uniform_decode=max(counts) == 1)[1].num_tokens - sum(counts)
    assert samples["slotwise_padding_tokens_total", "graph"] == padding > 0

    report = json.loads(slotwise("replay", path, "--target", "embedded", "--json").stdout)
    totals = {"steps": "composition", "tokens": "tokens", "kv_blocks": "kv_blocks", "padding_tokens": "padding_tokens"}
    for name, key in totals.items():
        assert {label: samples[f"slotwise_{name}_total", label] for label in report[key]} == report[key]
    assert (report["swaps"], report["steps_verified"]) == (samples["slotwise_reorder_swaps_total",], len(recording))


def vllms_dispatcher(config):
    from vllm.config import CUDAGraphMode
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    mode, sizes = CUDAGraphMode[config.graph_mode], list(config.capture_sizes)
    compilation = SimpleNamespace(
        cudagraph_mode=mode,
        cudagraph_capture_sizes=sizes,
        max_cudagraph_capture_size=sizes[-1],
        compile_sizes=[],
        is_attention_compiled_piecewise=lambda: True,
    )
    dispatcher = CudagraphDispatcher(
        SimpleNamespace(
            compilation_config=compilation, scheduler_config=config, num_speculative_tokens=0, lora_config=None
        )
    )
    dispatcher.initialize_cudagraph_keys(mode)
    return dispatcher


def test_killing_the_sidecar_in_mid_generation_changes_no_token(engine):
    """Last in this file, since it leaves a new sidecar."""
    engine.assert_survives_a_kill_of("observed", AWAY)
    assert total(engine.observed, "observed_steps", "dropped") > 0
