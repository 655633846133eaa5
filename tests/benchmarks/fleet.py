"""Eight workers on one sidecar: their latency, and its CPU and memory. docs/evidence.md has the method."""

import argparse
import gc
import multiprocessing
import random
import time
from contextlib import ExitStack

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config
from slotwise.server.kernels import load_kernels
from slotwise.vllm import to_step
from tests.benchmarks.loads import planner_for, whole_path
from tests.benchmarks.timing import p50_p99, print_table
from tests.cases import known, new
from tests.scheduler_outputs import scheduler_output
from tests.streams import load_stream, stream_path

NUM_WORKERS, PERIOD_S, STEPS_PER_TURN = 8, 0.010, 300
CONTEXT, ROWS, BLOCK_SIZE = 2**17, 256, 16


def work(stream, target, pipe):
    """Runs a turn of steps whenever it is told to, each on its own tick."""
    from slotwise.client.buffers import TorchBuffers

    config, recorded = load_stream(stream)
    outputs, buffers = [scheduler_output(fields) for fields, _ in recorded[:STEPS_PER_TURN]], TorchBuffers(config)
    gc.freeze()
    while pipe.recv():
        with ExitStack() as stack:
            run, times = whole_path(planner_for(stack, "shm", target, config), buffers), []
            pipe.send("attached")
            start = pipe.recv()
            for number, output in enumerate(outputs):
                time.sleep(max(start + number * PERIOD_S - time.monotonic(), 0))
                times.append(run(output) * 1e6)
            pipe.send(times)
            pipe.recv()  # Leaving would disturb the others.


def turn(sidecar, pipes, offsets):
    """The workers' times, and the share of a core that the sidecar took."""
    for pipe in pipes:
        pipe.send(True)
    for pipe in pipes:
        pipe.recv()
    cpu_s, start = sidecar.scrape()["process_cpu_seconds_total",], time.monotonic() + 0.05
    for pipe, offset in zip(pipes, offsets, strict=False):
        pipe.send(start + offset)
    times = [each for pipe in pipes for each in pipe.recv()]
    share = (sidecar.scrape()["process_cpu_seconds_total",] - cpu_s) / (time.monotonic() - start)
    for pipe in pipes:
        pipe.send(None)
    return times, share


def latency(sidecar, stream, rounds):
    context, rng = multiprocessing.get_context("spawn"), random.Random(0)
    pipes, theirs = zip(*(context.Pipe() for _ in range(NUM_WORKERS)), strict=True)
    workers = [context.Process(target=work, args=(stream, sidecar.target, each), daemon=True) for each in theirs]
    for worker in workers:
        worker.start()
    turn(sidecar, pipes, [0] * NUM_WORKERS)  # Until all have started and have their views.
    fleets = {
        "1 worker": lambda: turn(sidecar, pipes[:1], [0]),
        "8 workers, each on its own clock": lambda: turn(sidecar, pipes, [rng.random() * PERIOD_S for _ in pipes]),
        "8 workers, all at the same instant": lambda: turn(sidecar, pipes, [0] * NUM_WORKERS),
    }
    turns = [{name: run() for name, run in fleets.items()} for _ in range(rounds)]
    for pipe, worker in zip(pipes, workers, strict=True):
        pipe.send(False)
        worker.join()
    figures = {name: p50_p99([each for one in turns for each in one[name][0]]) for name in fleets}
    print_table(
        (
            f"stream_{stream}, a step every 10 ms",
            "p50 us",
            "p99 us",
            "p99 / a lone worker's",
            "Sidecar CPU, of one core",
        ),
        (
            (
                name,
                f"{p50:.0f}",
                f"{p99:.0f}",
                f"{p99 / figures['1 worker'][1]:.2f}",
                f"{sum(one[name][1] for one in turns) / rounds:.1%}",
            )
            for name, (p50, p99) in figures.items()
        ),
    )


def memory(sidecar, num_steps):
    """Every table is full, and in every 100th step a request with a new id replaces one."""
    width = CONTEXT // BLOCK_SIZE
    config = Config(num_blocks=1 + ROWS * width, max_num_seqs=ROWS, max_model_len=CONTEXT)
    ids = [f"first{row}" for row in range(ROWS)]

    def arriving(row):
        return new(ids[row], CONTEXT - 1, CONTEXT - 1, 1, list(range(1 + row * width, 1 + (row + 1) * width)))

    step, rows = to_step(scheduler_output({"requests": [arriving(row) for row in range(ROWS)]})), []
    with ExitStack() as stack:
        planners = [planner_for(stack, "shm", sidecar.target, config) for _ in range(NUM_WORKERS)]
        rounds = num_steps // NUM_WORKERS
        for number in range(1, rounds + 1):
            for planner in planners:
                planner.plan(step)
            if number in (rounds // 100, rounds // 10, rounds // 2, rounds):
                rows.append(
                    (f"{number * NUM_WORKERS:,}", f"{sidecar.scrape()['process_resident_memory_bytes',] / 1e6:.1f}")
                )
            if number % 100 < 2:
                fields = {"requests": [known(req_id, CONTEXT - 1, 1) for req_id in ids]}
                if number % 100 == 0:
                    row = number // 100 % ROWS
                    fields["finished"], ids[row] = [ids[row]], f"r{number}"
                    fields["requests"][row] = arriving(row)
                step = to_step(scheduler_output(fields))
    print_table(("Steps of 8 workers, 256 rows, 128K context", "Sidecar's resident MB"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    load_kernels()
    with local_sidecar() as sidecar:
        for stream in [name for name in ("chat", "wide") if stream_path(name)] or ["preempt"]:
            latency(sidecar, stream, options.rounds)
    with local_sidecar() as sidecar:
        memory(sidecar, options.steps)


if __name__ == "__main__":
    main()
