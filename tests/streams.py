"""Steps recorded from vLLM 0.33's scheduler, with what its V1 runner made of them."""

import gzip
import json
from pathlib import Path

from slotwise.client import Config

VECTORS = Path(__file__).parent / "vectors" / "vllm"
# The large streams and the public traces are kept beside the repository, not in it.
SHARED = Path(__file__).parents[2] / "shared"
STREAMS = ("async_spec", "chat", "hybrid", "preempt", "spec", "wide")
NOT_PLANNER_SETTINGS = ("prefix_caching", "async_scheduling", "long_prefill_token_threshold")


def stream_path(name):
    paths = (folder / f"stream_{name}.jsonl.gz" for folder in (VECTORS, SHARED / "vectors" / "vllm"))
    return next((path for path in paths if path.exists()), None)


def load_stream(name, **settings):
    """The config, and for each step its JSON form and its record."""
    with gzip.open(stream_path(name), "rt") as file:
        header, *records = map(json.loads, file)
    recorded = header["config"]
    async_spec = recorded["async_scheduling"] and recorded["num_spec_tokens"] > 0
    fields = {key: value for key, value in recorded.items() if key not in NOT_PLANNER_SETTINGS}
    steps, rejected = [], {}
    for record in records:
        steps.append((to_step(record, rejected), record))
        if async_spec:
            rejected = {
                req_id: drafts - record["accepted"].get(req_id, 0) for req_id, drafts in record["drafts"].items()
            }
    return Config(**fields, async_spec=async_spec, **settings), steps


def to_step(record, rejected):
    requests = {
        new["id"]: {
            "num_prompt_tokens": new["prompt_len"],
            "num_computed_tokens": new["computed"],
            "block_ids": new["block_ids"],
        }
        for new in record["new"]
    }
    for cached in record["cached"]:
        request = {"num_computed_tokens": cached["computed"], "num_output_tokens": cached["output_len"]}
        if cached["new_block_ids"]:
            request["block_ids" if cached["resumed"] else "new_block_ids"] = cached["new_block_ids"]
        if cached["id"] in rejected:
            request["num_rejected_tokens"] = rejected[cached["id"]]
        requests[cached["id"]] = request
    for req_id, drafts in record["drafts"].items():
        requests[req_id]["num_draft_tokens"] = drafts
    listed = [
        {"id": each, "num_scheduled_tokens": count, **requests[each]} for each, count in record["scheduled"].items()
    ]
    return {"finished": record["finished"], "requests": listed}
