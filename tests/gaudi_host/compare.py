"""A program: runs a case of seam_cases.py on the stock runner and then driven, and prints how the passes differ.

With --record it also keeps the stock runner's inputs and outputs as a vector, for machines without vllm-gaudi.
"""

import argparse
import gzip
import inspect
import json
import os
import sys
import tempfile
from collections import Counter

from tests.gaudi_host.engine import as_worker, forget_requests, gaudi_runner, real_outputs
from tests.gaudi_host.seam_cases import CASES, load_of
from tests.streams import VECTORS


def stock_run(runner, steps):
    """For each step, the runner's state as the plugin finds it, and its passes."""
    from tests.gaudi_host.seam import run_step

    buckets, update_states, states = runner.bucketing_manager, runner._update_states, []
    warmed = [*buckets.prompt_buckets], [*buckets.decode_buckets]

    def noting(output):
        has_changed = update_states(output)
        places = runner.defragmenter.fwd_mapping_table if runner.use_contiguous_pa else []
        states.append({"rows": [*runner.input_batch.req_ids], "places": [*places]})
        return has_changed

    runner._update_states, passes = noting, []
    for output in real_outputs(steps):
        for new in output.scheduled_new_reqs:  # A departure. The runner would return these drafts as tokens.
            num_drafts = len(output.scheduled_spec_decode_tokens.pop(new.req_id, ()))
            output.num_scheduled_tokens[new.req_id] -= num_drafts
            output.total_num_scheduled_tokens -= num_drafts
        passes.append(run_step(runner, output))
        buckets.prompt_buckets[:], buckets.decode_buckets[:] = warmed  # Plans do not remember missed shapes.
    del runner._update_states
    return states, passes


def record(name, runner, config, states, stock, found):
    from tests.gaudi_host.seam import digests

    module = sys.modules[type(runner).__module__]
    metadata = module.HPUAttentionMetadataV1
    seam = module.PrefillInputData, module.DecodeInputData, module.PromptDecodeInfo
    seam += metadata.make_prefill_metadata, metadata.make_decode_metadata
    header = {
        "source": "vllm-gaudi v0.26.0 on a CPU, by `python -m tests.gaudi_host.compare --record`",
        "config": config.to_dict() | {"model": name, "engine_id": name},  # The engine gives both random names.
        "parameters": {each.__name__: [*inspect.signature(each).parameters] for each in seam},
        "sliding_window": runner.interleaved_sliding_window and runner.sliding_window,
    }
    lines = [
        state | {"passes": [*map(digests, passes)], "departures": [*departures]}
        for state, passes, departures in zip(states, stock, found, strict=True)
    ]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in [header, *lines[:300]])
    (VECTORS.parent / "gaudi" / f"seam_{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    case, (config, steps) = CASES[options.case], load_of(options.case)
    os.environ.update(case.variables)
    with tempfile.TemporaryDirectory() as folder:
        runner = gaudi_runner(folder, config, **case.options)
        from slotwise.vllm.gaudi.driver import Driver
        from tests.gaudi_host.seam import differences, run_step

        states, stock = stock_run(runner, steps)
        forget_requests(runner)
        runner._prepare_prefill_inputs = None  # So that a step which is left to the engine fails.
        driver, buckets = Driver("embedded", as_worker(runner)), runner.bucketing_manager
        warmed, found = [*buckets.decode_buckets], []
        for passes, output in zip(stock, real_outputs(steps), strict=True):
            found.append(differences(passes, run_step(runner, output)))
            buckets.decode_buckets[:] = warmed
        if options.record:
            record(options.case, runner, driver.planner.config, states, stock, found)
    moved = sum(block != place for block, place in enumerate(states[-1]["places"]))
    totals = {"steps": len(steps), "passes": sum(map(len, stock)), "moved_blocks": moved}
    print("RESULT", json.dumps(totals | {"differences": sum(found, Counter())}))


if __name__ == "__main__":
    main()
