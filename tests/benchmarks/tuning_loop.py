"""Observe, tune, apply and compare, on a real model under `vllm serve` on a CPU. docs/evidence.md has the method."""

import argparse
import json
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slotwise.analysis.files import read_lines
from slotwise.analysis.traces import builtin_trace
from slotwise.analysis.workloads import read_load
from tests.commands import eventually, slotwise, total
from tests.engine.server import start_engine

LIMITS = "--max-model-len=512", "--max-num-seqs=16", "--max-num-batched-tokens=256", "--num-gpu-blocks-override=1024"
PRESENT = {
    "prefill_cudagraph_capture_token_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 256],
    "decode_cudagraph_capture_request_sizes": [1, 2, 4, 8, 16],
}
CLIENTS = 3, 6, 11, 6  # In turn. Each sends its next request as soon as it has an answer.
SHRINK = 16  # Prompts and outputs are this many times shorter than in the trace, to suit a CPU.


def serve(folder, cache, requests, *arguments):
    """Returns the folder of its recordings, the seconds for which it had requests, and those that its steps took."""
    folder.mkdir()
    with start_engine(folder, cache, *LIMITS, *arguments) as engine:
        engine.complete([[1]], max_tokens=2)
        eventually(lambda: total(engine.observed, "step_times") == 2)

        def ask(numbered):
            number, request = numbered
            prompt = [1000 + number] * min(1 + request.num_prompt_tokens // SHRINK, 400)
            engine.complete([prompt], max_tokens=2 + request.num_output_tokens // SHRINK)

        timed_s, started, numbered = total(engine.observed, "step_seconds"), time.monotonic(), [*enumerate(requests)]
        for turn, num_clients in enumerate(CLIENTS):
            with ThreadPoolExecutor(num_clients) as pool:
                [*pool.map(ask, numbered[turn :: len(CLIENTS)])]
        busy_s = time.monotonic() - started
        time.sleep(2)  # For the plugin's last batch.
        return folder / "record", busy_s, total(engine.observed, "step_seconds") - timed_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="default: the built-in workload")
    parser.add_argument("--requests", type=int, default=300, help="in each of the two stretches")
    options = parser.parse_args()
    trace, count = read_load(read_lines(options.trace)).requests if options.trace else builtin_trace(), options.requests
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        before = serve(folder / "before", folder, trace[:count], "--compilation-config", json.dumps(PRESENT))
        report = json.loads(slotwise("tune", before[0], "--out", folder / "tuned", "--force", "--json").stdout)
        print(report["verdict"], report["method"], report["apply"], sep="\n", flush=True)
        after = serve(folder / "after", folder, trace[count : 2 * count], *shlex.split(report["apply"]))
        print(slotwise("compare", before[0], after[0]).stdout)
    for name, (_, busy_s, timed_s) in ("Before", before), ("After", after):
        print(f"{name}: steps add up to {timed_s:.1f} s of {busy_s:.1f} s busy, or {timed_s / busy_s:.1%}")


if __name__ == "__main__":
    main()
