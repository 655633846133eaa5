"""Time per step beside a bare gRPC echo, against context length, and by layout. docs/performance.md has the method."""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import count, islice, product

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config, Step, connect
from slotwise.planner.pipeline import Pipeline
from slotwise.planner.roster import Roster
from slotwise.planner.stateless import compile_kernels
from slotwise.server.attachment import Attachment
from slotwise.server.metrics import Metrics
from slotwise.wire.packed import pack_step
from tests.benchmarks.echo import echo_stream
from tests.cases import known, new, step
from tests.streams import STREAMS, load_stream, stream_path

ECHO, PLANNER, SIDECAR, EMBEDDED, GRPC = (
    "Bare gRPC stream echo",
    "Planner alone",
    "Sidecar, bytes to bytes",
    "plan(), embedded",
    "plan(), gRPC stream",
)
CONTEXTS = (1_000, 8_000, 32_000, 128_000)
STEPS_PER_TURN = 100


def deltas_of(config, steps):
    roster = Roster(config)
    for each in steps:
        delta = roster.resolve(each)
        roster.commit(each, delta)
        yield delta


def contenders(config, steps, target, echo, stack):
    """Each as a function with a fresh state, and its input for every step."""
    deltas = list(deltas_of(config, steps))
    packed = [pack_step(number, delta) for number, delta in enumerate(deltas)]
    return {
        ECHO: (echo, packed),
        PLANNER: (Pipeline(config).plan, deltas),
        SIDECAR: (Attachment(1, "", config, Metrics(), None).plan, packed),
        EMBEDDED: (stack.enter_context(connect("embedded", config)).plan, steps),
        GRPC: (stack.enter_context(connect(target, config, fallback=False)).plan, steps),
    }


def measure(loads, shown, rounds, target, echo):
    """Microseconds per step, by load and contender. They take turns, so that a noisy neighbour slows all alike."""
    times = defaultdict(list)
    for _ in range(rounds):
        with ExitStack() as stack:
            entrants = {name: contenders(*load, target, echo, stack) for name, load in loads.items()}
            for start in range(0, max(len(steps) for _, steps in loads.values()), STEPS_PER_TURN):
                for contender, name in product(shown, loads):
                    function, inputs = entrants[name][contender]
                    for each in inputs[start : start + STEPS_PER_TURN]:
                        started = time.perf_counter()
                        function(each)
                        times[name, contender].append((time.perf_counter() - started) * 1e6)
    return times


def stream_table(name, *setup):
    config, recorded = load_stream(name)
    steps = [Step.from_dict(fields) for fields, _ in recorded]
    times = measure({name: (config, steps)}, (ECHO, PLANNER, SIDECAR, EMBEDDED, GRPC), *setup)
    table = Table(f"stream_{name}", "p50 us", "p99 us", "p50 / echo", box=box.MARKDOWN)
    for (_, contender), samples in times.items():
        p50, p99 = np.percentile(samples, [50, 99])
        table.add_row(contender, f"{p50:.0f}", f"{p99:.0f}", f"{p50 / np.median(times[name, ECHO]):.1%}")
    return table


def decodes(context, num_reqs=256, num_steps=400, block_size=16, **settings):
    """A first step that brings the tables, then decodes, of which one in `block_size` takes a new block."""
    blocks = count(1)
    lengths = {f"r{row}": context + row for row in range(num_reqs)}
    tables = {req_id: list(islice(blocks, length // block_size + 1)) for req_id, length in lengths.items()}
    steps = [step(*(new(req_id, length, length, 1, tables[req_id]) for req_id, length in lengths.items()))]
    for ahead in range(1, num_steps):
        positions = ((req_id, length + ahead) for req_id, length in lengths.items())
        steps.append(
            step(*(known(each, at, 1, *([] if at % block_size else [[next(blocks)]])) for each, at in positions))
        )
    limits = {"num_blocks": next(blocks), "max_model_len": context + num_reqs + num_steps}
    return Config(**limits, kv_groups=[{"block_size": block_size}], **settings), steps


def context_table(*setup):
    shown = (PLANNER, EMBEDDED, GRPC)
    times = measure({context: decodes(context) for context in CONTEXTS}, shown, *setup)
    return _relative_table("Context of 256 decodes", times, CONTEXTS, shown)


def layout_table(*setup):
    """Contexts start 128 to either side of 1,100 and grow by 200, so their mean is 1,200."""
    layouts = {
        "flat": {},
        "padded": {"profile": "gaudi"},
        "padded, contiguous": {"profile": "gaudi", "contiguous_pa": True},
    }
    loads = {name: decodes(1_100 - 128, num_steps=200, block_size=128, **each) for name, each in layouts.items()}
    shown = (PLANNER, EMBEDDED, GRPC)
    return _relative_table("256 decodes, context 1,200", measure(loads, shown, *setup), list(loads), shown)


def _relative_table(title, times, loads, shown):
    """Each load's p50 beside the first one's."""
    table = Table(title, *(f"{contender}, p50 us" for contender in shown), box=box.MARKDOWN)
    for load in loads:
        medians = ((np.median(times[load, each]), np.median(times[loads[0], each])) for each in shown)
        table.add_row(str(load), *(f"{median:.0f} ({median / first:.2f}x)" for median, first in medians))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="*", default=["wide", "chat"], help=f"any of {', '.join(STREAMS)}")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    console = Console(width=120)
    compile_kernels()
    with local_sidecar() as sidecar, echo_stream() as echo:
        for name in options.streams:
            if stream_path(name):
                console.print(stream_table(name, options.rounds, sidecar.target, echo))
            else:
                console.print(f"Skipped stream_{name}: it is kept in ../shared/vectors/vllm. Try hybrid.")
        console.print(context_table(options.rounds, sidecar.target, echo))
        console.print(layout_table(options.rounds, sidecar.target, echo))


if __name__ == "__main__":
    main()
