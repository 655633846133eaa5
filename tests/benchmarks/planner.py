"""The whole path of each layout beside the plain flat one, and how it grows. docs/evidence.md has the method."""

import argparse
import logging
from functools import partial

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import agree, dispatch
from tests.benchmarks.cold_compile import report_cold_compile
from tests.benchmarks.loads import decodes, mid_decodes, planner_for, prefills, whole_path
from tests.benchmarks.timing import add_turn_options, figures_by_pace, print_figures, print_targets
from tests.scheduler_outputs import scheduler_output

DATA_PARALLEL = "data-parallel"
# Each table's title and loads. A load has its maker, and the most that its time should be of the first load's.
TABLES = {
    "layouts": (
        "256 decodes, context 1,200",
        {
            "flat": (mid_decodes, None),
            "padded": (partial(mid_decodes, profile="gaudi"), 1.3),
            "contiguous": (partial(mid_decodes, profile="gaudi", contiguous_pa=True), None),
            "ascend": (partial(mid_decodes, profile="ascend"), 1.25),
            "dcp": (partial(mid_decodes, dcp_size=2), 1.25),
            "int32": (partial(mid_decodes, slot_dtype="int32"), 1.25),
            DATA_PARALLEL: (mid_decodes, 1.25),
        },
    ),
    "context": (
        "Context of 256 decodes",
        {"1K": (partial(decodes, 1_000), None), "128K": (partial(decodes, 128_000), 1.5)},
    ),
    "rows": ("Decodes", {f"{rows}": (partial(decodes, 1_000, rows), None) for rows in (256, 2_560)}),
    "prefills": ("Prefill tokens", {f"{tokens}": (partial(prefills, tokens), None) for tokens in (4_096, 40_960)}),
}


def agreed_with_twin(config):
    """The shape that two ranks settle on when both have a full batch of decodes."""
    own = dispatch(config, config.max_num_seqs, uniform_decode=True)
    return agree(config, [own, own])[0]


def compare(title, loads, target, options):
    """Prints each load's time beside the first one's, and returns the rows for the table of targets."""
    from slotwise.client.buffers import TorchBuffers  # It needs torch, which `--compile` does not.

    first, made = next(iter(loads)), {}
    for name, (make, _) in loads.items():
        if name == first or not options.only or name in options.only:
            config, steps = make()
            made[name] = config, [scheduler_output(fields) for fields in steps]

    def contenders(stack, _):
        paths = {}
        for name, (config, outputs) in made.items():
            planner = planner_for(stack, options.transport, target, config)
            agreed = agreed_with_twin(config) if name == DATA_PARALLEL else None
            paths[name] = whole_path(planner, TorchBuffers(config), agreed), outputs
        return paths

    runs = figures_by_pace(contenders, options)
    print_figures(f"{title}, {options.transport}", runs, [first])
    return [
        (f"{name} / {first}, {pace}", figures[name][0] / figures[first][0], most)
        for name, (_, most) in loads.items()
        for pace, figures in runs.items()
        if most and name in figures
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", nargs="+", choices=TABLES, default=list(TABLES))
    names = [name for _, loads in TABLES.values() for name in loads]
    parser.add_argument("--only", nargs="+", choices=names, help="these loads, beside their table's first")
    parser.add_argument("--transport", choices=["shm", "embedded", "grpc"], default="shm", help="targets are for shm")
    parser.add_argument("--compile", action="store_true", help="measure a cold compile, in place of the tables")
    parser.add_argument("--baseline", help="with --compile: another checkout, to measure in the same run")
    add_turn_options(parser, rounds=4)
    options = parser.parse_args()
    if options.compile:
        report_cold_compile(options.baseline)
        return
    logging.disable(logging.WARNING)  # Of the made-up configs.
    targets = []
    with local_sidecar() as sidecar:
        for title, loads in map(TABLES.get, options.table):
            if not options.only or loads.keys() & options.only:
                targets += compare(title, loads, sidecar.target, options)
    if options.transport == "shm":
        print_targets(targets)


if __name__ == "__main__":
    main()
