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


def take_turns(make_contenders, rounds, idle_s=0):
    """Microseconds per step, by name. Taking turns lets a noisy neighbour slow all alike.

    `make_contenders(stack)` gives, by name, a function with a fresh state that returns its seconds, and its inputs.
    """
    times = defaultdict(list)
    for _ in range(rounds):
        with ExitStack() as stack:
            contenders = make_contenders(stack)
            gc.collect()
            gc.freeze()  # As vLLM's worker does, or the inputs' many objects would make the tail.
            for start in range(0, max(len(inputs) for _, inputs in contenders.values()), STEPS_PER_TURN):
                for name, (function, inputs) in contenders.items():
                    for each in inputs[start : start + STEPS_PER_TURN]:
                        if idle_s:
                            time.sleep(idle_s)
                        times[name].append(function(each) * 1e6)
            gc.unfreeze()
    return times


def p50_p99(samples):
    return np.percentile(samples, [50, 99])


def print_table(header, rows):
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=160).print(table)
