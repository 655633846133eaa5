"""A program: observes one of vLLM's GPU runners while its real Triton kernels are interpreted, and prints the counts.

It has a process to itself, since the other tests' host turns every launch into a no-op.
"""

import json
import os
import sys
from copy import deepcopy
from types import SimpleNamespace

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.vllm.observe.observer import Observer
from tests.benchmarks.peer import host
from tests.benchmarks.peer.outputs import scheduler_outputs, stream_config
from tests.benchmarks.peer.test_peer import STREAM
from tests.observe.engines import counted, settled

NUM_STEPS, PLANTED_STEP = 24, 5


def set_up_with_kernels():
    """As the benchmarks' host, but for the launches that it takes out."""
    claim_graph_support, launchers = host._claim_graph_support, {}

    def note_launchers():
        claim_graph_support()
        import vllm.v1.worker.cpu.shm  # noqa: F401

        # isort: split
        from triton.runtime.interpreter import InterpretedFunction

        launchers[InterpretedFunction, "__getitem__"] = InterpretedFunction.__getitem__
        if host.HAS_V1_RUNNER:
            from vllm.v1.worker import block_table

            kind = type(block_table._COMPUTE_SLOT_MAPPING_KERNEL)
            launchers[kind, "__call__"] = kind.__call__

    host._claim_graph_support = note_launchers
    host.set_up()
    for (owner, name), launcher in launchers.items():
        setattr(owner, name, launcher)


def step_v1(engine, output):
    runner, num_tokens = engine.runner, output.total_num_scheduled_tokens
    engine.step(output)
    if num_tokens:
        num_reqs, num_padded = len(engine.order), engine.graph[1]
        slots, _ = runner._get_slot_mappings(num_padded, num_reqs, num_tokens)
        longest = max(output.num_scheduled_tokens.values())
        runner._build_attention_metadata(
            num_tokens=num_tokens, num_reqs=num_reqs, max_query_len=longest, slot_mappings=slots
        )


def step_v2(engine, output):
    engine.step(output)
    states = engine.runner.req_states
    for req_id, count in output.num_scheduled_tokens.items():  # As the runner does after sampling.
        states.num_computed_tokens.gpu[states.req_id_to_index[req_id]] += count


def plant_wrong_slot(runner, v2):
    """The next time that the runner computes slots, its first token gets the one beside its own."""
    owner = runner.block_tables if v2 else runner.input_batch.block_table[0]
    name = "compute_slot_mappings" if v2 else "compute_slot_mapping"

    def faulty(*arguments, **keywords):
        delattr(owner, name)
        result = getattr(owner, name)(*arguments, **keywords)
        (result[0] if v2 else owner.slot_mapping.gpu)[0] += 1
        return result

    setattr(owner, name, faulty)


def main(v2):
    set_up_with_kernels()
    from tests.benchmarks.peer.runners import V1Host, V2Host

    os.environ["SLOTWISE_OBSERVE_SAMPLE_EVERY"] = "1"
    engine = (V2Host if v2 else V1Host)(stream_config(STREAM), split=False)
    runner, outputs = engine.runner, scheduler_outputs(STREAM, v2)[:NUM_STEPS]
    if not v2:
        runner.attn_groups = [[]]  # No attention backend, so there is only the common metadata to build.
    worker, found = SimpleNamespace(model_runner=runner, vllm_config=runner.vllm_config, rank=0), {}
    with local_sidecar() as sidecar:
        for turn, name in enumerate(("sound", "then_planted"), 1):
            observer = Observer(sidecar.target, worker)
            for number, output in enumerate(deepcopy(outputs)):
                if turn == 2 and number == PLANTED_STEP:
                    plant_wrong_slot(runner, v2)
                observer.before_step(output)
                (step_v2 if v2 else step_v1)(engine, output)
            observer.close(wait=False)
            samples = settled(sidecar, turn * NUM_STEPS)
            found[name] = {
                each: counted(samples, each) for each in ("observed_steps", "observed_samples", "cache_faults")
            }
            engine.reset()
    print(json.dumps(found))


if __name__ == "__main__":
    main(v2=sys.argv[1] == "v2")
