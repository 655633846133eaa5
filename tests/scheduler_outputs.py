"""Stand-ins for vLLM's SchedulerOutput, with the attributes that `to_step` reads. benchmarks/peer has real ones."""

from types import SimpleNamespace


def scheduler_output(fields, prompts=None):
    """From a step's JSON form, in the V1 runner's format. Given a dict to keep `prompts` in, in the V2 runner's."""
    cached = SimpleNamespace(
        req_ids=[], resumed_req_ids=set(), new_block_ids=[], num_computed_tokens=[], num_output_tokens=[]
    )
    new, resumed, requests = [], [], fields["requests"]
    for request in requests:
        if prompts is not None and "num_prompt_tokens" in request:
            prompts[request["id"]] = request["num_prompt_tokens"]
        if "num_prompt_tokens" in request and not request.get("num_output_tokens"):
            new.append(_new(request, request["num_prompt_tokens"], prompts is not None))
        elif "block_ids" in request and prompts is not None:
            resumed.append(_new(request, prompts[request["id"]], True))
        else:
            if "block_ids" in request:
                cached.resumed_req_ids.add(request["id"])
            tables = request.get("block_ids") or request.get("new_block_ids")
            cached.req_ids.append(request["id"])
            cached.new_block_ids.append(tables and tuple(tables))
            cached.num_computed_tokens.append(request["num_computed_tokens"])
            cached.num_output_tokens.append(request.get("num_output_tokens", 0))
    if prompts is not None:  # As from 0.34, which has only this format.
        del cached.resumed_req_ids
    return SimpleNamespace(
        scheduled_new_reqs=new + resumed,
        scheduled_cached_reqs=cached,
        num_scheduled_tokens={request["id"]: request["num_scheduled_tokens"] for request in requests},
        scheduled_spec_decode_tokens={
            request["id"]: [0] * request["num_draft_tokens"] for request in requests if request.get("num_draft_tokens")
        },
        finished_req_ids=set(fields.get("finished", ())),
        kv_cache_block_copies=fields.get("block_copies"),
    )


def _new(request, prompt_len, is_v2):
    return SimpleNamespace(
        req_id=request["id"],
        prompt_token_ids=range(prompt_len),
        prompt_embeds=None,
        prefill_token_ids=range(prompt_len + request.get("num_output_tokens", 0)) if is_v2 else None,
        block_ids=tuple(request["block_ids"]),
        num_computed_tokens=request["num_computed_tokens"],
    )
