"""Workers plan through a sidecar that is killed, stopped, throttled and cut off, beside undisturbed twins.

They are also interrupted, and fork.

python -m tests.faults.run --steps 100000 --faults 200
"""

import argparse
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, MisuseError, Step, connect
from tests.ascend.workloads import random_trace
from tests.commands import ROOT
from tests.faults.interrupts import interrupt_at
from tests.faults.relay import Relay

FAULTS = "kill", "stop", "restart", "cut", "neighbour", "throttle", "interrupt", "fork"
PATIENCE_S = 300
# Few blocks, so that requests are preempted, and drafts in flight, so that a snapshot needs all its parts.
SETTINGS = {"num_blocks": 40, "kv_groups": [{"block_size": 4}], "max_num_seqs": 8, "max_model_len": 64}
SETTINGS |= {"max_num_batched_tokens": 32, "num_spec_tokens": 2, "async_spec": True}
NEIGHBOUR = """
import sys
from slotwise.client import Config, Step, connect
planner = connect(sys.argv[1], Config(num_blocks=8), timeout_s=60)
print(flush=True)
while True:
    planner.plan(Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[1]]]))
"""


class Worker:
    def __init__(self, target, transport, profile, seed):
        self.config, self.rng = Config(profile=profile, **SETTINGS), random.Random(seed)
        self.planner = connect(target, self.config, transport=transport)
        self.twin, self.steps = connect("embedded", self.config), self._endless_steps()
        self.num_steps = self.num_alone = self.longest_s = 0
        self.is_served, self.mishap = False, None

    def step(self):
        step, was_attached = Step.from_dict(next(self.steps)), self.planner.attached
        started = time.perf_counter()
        if self.mishap:
            plan, expected, waited_s, self.mishap = self.mishap(step), self.twin.plan(step), 0, None
        elif self.rng.random() < 0.5:
            plan = self.planner.plan(step)
            waited_s, expected = time.perf_counter() - started, self.twin.plan(step)
        else:
            pending, waited_s = self.planner.submit(step), time.perf_counter() - started
            expected = self.twin.plan(step)
            time.sleep(0)  # A fault may come while the plan is in flight.
            started = time.perf_counter()
            plan, waited_s = pending.result(), waited_s + time.perf_counter() - started
        assert bytes(plan) == bytes(expected), f"step {self.num_steps} differs"
        self.is_served = was_attached and self.planner.attached
        self.num_steps, self.num_alone = self.num_steps + 1, self.num_alone + (not self.is_served)
        self.longest_s = max(self.longest_s, waited_s)

    def plan_interrupted(self, step):
        with suppress(KeyboardInterrupt), interrupt_at(self.rng.randrange(130)):
            return self.planner.plan(step)
        return self.planner.plan(step)

    def plan_forked(self, step):
        pending = self.planner.submit(step)
        if not (child := os.fork()):
            try:
                pending.result()
            finally:
                os._exit(sys.exc_info()[0] is not MisuseError)
        assert os.waitpid(child, 0)[1] == 0
        return pending.result()

    def _endless_steps(self):
        for _ in count():
            steps = [*Simulator(self.config, random_trace(self.rng, 100)).steps()]
            yield from steps
            yield {"finished": [f"r{index}" for index in range(100)]}


class Saboteur:
    """Runs beside the workers, and lets each fault strike only once they are all served again."""

    def __init__(self, stack, folder, seed):
        self.address, self._rng, self._workers = f"unix://{folder}/sidecar", random.Random(seed), []
        self._running = stack.enter_context(ExitStack())
        self._sidecar = self._running.enter_context(local_sidecar("--grpc", self.address))
        self.relay = stack.enter_context(closing(Relay(f"{folder}/relay", f"{folder}/sidecar")))
        self.struck, self.given_up = Counter(), threading.Event()

    def run(self, workers, num_faults, steps_between):
        faults = [FAULTS[index % len(FAULTS)] for index in range(num_faults)]
        self._rng.shuffle(faults)
        self._workers = workers
        for fault in faults:
            self._await_service(workers, steps_between)
            getattr(self, fault)()
            self.struck[fault] += 1
        self._await_service(workers, steps_between)

    def kill(self):
        self._sidecar.process.kill()
        self.restart()

    def restart(self):
        self._running.close()
        self._sidecar = self._running.enter_context(local_sidecar("--grpc", self.address))

    def stop(self):
        """Some stops end before a worker goes on alone, and some after it."""
        self._pause(self._rng.choice([0.01, 0.1, 0.5]))

    def throttle(self):
        for _ in range(5):
            self._pause(0.09)
            time.sleep(0.01)

    def interrupt(self):
        for worker in self._workers:
            worker.mishap = worker.plan_interrupted

    def fork(self):
        for worker in self._workers:
            worker.mishap = worker.plan_forked

    def cut(self):
        self.relay.cut()

    def neighbour(self):
        with subprocess.Popen(
            [sys.executable, "-c", NEIGHBOUR, self.address], cwd=ROOT, stdout=subprocess.PIPE
        ) as other:
            assert other.stdout.readline()
            time.sleep(self._rng.uniform(0, 0.05))
            other.kill()

    def _pause(self, seconds):
        self._sidecar.process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self._sidecar.process.send_signal(signal.SIGCONT)

    def _await_service(self, workers, num_steps):
        due, enough = time.monotonic() + PATIENCE_S, None
        while enough is None or workers[0].num_steps < enough:
            assert time.monotonic() < due, "the workers never attached again"
            assert not self.given_up.wait(0.01)
            is_served = all(worker.is_served for worker in workers)
            enough = (enough or workers[0].num_steps + num_steps) if is_served else None


def run(num_steps, num_faults, seed):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        saboteur = Saboteur(stack, folder, seed)
        kinds = ("shm", "cuda"), ("grpc", "ascend"), ("shm", "gaudi")
        workers = [Worker(f"unix://{folder}/relay", *kind, seed + at) for at, kind in enumerate(kinds)]
        for worker in workers:
            stack.enter_context(worker.planner)
        pool = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(saboteur.given_up.set)
        sabotage = pool.submit(saboteur.run, workers, num_faults, -(-num_steps // (len(workers) * num_faults)))
        while not sabotage.done():
            for worker in workers:
                worker.step()
            if not all(worker.is_served for worker in workers):
                time.sleep(0.005)  # Leave the cores to a sidecar that is starting.
        sabotage.result()
    return {
        "steps": sum(worker.num_steps for worker in workers),
        "planned_alone": sum(worker.num_alone for worker in workers),
        "faults": dict(saboteur.struck),
        "longest_stall_ms": {
            " ".join(kind): round(1000 * each.longest_s, 1) for kind, each in zip(kinds, workers, strict=True)
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="at least this many through the sidecar")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("slotwise").setLevel(logging.ERROR)
    print(json.dumps(run(options.steps, options.faults, options.seed), indent=2))
