"""The loads and engine settings under which a driven runner's arrays are compared with the stock runner's."""

import random
from typing import NamedTuple

from slotwise.analysis.simulator import Simulator
from slotwise.analysis.traces import TraceRequest
from slotwise.client import Config
from tests.streams import load_stream, stream_path

WINDOWED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 48}
GROUPED, CONTIGUOUS = {"VLLM_PROMPT_BS_BUCKET_MAX": "4"}, {"VLLM_CONTIGUOUS_PA": "true"}


class Case(NamedTuple):
    stream: str | None  # None for a simulated load without prefix hits, as no recorded stream is.
    variables: dict = {}  # noqa: RUF012
    options: dict = {}  # noqa: RUF012


CASES = {
    "chat": Case("chat"),
    "wide": Case("wide", GROUPED),
    "spec": Case("spec", options={"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
    "preempt": Case("preempt", GROUPED),
    "async": Case("preempt", options={"async_scheduling": True}),
    "merged": Case("preempt", {"VLLM_MERGED_PREFILL": "true"}),
    "windowed": Case("preempt", options={"model": WINDOWED}),
    "contiguous": Case(None, CONTIGUOUS),
    "contiguous_windowed": Case(None, CONTIGUOUS, {"model": WINDOWED}),
}
RECORDED = "preempt", "async", "windowed", "contiguous"  # These are kept as vectors.


def is_available(name):
    return CASES[name].stream is None or bool(stream_path(CASES[name].stream))


def load_of(name):
    """A config with the limits, and the steps in the JSON form."""
    if stream := CASES[name].stream:
        config, steps = load_stream(stream)
        return config, [fields for fields, _ in steps]
    rng, limits = random.Random(0), {"max_model_len": 512, "max_num_seqs": 16, "max_num_batched_tokens": 128}
    config = Config(profile="gaudi", num_blocks=400, null_block=0, kv_groups=[{"block_size": 16}], **limits)
    trace = [TraceRequest(0.1 * at, rng.randint(5, 300), rng.randint(2, 40), (), at) for at in range(120)]
    return config, [*Simulator(config, trace).steps()]
