"""A program: tuned buckets, scored by vllm-gaudi's own bucketing, warm-up and defragmenter."""

import argparse
import gzip
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from slotwise.analysis.simulator import Simulator
from slotwise.analysis.tuning.bucket_tuner import lookup_of
from slotwise.analysis.tuning.engine_file import write_shapes
from slotwise.analysis.tuning.fit import with_shapes
from slotwise.analysis.workloads import load_workload
from slotwise.client import Config
from tests.commands import slotwise
from tests.gaudi_host.engine import prepare_host
from tests.streams import VECTORS
from tests.tuning.legal_loads import edge_loads, random_settings, tuned_shapes
from tests.tuning.loads import FRAGMENTED, trace


def probe(runner, loads, most_drafts):
    """Each load on its own, and the shapes that it runs in."""
    chunks, groups, decodes = loads
    for chunk in chunks:
        yield ("chunk", *chunk), [shape for shape, _ in runner.prefills([chunk])]
        runner.forget_misses()
    for rows, query in groups:
        yield ("group", rows, query), [shape for shape, _ in runner.prefills([(0, query)] * rows)]
        runner.forget_misses()
    for decode in decodes:
        for query_len in range(1, most_drafts + 2):
            yield (
                ("decode" if query_len == 1 else "drafts", *decode, query_len),
                [runner.decode_shape(*decode, query_len)],
            )
            runner.forget_misses()


def as_need(config, kind, *load):
    if kind == "chunk":
        return "prefill", (1, load[1], -(-load[0] // config.capacity.block_size)), 0
    return "decode", (load[0], 1, load[2]), load[1]


def judge_configs(runner_type, folder, seeds, record):
    totals, problems, vectors = Counter(), [], []
    for seed in seeds:
        settings, path = random_settings(seed, runner_type.skips_clamp), folder / "buckets.txt"
        present = Config(**settings)
        write_shapes(path, present, shapes := tuned_shapes(present, seed))
        tuned, cold = with_shapes(present, shapes), []
        loads, chunk = edge_loads(present, tuned), present.mamba_chunk_size or 1
        for config, file in (present, None), (tuned, path):
            runner = runner_type(config, file)
            if runner.loaded != ([*config.prompt_buckets], [*config.decode_buckets]):
                problems.append([seed, "loads other buckets", bool(file)])
            problems += [[seed, "is not whole chunks", each] for each in runner.loaded[0] if each[1] % chunk]
            ran, look_up, modelled = dict(probe(runner, loads, config.num_spec_tokens)), lookup_of(config), []
            cold.append({load for load, passes in ran.items() if not runner.warmed.issuperset(passes)})
            is_odd = config.contiguous_pa and config.kv_groups[0].kernel_blocks_per_block > 1
            for load, passes in ran.items():
                if load[0] in {"chunk" * (not config.merged_prefill), "decode" * (not is_odd)}:
                    modelled.append([*as_need(config, *load), load not in cold[-1] and passes[0][1:]])
                    shape, is_warmed = look_up(*modelled[-1][:3])
                    if (is_warmed and shape) != modelled[-1][3]:
                        problems.append([seed, "is modelled wrongly", bool(file), load, passes, shape, is_warmed])
            lists = {name: getattr(config, name) for name in ("prompt_buckets", "decode_buckets") if file}
            cases = random.Random(seed).sample(modelled, min(len(modelled), 250))
            vectors.append({"config": settings | lists, "cases": cases})
            totals["loads"] += len(ran)
        problems += [[seed, "is no longer warmed", load] for load in sorted(cold[1] - cold[0])[:3]]
        totals.update(configs=1, unwarmed_before=len(cold[0]), unwarmed_after=len(cold[1]))
    if record:
        runner, config = runner_type(Config(**FRAGMENTED)), Config(**FRAGMENTED)
        shapes = [[shape for shape, _ in runner.step(fields)] for fields in Simulator(config, trace()).steps()]
        source = "vllm-gaudi 091bbadda10b, by `python -m tests.gaudi_host.judge --configs 30 --record`"
        text = json.dumps({"source": source, "lookups": vectors, "defragmented": shapes}, separators=(",", ":"))
        (VECTORS.parent / "gaudi" / "warm_up.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    return {**totals, "problems": [*{(each[0], each[1]): each for each in problems}.values()]}


def judge_trace(runner_type, folder, path, settings):
    """The report's figures and the engine's, on the half of the trace that the fit has not seen."""
    (folder / "config.json").write_text(json.dumps(settings))
    done = slotwise("tune", path, "--config", folder / "config.json", "--out", folder / "out", "--force", "--json")
    report, result, cold = json.loads(done.stdout), {}, []
    for name, file in ("before", None), ("after", folder / "out"):
        workload = load_workload(path, settings, None)
        runner, passes = runner_type(workload.config, file), []
        for fields in workload._simulator.steps():
            ran = runner.step(fields)
            passes += ran if workload.done >= workload.total // 2 else []
        cold.append({at for at, (shape, _) in enumerate(passes) if shape not in runner.warmed})
        reported = {key: report[name][key] for key in ("misses", "without_graph", "waste", "cost")}
        reported["padding_tokens"] = sum(report[name]["padding_tokens"].values())
        result[name] = {"engine": runner.totals(passes), "report": reported}
    return result | {"helps": report["helps"], "newly_unwarmed": len(cold[1] - cold[0])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--settings", type=json.loads, default={}, help="for the traces, as JSON")
    parser.add_argument("--configs", type=int, default=0, help="how many random configs to try")
    parser.add_argument("--record", action="store_true", help="write the vectors of those configs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prepare_host(folder := Path(name))
        from vllm_gaudi.extension.runtime import get_config

        from tests.gaudi_host.shapes_only import ShapesOnlyRunner

        result = {"slices": get_config().enable_fsdpa_slicing}
        result |= judge_configs(ShapesOnlyRunner, folder, range(options.configs), options.record)
        defaults = {"profile": "gaudi", "bucketing": {"skip_decode_block_clamp": ShapesOnlyRunner.skips_clamp}}
        for path in options.traces:
            result[path.name] = judge_trace(ShapesOnlyRunner, folder, path, defaults | options.settings)
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
