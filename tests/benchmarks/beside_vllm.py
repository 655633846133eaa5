"""Each transport beside the host code of vLLM's runners. docs/performance.md has the method.

Run it on a vLLM that has the V1 runner. `SLOTWISE_BENCH_NEWEST` names the python of an environment with the newest one.
"""

import argparse
import logging
import os
import time
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Step
from slotwise.client.buffers import TorchBuffers
from slotwise.client.call import Endpoint
from slotwise.client.stream import Stream
from slotwise.vllm import to_step
from slotwise.wire.packed import pack_step
from tests.benchmarks.echo import echo_stream
from tests.benchmarks.loads import mid_decodes, planner_for, whole_path
from tests.benchmarks.peer.child import child_host
from tests.benchmarks.peer.host import HAS_V1_RUNNER
from tests.benchmarks.peer.outputs import scheduler_outputs, stream_config
from tests.benchmarks.peer.runners import V1Host, V2Host
from tests.benchmarks.planner import deltas_of
from tests.benchmarks.timing import p50_p99, print_table, take_turns, timed
from tests.scheduler_outputs import scheduler_output
from tests.streams import load_stream, stream_path

IDLE_S = 0.002
V1, V2, ECHO, PADDED = "vLLM V1", "vLLM V2", "Bare gRPC echo", "Padded, 256 decodes, shm"
NEWEST = "Newest V2"


def wait_at_result(planner, buffers):
    """The other work waits for the device, so it does not hold the GIL."""

    def run(output):
        pending = planner.submit(to_step(output))
        time.sleep(IDLE_S)
        started = time.perf_counter()
        plan = pending.result()
        waited = time.perf_counter() - started
        for batch in plan.batches:
            buffers.load(batch)
        return waited

    return run


def exchange(stack, target, config):
    """The sidecar and the hop, without the worker's own work."""
    stream = Stream(Endpoint(target), config, 60, wait_for_ready=True)
    stack.callback(stream.close)
    return timed(lambda step: (stream.send_step(step, False), stream.receive()))


