"""The padded whole path beside vllm-gaudi's own order and `_prepare_inputs`. docs/performance.md has the method.

It needs vLLM 0.26, and vllm-gaudi v0.26.0 installed or on PYTHONPATH. Their code runs unedited, on the CPU.
"""

import argparse
import logging
import tempfile
import time
from copy import deepcopy

import numpy as np

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import connect
from slotwise.vllm import to_step
from tests.benchmarks.loads import mid_decodes, planner_for, whole_path
from tests.benchmarks.timing import add_turn_options, figures_by_pace, print_figures
from tests.gaudi_host.engine import gaudi_runner, why_unavailable
from tests.scheduler_outputs import scheduler_output

PEER = "vllm-gaudi"


def prepare(runner, output):
    """The seconds of the order and the preparation, and the decode pass. The rest stays in a driven runner too."""
    runner._update_states(output)
    started = time.perf_counter()
    runner._ensure_decodes_first(output)
    _, (decodes, _) = runner._prepare_inputs(output, 0, len(output.num_scheduled_tokens))
    return time.perf_counter() - started, decodes


def require_same_arrays(runner, config, steps):
    """The times compare only if both sides do the same work."""
    with connect("embedded", config) as planner:
        for output in real_outputs(steps):
            (batch,) = planner.plan(to_step(output)).batches
            _, decodes = prepare(runner, output)
            names = "slot_mapping", "block_list", "block_groups", "block_usage"
            theirs = {"positions": decodes.position_ids} | {
                name: getattr(decodes.attn_metadata, name) for name in names
            }
            for name, tensor in theirs.items():
                np.testing.assert_array_equal(np.ravel(getattr(batch, name)), tensor.flatten().long(), err_msg=name)


def measure(runner, config, steps, target, options):
    """By pace, and then by contender, p50 and p99."""
    from slotwise.client.buffers import TorchBuffers

    def contenders(stack, _):
        forget_requests(runner)
        made = {PEER: (lambda output: prepare(runner, output)[0], real_outputs(steps))}
        for transport in ("embedded", "shm"):
            planner = planner_for(stack, transport, target, config)
            made[f"Slotwise, {transport}"] = whole_path(planner, TorchBuffers(config)), real_outputs(steps)
        return made

    return figures_by_pace(contenders, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_turn_options(parser, rounds=2)
    options = parser.parse_args()
    if reason := why_unavailable():
        print(f"Skipped {PEER}'s runner: {reason}.")
        return
    logging.getLogger("slotwise").setLevel(logging.ERROR)  # The made-up config has warnings.
    config, steps = mid_decodes(profile="gaudi")
    with local_sidecar() as sidecar, tempfile.TemporaryDirectory() as folder:
        runner = gaudi_runner(folder, config)
        require_same_arrays(runner, config, steps)
        runs = measure(runner, config, steps, sidecar.target, options)
    print_figures("256 decodes, context 1,200", runs, [PEER])


if __name__ == "__main__":
    main()
