"""The README's route on the real engine: serve, observe, tune, and serve again with the line that `tune` printed."""

import json
import shlex
from pathlib import Path

from slotwise.analysis.files import read_lines
from slotwise.analysis.recording import Recording
from tests.benchmarks.peer.host import HAS_TWO_GRAPH_LISTS
from tests.commands import eventually, slotwise, total
from tests.engine.dispatch import scheduled_counts, vllms_padding
from tests.engine.server import start_engine
from tests.paged.reference import expected, prompt_ids

# No two share a prefix, and none is as long as one of vLLM's default sizes. The longest takes two steps.
PROMPTS = [[1000 + index] * length for index, length in enumerate([3, 5, 11, 13, 19, 27, 43] * 9)]
TWO_LISTS = {"prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes"}


def run_load(engine):
    """One request at a time, so that every engine runs the same steps. Returns the new tokens."""
    outputs = [engine.complete([prompt], max_tokens=2) for prompt in PROMPTS]
    num_tokens = sum(len(prompt) + 1 for prompt in PROMPTS)
    eventually(lambda: total(engine.observed, "tokens") == total(engine.driven, "tokens") == num_tokens)
    # Every plan came from the sidecar, through the memory that it shares with the worker.
    assert total(engine.driven, "fallback_steps") == 0
    assert "/memfd:slotwise" in Path(f"/proc/{engine.driven.process.pid}/maps").read_text()
    return outputs


def assert_ran_as(engine, score):
    for sidecar in engine.driven, engine.observed:
        ran = total(sidecar, "padding_tokens"), total(sidecar, "forward_passes", "NONE")
        assert ran == (score["padding_tokens"]["graph"], score["without_graph"])


def test_vllm_starts_with_the_tuned_line_and_pads_as_the_report_said(vllm_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    with start_engine(folder, vllm_cache) as engine:
        outputs = run_load(engine)
        tune = "tune", engine.observed.url, "--out", folder / "tuned"
        printed, as_json = slotwise(*tune), slotwise(*tune, "--json")
        assert (printed.returncode, as_json.returncode) == (0, 0), printed.stderr
        report = json.loads(as_json.stdout)
        assert_ran_as(engine, report["before"])
    assert report["after"]["padding_tokens"]["graph"] < report["before"]["padding_tokens"]["graph"]

    arguments = shlex.split(printed.stdout.splitlines()[-1])
    assert arguments == shlex.split(report["apply"])
    compilation = json.loads(arguments[1])
    assert set(compilation) == (TWO_LISTS if HAS_TWO_GRAPH_LISTS else {"cudagraph_capture_sizes"})

    with start_engine(tmp_path_factory.mktemp("tuned"), vllm_cache, *arguments) as engine:
        assert run_load(engine) == outputs
        assert_ran_as(engine, report["after"])

        # Concurrent calls also make batches that the fit never saw. There vLLM's own dispatcher is the judge.
        assert engine.complete(prompt_ids()) == expected()
        (path,) = (engine.folder / "record").glob("*.jsonl")

        def is_recorded():
            steps = Recording(read_lines(path)).steps()
            num_tokens = sum(sum(scheduled_counts(fields["requests"])) for _, fields, _ in steps)
            return num_tokens == total(engine.driven, "tokens")

        eventually(is_recorded)
        padding = total(engine.driven, "padding_tokens")
    assert vllms_padding(Recording(read_lines(path)), True, compilation) == padding
