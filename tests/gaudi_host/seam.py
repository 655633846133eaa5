"""Taking a runner through steps up to its first launch, and comparing what it would launch. No model runs."""

import sys
import zlib
from collections import Counter

import numpy as np
import torch

from slotwise.vllm.adapter.arrays import GAUDI_MODULE

LISTS = [f"{kind}block_{name}" for kind in ("", "window_", "chunked_") for name in ("list", "groups", "usage")]
METADATA = "slot_mapping", "seq_lens_tensor", "context_lens_tensor", "attn_bias", *LISTS


def token_at(req_id, positions):
    return (zlib.crc32(req_id.encode()) + 7 * np.asarray(positions, np.int64)) % 30_000


def run_step(runner, output):
    """The runner's own calls, with made-up tokens. Returns the passes in launch order, each a dict."""
    cached, batch = output.scheduled_cached_reqs, runner.input_batch
    cached.all_token_ids = {}
    for req_id, count in zip(cached.req_ids, cached.num_output_tokens, strict=True):
        runner.requests[req_id].output_token_ids[:] = cached.all_token_ids[req_id] = [0] * count
    runner.execute_model(output)
    if not output.num_scheduled_tokens:
        return []
    output, last_rows = runner.scheduler_output, batch.prev_req_id_to_index or {}
    for row, req_id in enumerate(batch.req_ids):
        positions = batch.num_computed_tokens_cpu[row] + np.arange(output.num_scheduled_tokens[req_id])
        if req_id not in last_rows or len(positions) > 1:  # Or its token is on the device alone.
            batch.token_ids_cpu[row, positions] = token_at(req_id, positions)
    runner._ensure_decodes_first(output)
    if not runner.vllm_config.speculative_config:
        sys.modules[GAUDI_MODULE].ensure_multi_token_decodes_last(batch, output.num_scheduled_tokens)
    phases, runner.invalid_req_indices = runner._get_prompts_and_decodes(output), []
    (prefills, _), (decode, _) = runner._prepare_inputs(output, len(phases.prompt_req_ids), len(phases.decode_req_ids))
    passes = [
        _described(ids, tokens, positions, metadata, logits) | {"logits_requests": owners}
        for ids, _, tokens, positions, metadata, logits, owners in zip(*vars(prefills).values(), strict=True)
    ]
    if decode.num_decodes:
        arrays = decode.token_ids, decode.position_ids, decode.attn_metadata, decode.logits_indices
        passes.append(_described(phases.decode_req_ids, *arrays) | {"drafts": decode.spec_decode_metadata})
    for each in passes:
        each["discarded"] = [one for one in each["req_ids"] if batch.req_ids.index(one) in runner.invalid_req_indices]
    if runner.use_async_scheduling:
        _leave_samples_on_the_device(runner, output)
    return passes


def _described(req_ids, tokens, positions, metadata, logits):
    arrays = {"token_ids": tokens, "positions": positions, "logits_indices": logits}
    return {"req_ids": [*req_ids]} | arrays | {name: getattr(metadata, name, None) for name in METADATA}


def _leave_samples_on_the_device(runner, output):
    batch, scheduled = runner.input_batch, output.num_scheduled_tokens
    ends = {each: batch.num_computed_tokens_cpu[row] + scheduled[each] for row, each in enumerate(batch.req_ids)}
    batch.prev_sampled_token_ids = torch.tensor([int(token_at(*each)) for each in ends.items()], dtype=torch.int32)
    batch.prev_req_id_to_index = {each: row for row, each in enumerate(ends) if row not in runner.invalid_req_indices}


def digest(value):
    """A tensor's type, shape and checksum."""
    if not torch.is_tensor(value):
        return value
    return f"{str(value.dtype)[6:]}{[*value.shape]} {zlib.crc32(value.double().numpy().tobytes()):08x}"


def digests(each):
    return {name: digest(value) for name, value in each.items() if value is not None and name != "drafts"}


