"""Simulated ranks write KV and attend through their plans alone. The result must be plain causal attention."""

import math
import random

import pytest

from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, Step, connect
from tests.ascend.cases import on_every_rank
from tests.ascend.workloads import random_trace
from tests.cases import altered
from tests.commands import needs_torch

pytestmark = needs_torch
HEAD_SIZE, BLOCK_SIZE, MAX_LEN = 8, 4, 48
QUERY, KEY, VALUE = range(3)


@pytest.fixture(autouse=True)
def _torch():
    global torch
    import torch


def attend(queries, tokens, causal=False):
    """Outputs and their log-sum-exp. With no keys the weight is 0."""
    scores = queries @ tokens[:, KEY].T / math.sqrt(HEAD_SIZE)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -math.inf)
    return scores.softmax(-1) @ tokens[:, VALUE], scores.logsumexp(-1)


def merge(parts):
    outputs, weights = (torch.stack(each) for each in zip(*parts, strict=True))
    return (outputs * weights.softmax(0)[..., None]).sum(0)


class Rank:
    def __init__(self, config):
        from slotwise.client.buffers import TorchBuffers

        self.config, self.planner, self.buffers = config, connect("embedded", config), TorchBuffers(config)
        # Large values, so that reading a slot that was never written shows.
        self.cache = 100 * torch.randn(config.num_blocks * BLOCK_SIZE, 3, HEAD_SIZE, dtype=torch.float64)

    def write(self, batch, plan, rows, restored):
        num_decode_tokens, size, slots = batch.num_decode_tokens, self.config.pcp_size, plan.slot_mapping[0]
        decode_slots = (
            slots[:num_decode_tokens] if batch.slot_layout == "compacted" else slots[: size * num_decode_tokens : size]
        )
        prefill_slots = slots[size * num_decode_tokens : len(restored)]
        for where, what in (
            (decode_slots, rows[:num_decode_tokens]),
            (prefill_slots, restored[size * num_decode_tokens :]),
        ):
            self.cache[where[where >= 0]] = what[where >= 0]

    def attend_to_cache(self, plan, entry, queries):
        length = plan.local_kv_lens[entry, self.config.pcp_rank, self.config.dcp_rank]
        blocks = plan.block_table[0][plan.local_kv_rows[entry]].long()
        return attend(queries, self.cache.view(-1, BLOCK_SIZE, 3, HEAD_SIZE)[blocks].flatten(0, 1)[:length])


