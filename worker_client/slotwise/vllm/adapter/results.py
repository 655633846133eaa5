"""Reading how many tokens each request sampled, at the moment when the engine itself has them on the host."""

from collections.abc import Callable
from typing import Any

# A step's result comes from the first, unless that returns None and leaves it to the second.
_METHODS = ("execute_model", "sample_tokens")


def has_async_drafts(worker: Any) -> bool:
    """Whether the scheduler makes a step before it knows which drafts of the steps before were rejected."""
    vllm_config = worker.vllm_config
    return bool(vllm_config.speculative_config and getattr(vllm_config.scheduler_config, "async_scheduling", False))


def max_drafts_in_flight(worker: Any) -> int:
    """The most drafts of one request that the scheduler counts before it knows their fate."""
    if not has_async_drafts(worker):
        return 0
    speculation = worker.vllm_config.speculative_config
    return int(speculation.num_speculative_tokens * (worker.vllm_config.max_concurrent_batches - 1))


def is_output_rank(worker: Any) -> bool:
    """Whether this is the first rank of the last pipeline stage, the only one whose results the executor fetches."""
    parallel = worker.vllm_config.parallel_config
    stage_size = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    num_ranks = stage_size * parallel.pipeline_parallel_size
    return bool(worker.rank % num_ranks == num_ranks - stage_size)


def watch_results(worker: Any, on_result: Callable[[Any], None]) -> Callable[[], None]:
    """`on_result` gets each result as the worker returns it, which may be pending. Returns what ends the watch."""
    methods = {name: getattr(worker, name) for name in _METHODS}
    replaced = {name: vars(worker)[name] for name in _METHODS if name in vars(worker)}

    def watching(method: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if (result := method(*args, **kwargs)) is not None:
                on_result(result)
            return result

        return watched

    def unwatch() -> None:
        for name in _METHODS:
            vars(worker).pop(name, None)
        vars(worker).update(replaced)

    vars(worker).update({name: watching(method) for name, method in methods.items()})
    return unwatch


def when_fetched(result: Any, on_output: Callable[[Any], None]) -> None:
    """Calls `on_output` with the ModelRunnerOutput, in the thread that fetches it. Nothing is fetched here."""
    if not hasattr(result, "get_output"):
        on_output(result)
        return
    get_output, own = result.get_output, vars(result)

    def watched_get_output(*args: Any, **kwargs: Any) -> Any:
        own.pop("get_output", None)  # It forms a cycle, which would keep the result's device tensors alive.
        output = get_output(*args, **kwargs)
        on_output(output)
        return output

    own["get_output"] = watched_get_output


def rejected_drafts(output: Any, num_drafts: dict[str, int]) -> dict[str, int]:
    """By id, for the requests that had drafts and sampled: all tokens but the last are accepted drafts."""
    if not (sampled := output.sampled_token_ids):
        return {}
    # Up to 0.33 the scheduler goes by this map, which need not follow the order of the ids.
    rows = getattr(output, "req_id_to_index", None) or {req_id: row for row, req_id in enumerate(output.req_ids)}
    return {req_id: count + 1 - size for req_id, count in num_drafts.items() if (size := len(sampled[rows[req_id]]))}
