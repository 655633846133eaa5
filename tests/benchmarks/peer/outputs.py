"""A recorded stream, as the `SchedulerOutput` objects that vLLM's scheduler would hand to a runner."""

import gzip
import json
from sys import intern

from tests.benchmarks.peer.host import HAS_V1_RUNNER, set_up


def stream_config(path):
    with gzip.open(path, "rt") as file:
        return json.loads(file.readline())["config"]


def stream_records(path):
    with gzip.open(path, "rt") as file:
        return [json.loads(line) for line in file][1:]


def scheduler_outputs(path, v2):
    """One output for each step, in the V1 or the V2 runner's format. Runners mutate them, so each call makes new ones.

    Token ids are made up, and sampling is greedy, which costs a runner least. Request ids are interned: a
    scheduler in the worker's process sends the same string objects at every step.
    """
    if not (v2 or HAS_V1_RUNNER):
        raise ValueError("This release of vLLM has no V1 runner")
    set_up()
    max_model_len = stream_config(path)["max_model_len"]
    prompt_lens, previous, outputs = {}, {}, []
    for record in stream_records(path):
        prompt_lens.update((new["id"], new["prompt_len"]) for new in record["new"])
        new, cached = record["new"], record["cached"]
        if v2:
            # V2 forgets a preempted request, so it comes back as a new one, with its output so far.
            new = new + [{**each, "block_ids": each["new_block_ids"]} for each in cached if each["resumed"]]
            cached = [each for each in cached if not each["resumed"]]
        new_reqs = [_new_request(each, prompt_lens[each["id"]], max_model_len, v2) for each in new]
        # V1 is sent all the tokens of a request that sat out the last step.
        returning = [] if v2 else [each for each in cached if each["id"] not in previous]
        all_token_ids = {
            intern(each["id"]): _tokens(prompt_lens[each["id"]] + each["output_len"]) for each in returning
        }
        outputs.append(_output(record, new_reqs, _cached_requests(cached, all_token_ids)))
        previous = record["scheduled"]
    return outputs


def _tokens(count):
    return list(range(count))


def _new_request(request, prompt_len, max_model_len, v2):
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import NewRequestData

    return NewRequestData(
        req_id=intern(request["id"]),
        prompt_token_ids=_tokens(prompt_len),
        prefill_token_ids=_tokens(prompt_len + request.get("output_len", 0)) if v2 else None,
        block_ids=tuple(request["block_ids"]),
        num_computed_tokens=request["computed"],
        sampling_params=SamplingParams(temperature=0, max_tokens=max_model_len - prompt_len),
        mm_features=[],
        pooling_params=None,
        lora_request=None,
    )


def _cached_requests(cached, all_token_ids):
    from vllm.v1.core.sched.output import CachedRequestData

    resumed = {intern(each["id"]) for each in cached if each["resumed"]}
    for_v1 = {"resumed_req_ids": resumed, "all_token_ids": all_token_ids} if HAS_V1_RUNNER else {}
    return CachedRequestData(
        req_ids=[intern(each["id"]) for each in cached],
        new_block_ids=[tuple(each["new_block_ids"]) if each["new_block_ids"] else None for each in cached],
        num_computed_tokens=[each["computed"] for each in cached],
        num_output_tokens=[each["output_len"] for each in cached],
        new_token_ids=[],
        **for_v1,
    )


def _output(record, new_reqs, cached_reqs):
    from vllm.v1.core.sched.output import SchedulerOutput

    return SchedulerOutput(
        scheduled_new_reqs=new_reqs,
        scheduled_cached_reqs=cached_reqs,
        num_scheduled_tokens={intern(req_id): count for req_id, count in record["scheduled"].items()},
        total_num_scheduled_tokens=sum(record["scheduled"].values()),
        scheduled_spec_decode_tokens={intern(req_id): _tokens(count) for req_id, count in record["drafts"].items()},
        finished_req_ids=set(map(intern, record["finished"])),
        preempted_req_ids=set(map(intern, record["preempted"])),
        scheduled_encoder_inputs={},
        free_encoder_mm_hashes=[],
    )
