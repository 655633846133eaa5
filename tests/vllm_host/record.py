"""Records tests/vectors/vllm/*two_lists* from the installed vLLM: `python -m tests.vllm_host.record`.

It needs 0.34 or later, and uses no code of Slotwise. The same release gives the same bytes.
"""

import gzip
import json
import random
from importlib import metadata
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.benchmarks.peer.runners import V2Host, graph_manager
from tests.vllm_host.scheduler import CHUNKED, FULL, MAMBA, WINDOW, SchedulerDriver, Setup, graphs

FOLDER = Path(__file__).parents[1] / "vectors" / "vllm"
LISTS = ("prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes")
MODES = ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE")
# By name: max_num_seqs, max_num_batched_tokens, the prefill and the decode list, and a cap on a decode's tokens.
GRAPH_CASES = {
    "both": (16, 128, [6, 20, 100], [1, 3, 5], None),
    "prefill_only": (24, 256, [16, 48], None, None),
    "decode_only": (24, 256, None, [2, 7, 24], None),
    "default_decodes_of_a_large_engine": (300, 2048, [1024], None, None),
    "unsorted_and_too_large": (8, 64, [64, 8, 8, 65], [9, 4, 1, 4], None),
    "decodes_above_prefills": (32, 256, [4, 8], [16, 32], None),
    "no_prefill_graphs": (12, 96, [], [1, 12], None),
    "no_decode_graphs": (12, 96, [8, 64], [], None),
    "small_budget": (16, 30, [10, 30], [2, 16], None),
    "capped_decodes": (16, 128, [12], [1, 2, 8, 16], 14),
}
STREAMS = {
    "drafts": Setup(num_spec_tokens=3, num_blocks=50, compilation=graphs(MODES[0], [10, 30, 70], [2, 3]), seed=1),
    "async_hybrid": Setup(
        (FULL, WINDOW, MAMBA), 2, depth=2, num_blocks=120, compilation=graphs(MODES[0], [8, 40, 100], [1, 4]), seed=2
    ),
    "chunked": Setup((FULL, CHUNKED), 2, depth=3, compilation=graphs("FULL", [5, 14, 64], [2, 7]), seed=3),
}
SHAPE = "[graph mode, padded tokens, padded requests or null where the graph does not fix them]"
CONFIG = "the settings given to vLLM, under Slotwise's names"


def source(how):
    return {"package": f"vllm {metadata.version('vllm')}", "how": how, "script": "tests/vllm_host/record.py"}


def config_of(setup):
    given = dict(setup.compilation)
    names = "max_num_seqs", "max_num_batched_tokens", "max_model_len", "num_spec_tokens", "num_blocks"
    return {**{name: getattr(setup, name) for name in names}, "graph_mode": given.pop("cudagraph_mode"), **given}


def shape_of(mode, num_tokens, num_reqs):
    return [mode, num_tokens, num_reqs if mode == "FULL" else None]


def described(descriptor):
    return shape_of(descriptor.cg_mode.name, descriptor.num_tokens, descriptor.num_reqs)


def graph_setups():
    for (name, (seqs, tokens, prefill, decode, cap)), mode, drafts in product(GRAPH_CASES.items(), MODES, (0, 2)):
        if mode in MODES[:2] or name == "both":
            capped = {"max_decode_cudagraph_capture_tokens": cap} if cap else {}
            limits = {"max_num_seqs": seqs, "max_num_batched_tokens": tokens, "num_spec_tokens": drafts}
            yield f"{name}-{mode}-{drafts}", Setup(compilation=graphs(mode, prefill, decode, **capped), **limits)


