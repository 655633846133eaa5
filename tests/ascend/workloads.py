"""Random context-parallel configs, and crowded steps for them."""

from slotwise.analysis.simulator import Simulator
from slotwise.analysis.traces import TraceRequest
from slotwise.client import Config


def random_config(rng, **settings):
    interleave = rng.choice([1, 2, 3])
    groups = [{"block_size": interleave * rng.choice([1, 2, 4])}]
    groups += rng.choice([[], [{"block_size": 5, "sharded": False}], [{"block_size": 6, "sliding_window": 7}]])
    profile = rng.choice(["ascend", "ascend", "ascend", "ascend-310p", "cuda", "cuda-v2"])
    fields = {
        "profile": profile,
        "num_blocks": 300,
        "kv_groups": [group | {"kernel_block_size": rng.choice([1, group["block_size"]])} for group in groups],
        "max_num_seqs": 6,
        "max_num_batched_tokens": rng.choice([14, 45]),
        "max_model_len": 48,
        "dcp_size": rng.choice([1, 1, 2, 3]),
        "cp_interleave": interleave,
        "num_spec_tokens": rng.choice([0, 1, 3]),
        "async_spec": rng.random() < 0.5,
        "graph_mode": rng.choice(["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE"]),
        "capture_sizes": rng.choice([None, [2, 3, 4, 8, 12, 24, 40]]),
    }
    if profile.startswith("ascend"):
        fields |= {
            "pcp_size": rng.choice([1, 1, 2, 2, 3, 4]),
            "mla": profile == "ascend" and rng.random() < 0.5,
            "order": rng.choice(["four_region", "three_region", "decode_first"]),
            "spec_method": rng.choice(["mtp", "eagle3"]),
            "chunked_prefill": rng.random() < 0.8,
            "sequence_parallel_size": rng.choice([1, 1, 4]),
        }
    return Config(**(fields | settings))


def random_trace(rng, count=12):
    """Prompts with one hash id are prefixes of each other."""
    return [
        TraceRequest(index * 0.04, rng.randint(1, 30), rng.randint(1, 12), (rng.randrange(6),))
        for index in range(count)
    ]


def random_steps(rng, config):
    return list(Simulator(config, random_trace(rng)).steps())
