"""vllm-gaudi's runner, driven, beside its own order and preparation. docs/evidence.md has the method.

It needs vLLM 0.26, and vllm-gaudi v0.26.0 installed or on PYTHONPATH. Their code runs unedited, on the CPU.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import patience
from slotwise.vllm.adapter.arrays import GAUDI_MODULE
from tests.benchmarks.loads import decodes, mid_decodes
from tests.benchmarks.timing import PACES, SLEEP_S, add_turn_options, print_table, print_targets
from tests.gaudi_host.engine import as_worker, forget_requests, gaudi_runner, real_outputs, why_unavailable

STOCK = "stock"
# The load, and the most that a driven runner may take of the stock runner's time.
LOADS = {
    "256 decodes, context 1,200": (lambda: mid_decodes(profile="gaudi"), 1 / 4),
    "256 decodes, context 8,192": (lambda: decodes(8_192 - 228, block_size=128, profile="gaudi"), 1 / 8),
    "8 decodes, context 1,200": (lambda: decodes(1_100, num_reqs=8, block_size=128, profile="gaudi"), 1),
}


class Stopwatch:
    """Stands in for the model and the sampler, and times the two ends of a step's preparation."""

    def __init__(self, runner):
        import torch

        self._runner, self.launched = runner, None
        self._sampled = sys.modules["vllm.v1.outputs"].SamplerOutput(torch.ones((256, 1), dtype=torch.int32), None)
        self._logits, update_states = torch.zeros((256, 1)), runner._update_states

        def updating(output):
            has_changed = update_states(output)
            self._updated = time.perf_counter()
            return has_changed

        runner._update_states, runner._execute_model_generic = updating, self._launch
        runner._run_sampling = lambda *_: (self._sampled, None)

    def _launch(self, tokens, positions, metadata, *_, **__):
        self._launched_at, self.launched = time.perf_counter(), (tokens, positions, metadata)
        return None, None, None, self._logits

    def run(self, output):
        """Microseconds from the end of `_update_states` to the launch, and those of the whole step."""
        started = time.perf_counter()
        self._runner.execute_model(output)
        self._runner.sample_tokens(None)
        return (self._launched_at - self._updated) * 1e6, (time.perf_counter() - started) * 1e6

    def arrays(self):
        tokens, positions, metadata = self.launched
        names = "slot_mapping", "block_list", "block_groups", "block_usage"
        return [each.tolist() for each in (tokens, positions, *(getattr(metadata, name) for name in names))]


def measure(runner, stopwatch, steps, targets, idle_s, rounds):
    """By contender, the medians of the preparation and of the whole step. They take turns, a run of steps each."""
    from slotwise.vllm.gaudi.driver import Driver

    times, last_arrays = defaultdict(list), []
    for name, target in [*targets.items()] * rounds:
        forget_requests(runner)
        driver = target and Driver(target, as_worker(runner))
        for output in real_outputs(steps):
            time.sleep(idle_s)
            times[name].append(stopwatch.run(output))
        last_arrays.append(stopwatch.arrays())
        if driver:
            assert driver.planner.transport == name, "the sidecar was not in use"
            driver.close()
    assert all(each == last_arrays[0] for each in last_arrays), "the times compare only if the work is the same"
    return {name: np.median(each, axis=0) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_turn_options(parser, rounds=3)
    options = parser.parse_args()
    if reason := why_unavailable():
        print(f"Skipped vllm-gaudi's runner: {reason}.")
        return
    logging.getLogger("slotwise").setLevel(logging.ERROR)  # The made-up configs have warnings.
    # Otherwise a worker would plan the late steps itself, and those would not count the hop.
    patience._LONGEST_WAIT_S, patience.Patience.is_spent = 5, lambda _: False
    loads = {name: make() for name, (make, _) in LOADS.items()}
    for _, steps in loads.values():  # The runner needs a first token to decode, which only a prompt's last gives.
        for request in steps[0]["requests"]:
            request["num_prompt_tokens"] += 1
    largest, rows, ratios = max((config for config, _ in loads.values()), key=lambda each: each.num_blocks), [], []
    with local_sidecar() as sidecar, tempfile.TemporaryDirectory() as folder:
        runner = gaudi_runner(folder, largest)
        assert type(runner).__module__ == GAUDI_MODULE
        stopwatch, targets = Stopwatch(runner), {STOCK: None, "embedded": "embedded", "shm": sidecar.target}
        for pace in [PACES[options.pace]] if options.pace else PACES.values():
            for load, (_, steps) in loads.items():
                medians = measure(runner, stopwatch, steps, targets, SLEEP_S[pace], options.rounds)
                for name, (preparation, whole) in medians.items():
                    shares = (f"{share:.2f}" for share in medians[name] / medians[STOCK])
                    rows.append((f"{load}, {pace}", name, f"{preparation:.0f}", f"{whole:.0f}", *shares))
                ratios.append((f"shm / stock, {load}, {pace}", medians["shm"][0] / medians[STOCK][0], LOADS[load][1]))
    print_table(("Load", "Runner", "Preparation us", "Step us", "Preparation / stock", "Step / stock"), rows)
    print_targets(ratios)


if __name__ == "__main__":
    main()