def loads(setup, sizes):
    """(requests, tokens, is a uniform decode), on both sides of every size."""
    query_len, budget = 1 + setup.num_spec_tokens, setup.max_num_batched_tokens
    edges = {1, budget, *sizes, *(size + 1 for size in sizes if size < budget)}
    most = min(setup.max_num_seqs, budget // query_len)
    counts = {min(-(-edge // query_len), most) for edge in edges}
    return [(count, count * query_len, True) for count in sorted(counts)] + [(1, edge, False) for edge in sorted(edges)]


def dispatched(manager, load, num_ranks=1, rank=0):
    from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp

    num_reqs, num_tokens, uniform = load
    per_request = num_tokens // num_reqs if uniform else None
    return described(dispatch_cg_and_sync_dp(manager, num_reqs, num_tokens, per_request, num_ranks, rank)[0])


def agreed(manager, ranks):
    """Runs each rank twice, with a sum in place of the all-reduce: once to learn its vote, then with all the votes."""
    from vllm.v1.worker.gpu import dp_utils

    def run_ranks(all_reduce):
        with patch.object(dp_utils, "get_dp_group", lambda: SimpleNamespace(cpu_all_reduce_=all_reduce)):
            return [dispatched(manager, load, len(ranks), rank) for rank, load in enumerate(ranks)]

    votes = []
    run_ranks(lambda vote: votes.append(vote.clone()))
    assert len(votes) == len(ranks)
    return run_ranks(lambda vote: vote.copy_(torch.stack(votes).sum(0)))


def record_graphs():
    draw, cases = random.Random(0), []
    for name, setup in graph_setups():
        engine = setup.vllm_config()
        manager, compilation = graph_manager(engine), engine.compilation_config
        resolved = {key: getattr(compilation, key) or [] for key in (*LISTS, "cudagraph_capture_sizes")}
        queries = loads(setup, resolved["cudagraph_capture_sizes"])
        decodes = [load for load in queries if load[2]]
        groups = [draw.choices(pool, k=draw.choice([2, 3])) for pool in [decodes] * 3 + [queries] * 7]
        cases.append(
            {
                "name": name,
                "config": config_of(setup),
                "resolved": resolved,
                "queries": [[load, dispatched(manager, load)] for load in queries],
                "data_parallel": [[ranks, agreed(manager, ranks)] for ranks in groups],
            }
        )
    header = {
        "source": source(
            "VllmConfig and dispatch_cg_and_sync_dp with the V2 runner's graph manager, on a CPU, on a platform with "
            "vLLM's generic default sizes. The ranks ran in one process, with a sum in place of their all-reduce."
        ),
        "fields": {
            "config": CONFIG,
            "resolved": "what vLLM's compilation config holds afterwards",
            "queries": f"[load, shape]. A load is [requests, tokens, is a uniform decode]; a shape is {SHAPE}",
            "data_parallel": "[each rank's load, the shape that each rank runs]",
        },
    }
    lines = ",\n".join(map(compact, cases))
    (FOLDER / "graph_two_lists.json").write_text(f'{compact(header)[:-1]},"cases":[\n{lines}\n]}}\n')


def step_of(step, is_async):
    """In the JSON form of Slotwise's steps."""
    output, cached = step.output, step.output.scheduled_cached_reqs
    requests = {
        new.req_id: {
            "num_prompt_tokens": new.prompt_len,
            "num_output_tokens": len(new.prefill_token_ids) - new.prompt_len,
            "num_computed_tokens": new.num_computed_tokens,
            "block_ids": new.block_ids,
        }
        for new in output.scheduled_new_reqs
    }
    columns = cached.req_ids, cached.num_computed_tokens, cached.num_output_tokens, cached.new_block_ids
    for req_id, computed, outputs, blocks in zip(*columns, strict=True):
        requests[req_id] = {"num_computed_tokens": computed, "num_output_tokens": outputs}
        if blocks:
            requests[req_id]["new_block_ids"] = blocks
        if is_async:
            requests[req_id]["num_rejected_tokens"] = step.num_rejected_tokens[req_id]
    for req_id, drafts in output.scheduled_spec_decode_tokens.items():
        requests[req_id]["num_draft_tokens"] = len(drafts)
    scheduled = output.num_scheduled_tokens.items()
    listed = [{"id": req_id, "num_scheduled_tokens": count, **requests[req_id]} for req_id, count in scheduled]
    return {"finished": sorted(output.finished_req_ids), "requests": listed}


def record_stream(name, setup, num_steps=400):
    driver, records = SchedulerDriver(setup), []
    host = V2Host.of_engine(driver.vllm_config, driver.kv_cache_config)
    async_spec = setup.depth > 1 and setup.num_spec_tokens > 0
    for step in driver.steps(num_steps):
        fields = step_of(step, async_spec)
        host.step(step.output)
        contexts = [step.context_lens[req_id] for req_id in host.order]
        shape = host.graph and shape_of(*host.graph)
        records.append(compact({"step": fields, "order": host.order, "shape": shape, "context_lens": contexts}))
    depth = {"async_scheduling_depth": setup.depth} if setup.depth > 2 else {}
    state = {"num_speculative_blocks": setup.num_spec_tokens}
    groups = [group | state if group.get("recurrent") else group for group in setup.kv_groups]
    header = {
        "source": source(
            f"its scheduler, with {setup.depth} step(s) in flight, on synthetic requests and tokens (seed "
            f"{setup.seed}), and the host code of its V2 runner on a CPU"
        ),
        "config": config_of(setup) | {"kv_groups": groups, "async_spec": async_spec, **depth},
        "fields": {
            "config": CONFIG,
            "step": "the SchedulerOutput, in the JSON form of Slotwise's steps",
            "order": "the runner's request id for each row",
            "shape": f"{SHAPE}, or null if nothing was scheduled",
            "context_lens": "each row's tokens in the cache, summed by the script from the drafts that it accepted",
        },
        "stats": dict(sorted((+driver.seen).items())),
    }
    text = "\n".join([compact(header), *records, ""])
    (FOLDER / f"stream_two_lists_{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def compact(value):
    return json.dumps(value, separators=(",", ":"))


if __name__ == "__main__":
    record_graphs()
    for stream in STREAMS.items():
        record_stream(*stream)
