"""Reading a SchedulerOutput, in the format of either model runner. This runs at every step."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from slotwise.planner.arrays import ABSENT
from slotwise.planner.errors import StepError

Columns = tuple[list[str], list[int], list[int], list[Any], dict[int, int]]


def by_request(scheduler_output: Any) -> tuple[dict[str, int], dict[str, list[int]], set[str]]:
    """The output's own scheduled counts and drafts by id, and its finished ids."""
    return (
        scheduler_output.num_scheduled_tokens,
        scheduler_output.scheduled_spec_decode_tokens,
        scheduler_output.finished_req_ids,
    )


def block_copies(scheduler_output: Any) -> Sequence[tuple[int, int]]:
    """Pairs of a source and a destination block."""
    return scheduler_output.kv_cache_block_copies or ()


def listed_columns(scheduler_output: Any) -> Columns:
    """In the scheduler's order: ids, output and computed counts, and new blocks. Then the arrivals' prompts by index.

    The counts and blocks may be the output's own lists.
    """
    cached, scheduled = scheduler_output.scheduled_cached_reqs, scheduler_output.num_scheduled_tokens
    ids, tables = cached.req_ids, cached.new_block_ids
    computed, outputs = cached.num_computed_tokens, cached.num_output_tokens
    resumed = getattr(cached, "resumed_req_ids", None)  # It went with the V1 runner, in 0.34.
    arrivals = dict.fromkeys(sorted(map(ids.index, resumed)), ABSENT) if resumed else {}
    if new := scheduler_output.scheduled_new_reqs:
        ids, tables, computed, outputs = [*ids], [*tables], [*computed], [*outputs]
        for request in new:
            prompt = request.prompt_token_ids
            arrivals[len(ids)] = prompt_len = _num_embeddings(request) if prompt is None else len(prompt)
            # To the V2 runner a resumed request is a new one, which brings all its tokens so far.
            known = request.prefill_token_ids
            ids.append(request.req_id)
            tables.append(request.block_ids)
            computed.append(request.num_computed_tokens)
            outputs.append(0 if known is None else len(known) - prompt_len)

    listed = [*scheduled]
    if listed != ids:
        order = _order(listed, ids)
        tables, computed, outputs = ([column[index] for index in order] for column in (tables, computed, outputs))
        arrivals = {row: arrivals[index] for row, index in enumerate(order) if index in arrivals}
    return listed, outputs, computed, tables, arrivals


def arrivals_with_context(scheduler_output: Any) -> list[str]:
    """The new and resumed requests that have a prefix hit."""
    cached = scheduler_output.scheduled_cached_reqs
    resumed = getattr(cached, "resumed_req_ids", ())
    new = [request.req_id for request in scheduler_output.scheduled_new_reqs if request.num_computed_tokens]
    return new + [req_id for req_id in resumed if cached.num_computed_tokens[cached.req_ids.index(req_id)]]


def _num_embeddings(request: Any) -> int:
    """From 0.36 the embeddings of computed tokens are cut off. Releases without `prompt_len` send them all."""
    return int(request.prompt_len) if hasattr(request, "prompt_len") else len(request.prompt_embeds)


def _order(listed: list[str], ids: list[str]) -> list[int]:
    """Where each scheduled request stands among the cached and then the new ones."""
    index_of = dict(zip(ids, count(), strict=False))
    for req_id in sorted(index_of.keys() ^ set(listed)):
        raise StepError("must be both in num_scheduled_tokens and among the new or cached requests", "id", req_id)
    return [*map(index_of.__getitem__, listed)]
