"""All ranks of a random config, planning the same steps."""

import random
from collections import Counter

import pytest

from slotwise.client import Step, Verifier, agree, connect, dispatch
from tests.ascend.cases import on_every_rank
from tests.ascend.workloads import random_config, random_steps


def writes(config, batch, group):
    """(request, position, slot) for each KV write that a rank's kernels make, and all slots that they pass over."""
    slots, size = batch.slot_mapping[group].tolist(), config.pcp_size
    stride = 1 if config.mla else size
    num_decodes = batch.num_decodes if size > 1 else batch.num_reqs
    made = []
    for row, req_id in enumerate(batch.req_ids):
        start, end = batch.query_start_loc[row : row + 2].tolist()
        if row < num_decodes:
            entries = [(batch.positions[token], token * stride) for token in range(start, end)]
        else:  # Restored rows, pads among them.
            entries = [(batch.context_lens[row] + at, size * start + at) for at in range(size * (end - start))]
        for position, entry in entries:
            if slots[entry] != -1:
                made.append((req_id, position, slots[entry]))
            slots[entry] = -1
    return made, set(slots)


def owed(config, group, requests, tables):
    kv_group, stripe = config.kv_groups[group], config.cp_interleave
    shards, size = config.pcp_size * config.dcp_size if kv_group.sharded else 1, kv_group.block_size
    for request in requests:
        first = request["num_computed_tokens"] - request.get("num_rejected_tokens", 0)
        for position in range(first, first + request["num_scheduled_tokens"]):
            local = position // (stripe * shards) * stripe + position % stripe
            slot = tables[request["id"]][group][local // size] * size + local % size
            for owner in [position // stripe % shards] if kv_group.sharded else range(config.cp_size):
                yield owner, request["id"], position, slot


@pytest.mark.parametrize("seed", range(80))
def test_each_token_is_written_once_on_its_owner_and_nothing_else_is(seed):
    rng = random.Random(seed)
    config, tables = random_config(rng), {}
    ranks = [(each, connect("embedded", each), Verifier(each)) for each in on_every_rank(config)]
    for fields in random_steps(rng, config):
        for request in fields["requests"]:
            table = tables[request["id"]] = request.get("block_ids") or tables[request["id"]]
            tables[request["id"]] = [
                old + new for old, new in zip(table, request.get("new_block_ids", [[]] * len(table)), strict=True)
            ]
        if rng.random() < 0.2:
            other = dispatch(config, rng.choice([0, 4, 12]), uniform_decode=rng.random() < 0.5)
            fields["agreed"] = vars(agree(config, [ranks[0][1].dispatch(Step.from_dict(fields)), other])[0])
        plans = [planner.plan(Step.from_dict(fields)) for _, planner, _ in ranks]
        for plan, (_, _, verifier) in zip(plans, ranks, strict=True):
            verifier.check(fields, plan)
            assert (plan.req_ids, plan.counts) == (plans[0].req_ids, plans[0].counts)
        for group in range(len(config.kv_groups)):
            written = Counter()
            for rank, plan in enumerate(plans):
                made, passed_over = writes(config, plan.batches[0], group)
                assert passed_over == {-1}
                written.update((rank, *write) for write in made)
            assert written == Counter(owed(config, group, fields["requests"], tables))
