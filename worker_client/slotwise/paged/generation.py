"""Prompts in, continuations out: the replay simulator schedules, and the paged worker runs."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from slotwise.analysis.simulator import Simulator
from slotwise.analysis.traces import TraceRequest
from slotwise.client import Config, ConfigError, Step, StepError
from slotwise.paged.worker import PagedWorker

Prompts = Sequence[Sequence[int]]


def fit_config(settings: Mapping[str, Any], prompts: Prompts, max_tokens: int, max_model_len: int) -> Config:
    """A config in which the prompts can all run at once, wherever `settings` are silent."""
    given = {key: value for key, value in settings.items() if value is not None or key == "null_block"}
    roomy = Config.from_dict({"max_model_len": min(max_model_len, 4096), "num_blocks": 4096} | given)
    block_size = roomy.tokens_per_block[0]
    blocks = sorted(-(-min(len(prompt) + max_tokens, max_model_len) // block_size) for prompt in prompts)
    fitted = {
        "max_model_len": min(max(blocks, default=1) * block_size, max_model_len),
        "num_blocks": 1 + sum(blocks[-roomy.max_num_seqs :]),
    }
    return Config.from_dict(fitted | given)


def generate(worker: PagedWorker, prompts: Prompts, max_tokens: int, stop: Collection[int] = ()) -> list[list[int]]:
    """Each prompt's continuation, up to `max_tokens` or through the first token in `stop`."""
    _require_room(worker, prompts, max_tokens)
    prefixes: dict[tuple[int, int], int] = {}

    def prefix_id(before: int, token: int) -> int:
        return prefixes.setdefault((before, token), len(prefixes))

    trace = [
        TraceRequest(0, len(each), max_tokens, (*accumulate(each, prefix_id, initial=-1),)[1:], hash_block_tokens=1)
        for each in prompts
    ]
    scheduler = Simulator(worker.planner.config, trace)
    unsent = dict(zip(scheduler.req_ids, prompts, strict=True))
    outputs: dict[str, list[int]] = {req_id: [] for req_id in unsent}
    for step in scheduler.steps():
        new = {each["id"]: unsent.pop(each["id"]) for each in step["requests"] if each["id"] in unsent}
        for req_id, token in worker.execute(Step.from_dict(step), new).items():
            outputs[req_id].append(token)
            if token in stop:
                scheduler.stop(req_id)
    worker.execute(Step(finished=scheduler.req_ids), {})
    return list(outputs.values())


def _require_room(worker: PagedWorker, prompts: Prompts, max_tokens: int) -> None:
    config = worker.planner.config
    if max_tokens < 1:
        raise ConfigError(f"must be at least 1, not {max_tokens}", "max_tokens")
    cache_tokens = (config.num_blocks - (config.null_block is not None)) * config.tokens_per_block[0]
    for number, prompt in enumerate(prompts, 1):
        worker.check_prompt(prompt, f"prompt {number}")
        for name, limit in ("max_model_len", config.max_model_len), ("num_blocks", cache_tokens):
            if len(prompt) + max_tokens > limit:
                problem = f"its {len(prompt)} tokens and {max_tokens} new ones are above the {limit} that {name} allows"
                raise StepError(problem, f"prompt {number}")
