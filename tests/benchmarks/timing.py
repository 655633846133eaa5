"""Timing contenders in turns, and printing the results."""

import argparse
import gc
import time
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

STEPS_PER_TURN = 100
IDLE, BUSY = "2 ms idle", "back to back"
PACES = {"idle": IDLE, "busy": BUSY}
# Before each step. A real worker sleeps while its device runs, which leaves every cache cold.
SLEEP_S = {IDLE: 0.002, BUSY: 0}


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


def add_turn_options(parser, rounds):
    parser.add_argument("--rounds", type=_at_least_one, default=rounds, help="passes over the steps, at each pace")
    parser.add_argument("--pace", choices=PACES, help="only with 2 ms idle before each step, or only back to back")


def _at_least_one(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, at least 1")
    return int(text)


def figures_by_pace(make_contenders, options):
    """p50 and p99, by pace and then by contender. `make_contenders` gets a stack and the pace."""
    runs = {}
    for pace in [PACES[options.pace]] if options.pace else PACES.values():
        times = take_turns(lambda stack, pace=pace: make_contenders(stack, pace), options.rounds, SLEEP_S[pace])
        runs[pace] = {name: p50_p99(samples) for name, samples in times.items()}
    return runs


def print_figures(title, runs, peers):
    """Each contender's times, and its p50 as a ratio to that of each peer."""
    for pace, figures in runs.items():
        print_table(
            (f"{title}, {pace}", "p50 us", "p99 us", *(f"/ {peer}" for peer in peers)),
            (
                (name, f"{p50:.0f}", f"{p99:.0f}", *(f"{p50 / figures[peer][0]:.2f}" for peer in peers))
                for name, (p50, p99) in figures.items()
            ),
        )


def print_targets(rows):
    """Each row is what was compared, its ratio, and the most that the ratio should be."""
    if rows:
        print_table(
            ("Target", "Ratio", "At most", ""),
            ((what, f"{ratio:.3f}", f"{most:g}", "met" if ratio <= most else "MISSED") for what, ratio, most in rows),
        )
