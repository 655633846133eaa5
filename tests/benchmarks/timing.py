"""Timing contenders in turns, and printing the results."""

import gc
import time
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

STEPS_PER_TURN = 100


def timed(function):
    def run(each):
        started = time.perf_counter()
        function(each)
        return time.perf_counter() - started

    return run


class Contender:
    """A function that returns its seconds, and its inputs."""

    def __init__(self, function, inputs):
        self._function, self._inputs, self.num_steps = function, inputs, len(inputs)

    def take_turn(self, start, stop, idle_s):
        """Microseconds for each of these inputs."""
        times = []
        for each in self._inputs[start:stop]:
            if idle_s:
                time.sleep(idle_s)
            times.append(self._function(each) * 1e6)
        return times


def take_turns(make_contenders, rounds, idle_s=0):
    """Microseconds per step, by name. Taking turns lets a noisy neighbour slow all alike.

    `make_contenders(stack)` gives, by name, a function with a fresh state that returns its seconds, and its inputs.
    In place of such a pair it may give an object that acts as a `Contender`.
    """
    times = defaultdict(list)
    for _ in range(rounds):
        with ExitStack() as stack:
            made = make_contenders(stack).items()
            contenders = {name: Contender(*each) if isinstance(each, tuple) else each for name, each in made}
            gc.collect()
            gc.freeze()  # As vLLM's worker does, or the inputs' many objects would make the tail.
            for start in range(0, max(each.num_steps for each in contenders.values()), STEPS_PER_TURN):
                for name, contender in contenders.items():
                    times[name] += contender.take_turn(start, start + STEPS_PER_TURN, idle_s)
            gc.unfreeze()
    return times


def p50_p99(samples):
    return np.percentile(samples, [50, 99])


def print_table(header, rows):
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200).print(table)