def measure(name, rounds, target, echo, newest):
    """p50 and p99 by contender: back to back, and with idle time between steps."""
    path, (config, recorded) = stream_path(name), load_stream(name)
    deltas = deltas_of(config, [Step.from_dict(fields) for fields, _ in recorded])
    packed = [pack_step(number, delta) for number, delta in enumerate(deltas)]
    hosts = {
        f"{label}{', parts replaced' if split else ''}": (kind(stream_config(path), split=split), kind is V2Host, split)
        for label, kind in ((V1, V1Host), (V2, V2Host))
        for split in (False, True)
    }
    padded_config, padded_steps = mid_decodes(profile="gaudi")
    buffers, padded_buffers = [TorchBuffers(config) for _ in range(5)], TorchBuffers(padded_config)

    def contenders(stack, with_submit):
        made = {}
        for label, (host, is_v2, split) in hosts.items():
            host.reset()
            made[label] = (
                lambda output, host=host, split=split: host.step(output)[split],
                scheduler_outputs(path, is_v2),
            )
        if newest:
            made[NEWEST] = newest.contender(path, split=False)
            made[f"{NEWEST}, parts replaced"] = newest.contender(path, split=True)
        paths = [(each, each, whole_path) for each in ("embedded", "shm", "grpc")]
        paths += [(f"Wait at result, {each}", each, wait_at_result) for each in ("shm", "grpc") if with_submit]
        for (label, transport, kind), own in zip(paths, buffers, strict=False):
            made[label] = kind(planner_for(stack, transport, target, config), own), scheduler_outputs(path, False)
        made["grpc, packed bytes only"] = exchange(stack, target, config), packed
        made[ECHO] = timed(echo), packed
        if name == "wide":
            planner = planner_for(stack, "shm", target, padded_config)
            made[PADDED] = whole_path(planner, padded_buffers), [scheduler_output(each) for each in padded_steps]
        return made

    runs = (
        take_turns(lambda stack: contenders(stack, True), rounds),
        take_turns(lambda stack: contenders(stack, False), max(rounds // 2, 1), IDLE_S),
    )
    return [{label: p50_p99(samples) for label, samples in times.items()} for times in runs]


def report(name, busy, idle):
    peers = [label for label in (V1, V2, NEWEST) if label in busy]

    def cells(figures, label):
        if label not in figures:
            return [""] * len(columns)
        p50, p99 = figures[label]
        return f"{p50:.0f}", f"{p99:.0f}", *(f"{p50 / figures[peer][0]:.2f}" for peer in peers)

    columns = "p50 us", "p99 us", *(f"/ {peer.removeprefix('vLLM ')}" for peer in peers)
    header = f"stream_{name}", *columns, *(f"idle: {each}" for each in columns)
    print_table(header, ((label, *cells(busy, label), *cells(idle, label)) for label in busy))
    targets = [
        ("shm p50 / V1", busy["shm"][0] / busy[V1][0], 1 / 4),
        *((f"shm p50 / {peer}", busy["shm"][0] / busy[peer][0], 1 / 2) for peer in peers[1:]),
        *((f"shm p99 / {peer}'s p99", busy["shm"][1] / busy[peer][1], 1) for peer in peers[1:]),
        *(
            (f"Wait at result, {each} / V1", busy[f"Wait at result, {each}"][0] / busy[V1][0], 1 / 10)
            for each in ("shm", "grpc")
        ),
        ("grpc / echo", busy["grpc"][0] / busy[ECHO][0], 1.4),
        *([(f"{PADDED} / V1", busy[PADDED][0] / busy[V1][0], 1 / 3)] if PADDED in busy else []),
    ]
    print_table(
        (f"stream_{name}", "Ratio", "Target", ""),
        ((what, f"{ratio:.3f}", f"{most:.3f}", "met" if ratio <= most else "MISSED") for what, ratio, most in targets),
    )


def plot(results, peer_titles, path):
    import matplotlib.pyplot as plt

    labels = [*peer_titles, "grpc", "shm", "embedded"]
    figure, panels = plt.subplots(1, len(results), figsize=(9, 3), sharey=True, layout="constrained", squeeze=False)
    for panel, (name, runs) in zip(panels[0], results.items(), strict=True):
        for offset, figures, title, colour in zip(
            (-0.2, 0.2), runs, ("back to back", "2 ms idle"), ("#1f5fa8", "#a6c4e6"), strict=True
        ):
            rows = [row + offset for row in range(len(labels))]
            bars = panel.barh(rows, [figures[label][0] for label in labels], 0.4, label=title, color=colour)
            panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        panel.set(title=f"stream_{name}", xlabel="p50 per step, µs", yticks=range(len(labels)))
        panel.set_yticklabels([peer_titles.get(label, f"Slotwise, {label}") for label in labels])
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panel.invert_yaxis()
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="*", default=["chat", "wide"], help="any of chat, wide and preempt")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--plot", type=Path, help="write a chart here")
    logging.getLogger("slotwise").setLevel(logging.ERROR)  # The made-up config has warnings.
    options, results = parser.parse_args(), {}
    if not HAS_V1_RUNNER:
        parser.error("this environment's vLLM has no V1 runner: run the benchmark on 0.33")
    python, release = os.environ.get("SLOTWISE_BENCH_NEWEST"), metadata.version("vllm")
    with local_sidecar() as sidecar, echo_stream() as echo, child_host(python) if python else nullcontext() as newest:
        peer_titles = {V1: f"vLLM {release}, V1", V2: f"vLLM {release}, V2"}
        if newest:
            peer_titles[NEWEST] = f"vLLM {newest.release}, V2"
        else:
            print("Skipped the newest V2 runner: set SLOTWISE_BENCH_NEWEST to its environment's python.")
        print("Peers:", "; ".join(peer_titles.values()))
        for name in options.streams:
            if stream_path(name):
                results[name] = measure(name, options.rounds, sidecar.target, echo, newest)
                report(name, *results[name])
            else:
                print(f"Skipped stream_{name}: it is kept in ../shared/vectors/vllm. Try preempt.")
    if options.plot:
        plot(results, peer_titles, options.plot)


if __name__ == "__main__":
    main()