def differences(stock, driven):
    """For one step, each way in which the passes differ. docs/gaudi.md lists the departures, which are named here."""
    if [each["req_ids"] for each in stock] != [each["req_ids"] for each in driven]:
        kind = "departure: writer first" if _reads_early(stock) else "departure: readers last"
        if _reads_early(driven) or not _reads_early(driven[::-1]):  # Only a hit within the step may change the order.
            kind = "order"
        by_ids = {tuple(each["req_ids"]): each for each in driven}
        pairs = [(each, by_ids[ids]) for each in stock if (ids := tuple(each["req_ids"])) in by_ids]
        return Counter([kind]) + Counter(found for pair in pairs for found in _in_pass(*pair))
    return Counter(found for pair in zip(stock, driven, strict=True) for found in _in_pass(*pair))


def _reads_early(passes):
    """Whether a prefill lists a block in its context that a later pass writes."""
    for turn, each in enumerate(passes):
        if each["context_lens_tensor"] is not None and each["block_list"] is not None:
            written = {slot // 16 for later in passes[turn + 1 :] for slot in later["slot_mapping"].ravel().tolist()}
            if (written - {-1}) & set(each["block_list"].tolist()):
                return True
    return False


def _in_pass(stock, driven):
    if stock.get("drafts") and driven.get("drafts"):
        stock, driven = _real_rows(stock), _real_rows(driven)
        yield "departure: drafts"
    if len(owners := stock.get("logits_requests", ())) > len(driven.get("logits_requests", ())):
        # Only the logit of a request's last token remains, and only if that token ends its replay.
        last = dict(zip(owners, stock["logits_indices"].tolist(), strict=True))
        logits = torch.tensor([last[each] for each in driven["logits_requests"]], dtype=torch.int32)
        stock = stock | {"logits_indices": logits, "logits_requests": driven["logits_requests"]}
        yield "departure: one logit for a replay"
    if set(stock["discarded"]) < set(driven["discarded"]) and stock["context_lens_tensor"] is not None:
        stock = stock | {"discarded": driven["discarded"]}
        yield "departure: no sample in mid-replay"
    if stock["context_lens_tensor"] is None and "lengths" not in stock:
        count, right = len(stock["req_ids"]), stock["token_ids"].clone()
        right[:count, 0] = torch.tensor([*map(token_at, stock["req_ids"], stock["positions"][:, 0].tolist())])
        if not torch.equal(stock["token_ids"], right):
            stock = stock | {"token_ids": right}
            yield "departure: a returning decode's own token"
    if stock["context_lens_tensor"] is not None and not stock["seq_lens_tensor"].all():
        stock = stock | {"seq_lens_tensor": stock["seq_lens_tensor"].clamp(min=1)}
        yield "departure: an empty row sees one token"
    if stock["attn_bias"] is not None and stock["block_list"] is not None:
        stock, driven = _real_context(stock), _real_context(driven)
        yield "departure: merged context"
    stock, driven = digests(stock), digests(driven)
    yield from (name for name in stock.keys() | driven.keys() if stock.get(name) != driven.get(name))


def _real_rows(each):
    """A decode with drafts, without its padding. A row's list is compared up to the block of the request's first."""
    drafts, count = each["drafts"], len(each["req_ids"])
    lengths = [1 + num_drafts for num_drafts in drafts.num_draft_tokens[:count]]
    rows = [request * max(lengths) + at for request, length in enumerate(lengths) for at in range(length)]
    firsts = torch.isin(each["block_groups"], torch.arange(count) * max(lengths))
    real = {name: each[name][rows] for name in ("token_ids", "positions", "slot_mapping", "logits_indices")}
    real |= {name: each[name][firsts] for name in LISTS[:3]} | {"lengths": lengths}
    return each | real | {"bonus": drafts.bonus_logits_indices[:count]}


def _real_context(each):
    """A merged pass's context, without its padding, and what its real tokens see of that and of each other."""
    (context,), (query,), blocks = each["context_lens_tensor"], each["seq_lens_tensor"], each["block_list"]
    bias = each["attn_bias"][0, 0, :query]
    return each | {
        "block_list": blocks[blocks >= 0],
        "attn_bias": torch.cat([bias[:, :context], bias[:, 16 * len(blocks) :]], 1),
    }
