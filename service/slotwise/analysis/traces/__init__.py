"""Request traces: when each request arrives, and how long its prompt and its output are."""

import random
from typing import NamedTuple

HASH_BLOCK_TOKENS = 512


class TraceRequest(NamedTuple):
    arrival_s: float
    num_prompt_tokens: int
    num_output_tokens: int
    hash_ids: tuple[int, ...] = ()  # Equal ids mean an equal prompt up to the end of that hash block.
    line: int | None = None
    hash_block_tokens: int = HASH_BLOCK_TOKENS  # The prompt tokens that one hash id stands for.


def builtin_trace(num_requests: int = 600) -> list[TraceRequest]:
    """Chat-like traffic in bursts, where half of the requests start with one of four long system prompts."""
    rng = random.Random(0)
    requests, clock = [], 0.0
    for index in range(num_requests):
        clock += rng.expovariate(30 if index % 300 < 150 else 4)
        prompt, output = 1 + int(rng.lognormvariate(5.8, 1.0)), 1 + int(rng.lognormvariate(4.8, 0.7))
        shared = (rng.randrange(4),) if rng.random() < 0.5 else ()
        requests.append(TraceRequest(clock, prompt + HASH_BLOCK_TOKENS * len(shared), output, shared))
    return requests
