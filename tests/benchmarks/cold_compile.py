"""The CPU time of a first start, when Numba's cache is empty."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from slotwise.analysis.local_sidecar import local_sidecar
from tests.benchmarks.timing import print_table, print_targets

SOURCE_ROOTS = ("service", "proto", "worker_client")
# It plans a step too, so that a kernel which is compiled only when first called is counted.
FIRST_PLAN = """
from slotwise.client import Config, Step, connect
with connect("embedded", Config(num_blocks=64)) as planner:
    planner.plan(Step(["a"], [0], [3], num_prompt_tokens=[3], block_ids=[[[1]]]))
"""


def run_connect(variables):
    subprocess.run([sys.executable, "-c", FIRST_PLAN], env=os.environ | variables, check=True)


def run_serve(variables):
    with local_sidecar(**variables):
        pass


# Each start, with the seconds that release 0.1.0 took on the machine of docs/evidence.md.
STARTS = {"connect": (run_connect, 32), "serve": (run_serve, 56)}


def children_cpu_s():
    """Of the child processes that have ended, and of all that they in turn waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cold_cpu_s(start, **variables):
    with tempfile.TemporaryDirectory() as cache:
        before = children_cpu_s()
        start(variables | {"NUMBA_CACHE_DIR": cache})
        return children_cpu_s() - before


def report_cold_compile(baseline):
    """`baseline` is another checkout. Without one, the ratios are to figures from another run, so they drift more."""
    roots = [Path(baseline, root).absolute() for root in SOURCE_ROOTS] if baseline else []
    if not all(root.is_dir() for root in roots):
        sys.exit(f"--baseline: {baseline} is not a checkout of Slotwise")
    path, other = os.pathsep.join(map(str, roots)), "the baseline" if baseline else "0.1.0's recorded time"
    seconds = {
        name: (cold_cpu_s(start), cold_cpu_s(start, PYTHONPATH=path) if baseline else recorded_s)
        for name, (start, recorded_s) in STARTS.items()
    }
    print_table(
        ("Cold compile", "CPU seconds", other),
        ((name, f"{now:.1f}", f"{then:.1f}") for name, (now, then) in seconds.items()),
    )
    print_targets([(f"Cold compile in {name} / {other}", now / then, 1) for name, (now, then) in seconds.items()])
