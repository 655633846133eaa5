"""Short ways to write a padded case. Every plan made here is verified."""

from itertools import count, islice, product

from slotwise.client import Config, connect, verify
from tests.cases import new, step

LLAMA_8B = {"num_kv_heads": 8, "head_size": 128}
SMALL = {
    "num_blocks": 48,
    "kv_groups": [{"block_size": 4}],
    "max_num_seqs": 16,
    "max_num_batched_tokens": 64,
    "max_model_len": 128,
}


def gaudi(**settings):
    """Blocks hold 4 tokens."""
    buckets = {
        "prompt_buckets": list(product([1, 2, 4], [4, 8, 16], [0, 4])),
        "decode_buckets": list(product([4, 8], [1], [8, 16, 48])),
    }
    return Config(profile="gaudi", **(SMALL | buckets | settings))


def planned(config, *requests):
    plan = connect("embedded", config).plan(step(*requests))
    verify(config, requests, plan)
    return plan


def batches(config, *requests):
    return planned(config, *requests).to_dict()["batches"]


def prefills(lengths, block_size=128):
    """A last chunk for each (query, context), with ids from "0" and blocks of its own."""
    blocks = count()
    return [
        new(str(index), context + query, context, query, list(islice(blocks, -(-(context + query) // block_size))))
        for index, (query, context) in enumerate(lengths)
    ]


def groups(plan):
    return [([int(req_id) for req_id in batch.req_ids], batch.shape) for batch in plan.batches]


def settings_of(case):
    """A vector's config and prepared buckets, in our names."""
    given = {key: value for key, value in case["config"].items() if key not in ("env", "skip_decode_block_clamp")}
    return {
        "profile": "gaudi",
        "kv_groups": [{"block_size": given.pop("block_size")}],
        "num_blocks": given.pop("num_kv_blocks"),
        "num_spec_tokens": given.pop("num_speculative_tokens", 0),
        **given,
        **{key: case[key] for key in ("prompt_buckets", "decode_buckets") if key in case},
    }
