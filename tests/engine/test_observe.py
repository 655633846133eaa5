"""Observing and recording a real `vllm serve`."""

import json

import numpy as np

from slotwise.analysis.files import read_lines
from slotwise.analysis.recording import Recording
from tests.commands import eventually, slotwise, total
from tests.engine.dispatch import vllms_padding
from tests.paged.reference import expected, prompt_ids

AWAY = "Slotwise drops steps until the sidecar is back"


def settled_counts(engine):
    """Runs one more request, and waits until vLLM's metrics and the sidecar have it, and so all before it."""
    finished = "vllm:request_success_total"
    before, response = engine.metric(finished), engine.post("Rain", max_tokens=1).json()["id"]

    def is_recorded():
        lines = [line for path in (engine.folder / "record").glob("*.jsonl") for line in path.read_text().splitlines()]
        return any(response in line and '"requests":[]' in line for line in lines)

    eventually(lambda: engine.metric(finished) > before and is_recorded())
    names = "prompt_tokens", "prompt_tokens_cached", "generation_tokens", "num_preemptions", "request_success"
    return np.array([total(engine.observed, "tokens"), *(engine.metric(f"vllm:{name}_total") for name in names)])


def test_tokens_equal_vllms_own_counts(engine):
    """vLLM does not count what it recomputes, so these prompts fit in the cache together."""
    before, prompts = settled_counts(engine), [list(range(length, 2 * length)) for length in (3, 9, 40)]
    for _ in range(2):
        engine.complete(prompts, max_tokens=6)
    ours, prompt, cached, generated, preemptions, requests = settled_counts(engine) - before
    # A request's last token is sampled, and never run.
    assert (ours, preemptions, requests, cached > 0) == (prompt - cached + generated - requests, 0, 7, True)


def test_padding_is_that_of_vllms_dispatcher_and_the_recording_replays_to_the_same_totals(engine):
    assert engine.complete(prompt_ids()[:3]) == expected()[:3]
    settled_counts(engine)
    (path,), samples = (engine.folder / "record").glob("*.jsonl"), engine.observed.scrape()
    assert total(engine.observed, "observed_steps") == total(engine.observed, "observed_steps", "counted")
    recording = Recording(read_lines(path))
    config = recording.config()
    assert (config.profile, config.model, config.max_num_seqs) == (
        "cuda-v2" if engine.v2 else "cuda",
        "distilbert/distilgpt2",
        8,
    )

    assert samples["slotwise_padding_tokens_total", "graph"] == vllms_padding(recording, engine.v2, {}) > 0

    report = json.loads(slotwise("replay", path, "--target", "embedded", "--json").stdout)
    totals = {"steps": "composition", "tokens": "tokens", "kv_blocks": "kv_blocks", "padding_tokens": "padding_tokens"}
    for name, key in totals.items():
        assert {label: samples[f"slotwise_{name}_total", label] for label in report[key]} == report[key]
    assert (report["swaps"], report["steps_verified"]) == (samples["slotwise_reorder_swaps_total",], len(recording))


def test_killing_the_sidecar_in_mid_generation_changes_no_token(engine):
    """Last in this file, since it leaves a new sidecar."""
    engine.survive_a_kill("observed", AWAY)
    assert total(engine.observed, "observed_steps", "dropped") > 0
