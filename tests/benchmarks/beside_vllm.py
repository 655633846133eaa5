"""Each transport beside the host code of vLLM's runners. docs/evidence.md has the method.

Run it on a vLLM that has the V1 runner. `SLOTWISE_BENCH_NEWEST` names the python of an environment with the newest one.
"""

import argparse
import logging
import os
import time
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client.buffers import TorchBuffers
from slotwise.vllm import to_step
from tests.benchmarks.echo import echo_stream
from tests.benchmarks.loads import planner_for, whole_path
from tests.benchmarks.peer.child import child_host
from tests.benchmarks.peer.host import HAS_V1_RUNNER
from tests.benchmarks.peer.outputs import scheduler_outputs, stream_config
from tests.benchmarks.peer.runners import V1Host, V2Host
from tests.benchmarks.timing import (
    BUSY,
    IDLE,
    SLEEP_S,
    add_turn_options,
    figures_by_pace,
    print_figures,
    print_targets,
    timed,
)
from tests.streams import load_stream, stream_path

V1, V2, NEWEST, ECHO = "V1", "V2", "newest-V2", "echo"
# A runner's class, and whether only the parts that a plan replaces are timed.
HOSTS = {V1: (V1Host, False), "V1-replaced": (V1Host, True), V2: (V2Host, False), "V2-replaced": (V2Host, True)}
TRANSPORTS = ("embedded", "shm", "grpc")
WAITS = {"shm-wait": "shm", "grpc-wait": "grpc"}
CONTENDERS = (*HOSTS, NEWEST, *TRANSPORTS, *WAITS, ECHO)
# A contender, its peer, the pace, and the most that the ratio of their p50s should be.
TARGETS = [
    *(("shm", peer, IDLE, 0.33) for peer in (V2, NEWEST)),
    *(("shm", peer, BUSY, 0.2) for peer in (V2, NEWEST)),
    *(("grpc", ECHO, pace, 1.7) for pace in (IDLE, BUSY)),
]


def wait_at_result(planner, buffers):
    """The other work waits for the device, so it does not hold the GIL."""

    def run(output):
        pending = planner.submit(to_step(output))
        time.sleep(SLEEP_S[IDLE])
        started = time.perf_counter()
        plan = pending.result()
        waited = time.perf_counter() - started
        for batch in plan.batches:
            buffers.load(batch)
        return waited

    return run


def packed_sizes(config, steps):
    """The bytes of each step, by the format in planner.proto."""
    tag_and_header, tracked = 40, set()
    for fields in steps:
        requests, finished = fields["requests"], tracked.intersection(fields["finished"])
        tracked -= finished
        new_ids = [each["id"] for each in requests if each["id"] not in tracked]
        tracked.update(new_ids)
        tables = (table for each in requests for table in each.get("block_ids") or each.get("new_block_ids", ()))
        num_int32s = len(requests) * (8 + len(config.kv_groups)) + sum(map(len, tables)) + len(finished)
        yield tag_and_header + 4 * num_int32s + len("\0".join(new_ids).encode())


def measure(name, options, target, echo, newest):
    """p50 and p99, by pace and then by contender."""
    path, (config, recorded) = stream_path(name), load_stream(name)
    payloads = [bytes(size) for size in packed_sizes(config, (fields for fields, _ in recorded))]
    hosts = {
        label: kind(stream_config(path), split=split) for label, (kind, split) in HOSTS.items() if label in options.only
    }

    def contender(label, stack):
        if label == ECHO:
            return timed(echo), payloads
        if label == NEWEST:
            return newest.contender(path, split=False)
        if label in HOSTS:
            host, (kind, split) = hosts[label], HOSTS[label]
            host.reset()
            return lambda output: host.step(output)[split], scheduler_outputs(path, kind is V2Host)
        planner = planner_for(stack, WAITS.get(label, label), target, config)
        run = wait_at_result if label in WAITS else whole_path
        return run(planner, TorchBuffers(config)), scheduler_outputs(path, not HAS_V1_RUNNER)

    def contenders(stack, pace):
        # A wait has its sleep inside the step, so it needs none between steps.
        return {label: contender(label, stack) for label in options.only if pace == BUSY or label not in WAITS}

    return figures_by_pace(contenders, options)


def target_rows(results):
    return [
        (f"{label} / {peer}, {pace}, {name}", runs[pace][label][0] / runs[pace][peer][0], most)
        for label, peer, pace, most in TARGETS
        for name, runs in results.items()
        if {label, peer} <= runs.get(pace, {}).keys()
    ]


def plot(results, peer_titles, path):
    import matplotlib.pyplot as plt

    labels = [*peer_titles, "grpc", "shm", "embedded"]
    figure, panels = plt.subplots(1, len(results), figsize=(9, 3), sharey=True, layout="constrained", squeeze=False)
    for panel, (name, runs) in zip(panels[0], results.items(), strict=True):
        for offset, pace, colour in ((-0.2, IDLE, "#1f5fa8"), (0.2, BUSY, "#a6c4e6")):
            rows = [row + offset for row in range(len(labels))]
            bars = panel.barh(rows, [runs[pace][label][0] for label in labels], 0.4, label=pace, color=colour)
            panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        panel.set(title=f"stream_{name}", xlabel="p50 per step, µs", yticks=range(len(labels)))
        panel.set_yticklabels([peer_titles.get(label, f"Slotwise, {label}") for label in labels])
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panel.invert_yaxis()
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="*", default=["chat", "wide"], help="any of chat, wide and preempt")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="these contenders, such as: V2 shm")
    parser.add_argument("--plot", type=Path, help="write a chart here")
    add_turn_options(parser, rounds=1)
    options = parser.parse_args()
    if options.plot and (options.only or options.pace):
        parser.error("--plot needs every contender at both paces")
    options.only = list(options.only or CONTENDERS)
    if not HAS_V1_RUNNER and any(kind is V1Host and label in options.only for label, (kind, _) in HOSTS.items()):
        parser.error("this environment's vLLM has no V1 runner: run on 0.33, or leave V1 out with --only")
    if options.pace == "idle" and set(options.only) <= WAITS.keys():
        parser.error("the waits are measured only back to back: leave out --pace")
    return options


def main():
    options, results, newest = parse_options(), {}, None
    logging.getLogger("slotwise").setLevel(logging.ERROR)  # The made-up config has warnings.
    python, release = os.environ.get("SLOTWISE_BENCH_NEWEST"), metadata.version("vllm")
    peer_titles = {label: f"vLLM {release}, {label}" for label in (V1, V2) if label in options.only}
    with local_sidecar() as sidecar, echo_stream() as echo, ExitStack() as stack:
        if NEWEST in options.only and python:
            newest = stack.enter_context(child_host(python))
            peer_titles[NEWEST] = f"vLLM {newest.release}, V2"
        elif NEWEST in options.only:
            options.only.remove(NEWEST)
            print("Skipped the newest V2 runner: set SLOTWISE_BENCH_NEWEST to its environment's python.")
        print("Peers:", "; ".join(peer_titles.values()) or "no runner")
        for name in options.streams:
            if not stream_path(name):
                print(f"Skipped stream_{name}: it is kept in ../shared/vectors/vllm. Try preempt.")
            elif options.only:
                results[name] = measure(name, options, sidecar.target, echo, newest)
                print_figures(f"stream_{name}", results[name], list(peer_titles))
    print_targets(target_rows(results))
    if options.plot and results:
        plot(results, peer_titles, options.plot)


if __name__ == "__main__":
    main()
