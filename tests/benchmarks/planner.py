"""The planner's parts beside a bare gRPC echo, and how its time grows. docs/performance.md has the method."""

import argparse
import logging

import numpy as np

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Step
from slotwise.planner.roster import Roster
from slotwise.wire.packed import pack_step
from slotwise.wire.packed_planner import PackedPlanner
from slotwise.wire.warm_up import warm_up
from tests.benchmarks.echo import echo_stream
from tests.benchmarks.loads import decodes, mid_decodes, planner_for, prefills, whole_path
from tests.benchmarks.timing import p50_p99, print_table, take_turns, timed
from tests.scheduler_outputs import scheduler_output
from tests.streams import STREAMS, load_stream, stream_path

TRANSPORTS = ("embedded", "shm")


def deltas_of(config, steps):
    roster = Roster(config)
    for each in steps:
        delta = roster.resolve(each)
        roster.commit(delta)
        yield delta


def beside_echo(name, rounds, echo):
    config, recorded = load_stream(name)
    deltas = list(deltas_of(config, [Step.from_dict(fields) for fields, _ in recorded]))
    packed = [pack_step(number, delta) for number, delta in enumerate(deltas)]
    times = take_turns(
        lambda _: {
            "Bare gRPC echo": (timed(echo), packed),
            "Planner alone": (timed(PackedPlanner(config).plan), deltas),
        },
        rounds,
    )
    figures = {contender: p50_p99(samples) for contender, samples in times.items()}
    print_table(
        (f"stream_{name}", "p50 us", "p99 us", "p50 / echo"),
        (
            (each, f"{p50:.0f}", f"{p99:.0f}", f"{p50 / figures['Bare gRPC echo'][0]:.1%}")
            for each, (p50, p99) in figures.items()
        ),
    )


def with_arrays(planner):
    """A plain flat batch makes all its views when one is first read. The other kinds have made theirs by then."""
    return timed(lambda step: [batch.slot_mapping for batch in planner.plan(step).batches])


def compare(title, loads, rounds, target):
    """Each load's p50 beside the first one's: of `plan` on a ready Step, and with torch of the whole path too."""
    steps = {name: [Step.from_dict(fields) for fields in load] for name, (_, load) in loads.items()}
    outputs = {name: [scheduler_output(fields) for fields in load] for name, (_, load) in loads.items()}
    buffers = {name: TorchBuffers(config) for name, (config, _) in loads.items()} if TorchBuffers else {}

    def contenders(stack):
        made = {}
        for name, (config, _) in loads.items():
            for transport in TRANSPORTS:
                planner = planner_for(stack, transport, target, config)
                made[name, f"plan(), {transport}"] = timed(planner.plan), steps[name]
            planner = planner_for(stack, "embedded", target, config)
            made[name, "and its arrays, embedded"] = with_arrays(planner), steps[name]
            if buffers:
                planner = planner_for(stack, "shm", target, config)
                made[name, "whole path, shm"] = whole_path(planner, buffers[name]), outputs[name]
        return made

    p50 = {key: np.median(samples) for key, samples in take_turns(contenders, rounds).items()}
    first, columns = next(iter(loads)), list(dict.fromkeys(column for _, column in p50))
    print_table(
        (title, *columns),
        (
            (name, *(f"{p50[name, each]:.0f} ({p50[name, each] / p50[first, each]:.2f}x)" for each in columns))
            for name in loads
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="*", default=["wide", "chat"], help=f"any of {', '.join(STREAMS)}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # Of the made-up configs.
    warm_up()
    with local_sidecar() as sidecar, echo_stream() as echo:
        for name in options.streams:
            if stream_path(name):
                beside_echo(name, options.rounds, echo)
            else:
                print(f"Skipped stream_{name}: it is kept in ../shared/vectors/vllm. Try hybrid.")
        setup = options.rounds, sidecar.target
        compare("Decodes", {f"{rows:,}": decodes(1000, rows, 200) for rows in (256, 2560)}, *setup)
        compare("Prefill tokens", {f"{tokens:,}": prefills(tokens) for tokens in (4096, 40960)}, *setup)
        compare(
            "Context of 256 decodes", {f"{each:,}": decodes(each, num_steps=200) for each in (1000, 128_000)}, *setup
        )
        layouts = {
            "flat": {},
            "padded": {"profile": "gaudi"},
            "padded, contiguous": {"profile": "gaudi", "contiguous_pa": True},
        }
        compare("256 decodes, context 1,200", {name: mid_decodes(**each) for name, each in layouts.items()}, *setup)


try:
    from slotwise.client.buffers import TorchBuffers
except ModuleNotFoundError:  # No torch.
    TorchBuffers = None

if __name__ == "__main__":
    main()
