"""A program: observes vllm-gaudi's unedited runner through some cases, and prints what the sidecar counted of each."""

import json
import os
import tempfile
from collections import Counter

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.vllm.observe.observer import Observer
from tests.cases import config, known, new
from tests.gaudi_host.engine import as_worker, forget_requests, gaudi_runner, real_outputs
from tests.observe.engines import counted, settled

BLOCK = 128
THREE = {"requests": [new("a", 5, 0, 5, [1]), new("b", 127, 0, 127, [2]), new("c", 9, 0, 9, [3])]}
SOUND = [
    THREE,
    {"requests": [known("a", 5, 1), known("b", 127, 1), known("c", 9, 1), new("d", 300, 0, 200, [50, 41])]},
    {"requests": [known("a", 6, 1), known("b", 128, 1, [60]), known("c", 10, 1), known("d", 200, 100, [7])]},
    {"requests": [known("b", 129, 1), known("d", 300, 1), new("e", 140, BLOCK, 12, [50, 8])], "finished": ["a", "c"]},
]
# The two arrivals take rows 0 and 1, and moving the decode forward puts the reader of block 4 before its writer.
READER_FIRST = [
    THREE,
    {
        "requests": [known("c", 9, 1), new("writer", 140, 0, 140, [4, 5]), new("reader", 150, BLOCK, 22, [4, 6])],
        "finished": ["a", "b"],
    },
]


def step(runner, output):
    """The runner's own calls, from the start of a step up to its first launch."""
    runner.run_defragmenter(output)
    runner._update_states(output)
    runner._ensure_decodes_first(output)
    phases = runner._get_prompts_and_decodes(output)
    runner._prepare_inputs(output, len(phases.prompt_req_ids), len(phases.decode_req_ids))


def run(sidecar, runner, steps, sample_every=1):
    os.environ["SLOTWISE_OBSERVE_SAMPLE_EVERY"] = str(sample_every)
    before = sidecar.scrape()
    observer = Observer(sidecar.target, as_worker(runner))
    for output in real_outputs(steps):
        observer.before_step(output)
        step(runner, output)
    observer.close(wait=False)
    after = settled(sidecar, sum(counted(before, "observed_steps").values()) + len(steps))
    forget_requests(runner)
    names = "observed_steps", "observed_samples", "cache_faults"
    return {name: Counter(counted(after, name)) - Counter(counted(before, name)) for name in names}


def main():
    settings = config(kv_groups=[{"block_size": BLOCK}], max_model_len=512, max_num_batched_tokens=512)
    with local_sidecar() as sidecar, tempfile.TemporaryDirectory() as folder:
        runner = gaudi_runner(folder, settings)
        found = {"sound": run(sidecar, runner, SOUND), "reader_first": run(sidecar, runner, READER_FIRST, 0)}

        from vllm_gaudi.extension.defragmentation import OnlineDefragmenter

        defragmenter = runner.defragmenter = OnlineDefragmenter(runner.kv_caches, BLOCK)
        defragmenter.enabled, defragmenter._swap = True, lambda *_: None  # The cache's contents do not matter here.
        found["defragmented"] = run(sidecar, runner, SOUND)
        found["moved_blocks"] = sum(block != moved for block, moved in enumerate(defragmenter.fwd_mapping_table))

        runner.defragmenter, runner._resolve_block = None, lambda block: 9 if block == 60 else block
        found["planted"] = run(sidecar, runner, SOUND[:3])
    print("RESULT", json.dumps(found))


if __name__ == "__main__":
    main()
