"""What a sidecar that is stopped, throttled or flapping costs a worker with default settings.

python -m tests.faults.slow --seconds 20
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config, Step, connect

STEP_S = 0.025
# The seconds for which the sidecar is stopped, and then runs, over and over. None puts a hog on every core.
CYCLES = {"healthy": (), "stopped": (3600, 0), "throttled": (0.095, 0.005), "flapping": (1, 1), "busy machine": None}


def disturb(process, cycle, done):
    while not done.is_set():
        process.send_signal(signal.SIGSTOP)
        done.wait(cycle[0])
        process.send_signal(signal.SIGCONT)
        done.wait(cycle[1])


def work(planner, seconds):
    """Returns the share of time in `plan`, the longest call, and the share of plans that the sidecar made."""
    calls, num_served, started = [], 0, time.monotonic()
    while (before := time.monotonic()) - started < seconds:
        planner.plan(Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]]))
        calls.append(time.monotonic() - before)
        num_served += planner.attached
        time.sleep(STEP_S)
    return sum(calls) / seconds, max(calls), num_served / len(calls)


def measure(sidecar, cycle, seconds):
    with ExitStack() as stack:
        planners = {
            transport: stack.enter_context(connect(sidecar.target, Config(num_blocks=8), transport=transport))
            for transport in ("shm", "grpc")
        }
        planners["embedded"] = connect("embedded", Config(num_blocks=8))  # What planning costs with no sidecar.
        pool, done = stack.enter_context(ThreadPoolExecutor(4)), threading.Event()
        stack.callback(done.set)
        if cycle:
            pool.submit(disturb, sidecar.process, cycle, done)
        for _ in range(len(os.sched_getaffinity(0)) if cycle is None else 0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        return dict(zip(planners, pool.map(work, planners.values(), [seconds] * 3), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each case")
    options = parser.parse_args()
    logging.getLogger("slotwise").setLevel(logging.ERROR)
    with local_sidecar() as running:
        for name, its_cycle in CYCLES.items():
            for way, (lost, longest_s, served) in measure(running, its_cycle, options.seconds).items():
                print(f"{name}, {way}: {lost:.2%} of the time, at most {1000 * longest_s:.0f} ms; {served:.1%} served")