def prefill_outputs(ranks, plans, pcp_rank, batch, rows, restored):
    """One PCP rank's: each chunk attends to this step's keys by the index lists, and to the context on every rank."""
    plan, size = plans[pcp_rank * ranks[0].config.dcp_size], ranks[0].config.pcp_size
    queries, keys = rows[batch.num_decode_tokens :, QUERY], restored[size * batch.num_decode_tokens :]
    chunks = (plan.query_start_loc.diff()[batch.num_decodes : batch.num_reqs] // 2).tolist()
    outputs = [queries[:0]]
    for name, number in (("head", pcp_rank), ("tail", 2 * size - 1 - pcp_rank)):
        indices = (
            getattr(plan, f"q_{name}_idx").split(chunks),
            getattr(plan, f"kv_{name}_nomask_idx").split([number * chunk for chunk in chunks]),
            getattr(plan, f"kv_{name}_mask_idx").split(chunks),
        )
        for entry, (own, unmasked, masked) in enumerate(zip(*indices, strict=True), batch.num_decode_tokens):
            parts = [attend(queries[own], keys[unmasked]), attend(queries[own], keys[masked], causal=True)]
            parts += [rank.attend_to_cache(its, entry, queries[own]) for rank, its in zip(ranks, plans, strict=True)]
            outputs.append(merge(parts))
    return torch.cat(outputs)[plan.q_full_idx]


def run_step(ranks, step, sequences, tamper):
    """The attention output of each scheduled token, by request, and the rows that are sampled."""
    batches = [tamper(rank.planner.plan(step).batches[0]) for rank in ranks]
    plans = [rank.buffers.load(batch) for rank, batch in zip(ranks, batches, strict=True)]
    config, batch = ranks[0].config, batches[0]
    embeddings = torch.zeros(config.max_tracked_requests, MAX_LEN, 3, HEAD_SIZE, dtype=torch.float64)
    embeddings[plans[0].idx_mapping] = torch.stack([sequences[req_id] for req_id in batch.req_ids])
    rows = [embeddings.flatten(0, 1)[plan.token_indices[: batch.num_tokens]] for plan in plans[:: config.dcp_size]]
    restored = torch.cat(rows)[plans[0].restore_idx]
    for rank, its_batch, plan in zip(ranks, batches, plans, strict=True):
        rank.write(its_batch, plan, rows[rank.config.pcp_rank], restored)

    gathered = []
    for pcp_rank, own in enumerate(rows):
        for token in range(batch.num_decode_tokens):
            query = own[token : token + 1, QUERY]
            gathered.append(
                merge([rank.attend_to_cache(plan, token, query) for rank, plan in zip(ranks, plans, strict=True)])
            )
        gathered.append(prefill_outputs(ranks, plans, pcp_rank, batch, own, restored))
    return batch, torch.cat(gathered)[plans[0].restore_idx]


def largest_error(seed, tamper=lambda batch: batch, **settings):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    limits = {"num_blocks": 80, "max_num_seqs": 6, "max_num_batched_tokens": 24, "max_model_len": MAX_LEN}
    config = Config(profile="ascend", kv_groups=[{"block_size": BLOCK_SIZE}], **limits, **settings)
    trace, ranks = random_trace(rng, 8), [Rank(each) for each in on_every_rank(config)]
    prompts = torch.randn(6, MAX_LEN, 3, HEAD_SIZE, dtype=torch.float64)
    sequences, expected = {}, {}
    for index, request in enumerate(trace):
        tokens = sequences[f"r{index}"] = torch.randn_like(prompts[0])
        tokens[: request.num_prompt_tokens] = prompts[request.hash_ids[0], : request.num_prompt_tokens]
        expected[f"r{index}"] = torch.nn.functional.scaled_dot_product_attention(
            *tokens[None].unbind(2), is_causal=True
        )[0]

    errors, num_mixed = [], 0
    for fields in Simulator(config, trace).steps():
        batch, outputs = run_step(ranks, Step.from_dict(fields), sequences, tamper)
        num_mixed += batch.num_decode_tokens >= 2 and batch.num_decodes < batch.num_reqs
        for row, req_id in enumerate(batch.req_ids):
            right = expected[req_id][batch.context_lens[row] : batch.seq_lens[row]]
            errors.append((outputs[config.pcp_size * batch.query_start_loc[row] :][: len(right)] - right).abs().max())
            errors.append((outputs[batch.logits_indices[batch.bonus_logits_indices[row]]] - right[-1]).abs().max())
    assert num_mixed >= 2
    return torch.stack(errors).max().item()


PARALLELISM = [
    {"pcp_size": 2},
    {"pcp_size": 2, "dcp_size": 2, "cp_interleave": 2},
    {"pcp_size": 3, "cp_interleave": 4, "num_spec_tokens": 2},
    {"pcp_size": 2, "dcp_size": 3, "num_spec_tokens": 1, "async_spec": True, "graph_mode": "FULL"},
]


@pytest.mark.parametrize("mla", [False, True])
@pytest.mark.parametrize("settings", PARALLELISM, ids=str)
def test_merged_attention_equals_plain_causal_attention(settings, mla):
    assert largest_error(1, **settings, mla=mla) < 1e-10


@pytest.mark.parametrize("settings", PARALLELISM, ids=str)
def test_uncompacted_slots_in_a_mixed_batch_corrupt_it(settings):
    def as_upstream_did(batch):
        """MLA reads the first entries, but only a batch without prefills was compacted."""
        if batch.num_decodes == batch.num_reqs:
            return batch
        return altered(batch, slot_layout="compacted")

    assert largest_error(1, as_upstream_did, **settings) > 1
