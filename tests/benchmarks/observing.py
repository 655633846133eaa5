"""What observing costs a worker, beside vLLM's V1 preparation. docs/evidence.md has the method."""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client.timer import StepTimer, microseconds
from slotwise.vllm.observe.observer import Observer
from tests.benchmarks.peer.outputs import scheduler_outputs, stream_config
from tests.benchmarks.peer.runners import V1Host
from tests.benchmarks.timing import print_table, print_targets, take_turns, timed
from tests.commands import eventually
from tests.observe.engines import worker
from tests.streams import load_stream, stream_path

TARGET, TIMING_TARGET = 0.15, 0.02


def cpu_clocks():
    """Each thread's, by its id. Linux numbers them so."""
    return [~int(task.name) << 3 | 6 for task in Path("/proc/self/task").iterdir()]


def newer_threads_s(clocks):
    """CPU time of the threads that have started since, also of those that have ended."""
    return time.process_time() - sum(map(time.clock_gettime, clocks))


def measure(name, idle_s, rounds, sidecar, host, clocks):
    """Means in microseconds a step: V1, the observer in the engine's thread, its timing, and the other threads."""
    path, (config, _), background_s = stream_path(name), load_stream(name), []

    def contenders(stack):
        host.reset()
        outputs, copies, engine = scheduler_outputs(path, False), scheduler_outputs(path, False), worker(config)
        engine.device = "cpu"
        observer = Observer(sidecar.target, engine)
        eventually(lambda: sidecar.scrape()["slotwise_workers",] == 1)
        started = newer_threads_s(clocks)
        stack.callback(lambda: background_s.append(newer_threads_s(clocks) - started))
        stack.callback(observer.close)

        def observe(output):
            observer.before_step(output)
            engine.model_runner._determine_batch_execution_and_padding("NONE", config.max_num_batched_tokens)
            observer.after_step()

        timer, unsent, numbers, due = StepTimer("cpu"), [], itertools.count(), time.monotonic()

        def time_only(_):
            """What timing adds to observing. Like the plugin's thread, it encodes a batch twice a second."""
            nonlocal due
            timer.start()
            timer.stop(next(numbers))
            unsent.append([(at, microseconds(a), microseconds(b)) for at, a, b in timer.finished()])
            if time.monotonic() > due:
                json.dumps(unsent)
                due, unsent[:] = time.monotonic() + 0.5, []

        both = {"V1": (lambda output: host.step(output)[0], outputs), "observer": (timed(observe), copies)}
        return both | {"timing": (timed(time_only), copies)}

    counted = "slotwise_observed_steps_total", "counted"
    before, times = sidecar.scrape()[counted], take_turns(contenders, rounds, idle_s)
    num_steps = len(times["observer"])
    assert sidecar.scrape()[counted] - before == num_steps, "a dropped step would have cost less"
    return *(np.mean(times[name]) for name in ("V1", "observer", "timing")), 1e6 * sum(background_s) / num_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stream", nargs="?", default="wide", help="chat, wide or preempt")
    parser.add_argument("--rounds", type=int, default=3)
    options, rows, ratios = parser.parse_args(), [], []
    if not stream_path(options.stream):
        return print(f"Skipped stream_{options.stream}: it is kept in ../shared/vectors/vllm. Try preempt.")
    host = V1Host(stream_config(stream_path(options.stream)), split=False)
    clocks = cpu_clocks()  # vLLM has threads that poll, which are no cost of observing.
    with local_sidecar() as sidecar:
        for idle_ms in (0, 2, 10):
            v1, own, timing, background = measure(options.stream, idle_ms / 1000, options.rounds, sidecar, host, clocks)
            ratio = (own + background) / v1
            cells = (f"{each:.0f}" for each in (v1, own, background))
            rows.append((f"{idle_ms} ms", *cells, f"{ratio:.3f}", "met" if ratio < TARGET else "MISSED"))
            ratios.append((f"timing / V1, {idle_ms} ms idle", timing / v1, TIMING_TARGET))
    print_table(("Idle", "V1 us", "Engine's thread", "Other threads", "/ V1", f"Below {TARGET}"), rows)
    return print_targets(ratios)


if __name__ == "__main__":
    main()
