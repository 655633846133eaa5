"""Random workers against the verifier, a plain model of the block tables, and the wire."""

from itertools import count, islice

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from slotwise.client import Config, Step, StepError, Verifier, agree, connect, dispatch
from slotwise.planner.core import Pipeline, read_plan
from slotwise.planner.requests.snapshot import restore_snapshot, take_snapshot
from tests.cases import known

MAX_NUM_SEQS, MAX_SCHEDULED, MAX_MODEL_LEN = 7, 9, 64
IDS = st.sampled_from("abcdefghi")

kv_groups = st.builds(
    lambda size, factor, **rest: {"block_size": size * factor, "kernel_block_size": size, **rest},
    st.sampled_from([1, 3, 4]),
    st.sampled_from([1, 2]),
    sliding_window=st.sampled_from([None, 1, 6]),
    recurrent=st.sampled_from([False, False, False, True]),
)
configs = st.fixed_dictionaries(
    {
        "kv_groups": st.lists(kv_groups, min_size=1, max_size=3),
        "null_block": st.sampled_from([0, None]),
        "slot_dtype": st.sampled_from(["int64", "int32"]),
        "num_spec_tokens": st.sampled_from([0, 2, 3]),
        "async_spec": st.booleans(),
        "order": st.sampled_from(["four_region", "three_region", "sorted", "none"]),
        "decode_threshold": st.sampled_from([None, 1, 5]),
        "graph_rule": st.sampled_from(["v1", "v2"]),
        "graph_mode": st.sampled_from(["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE"]),
        "capture_sizes": st.none() | st.lists(st.integers(1, 70), max_size=5),
    }
)


def expected_table(config, group, request, width):
    kv_group, factor = config.kv_groups[group], config.kv_groups[group].kernel_blocks_per_block
    pad = -1 if config.null_block is None else 0
    computed = request["num_computed_tokens"] - request.get("num_rejected_tokens", 0)
    row = []
    for column, block in enumerate(request["block_ids"][group]):
        last_position = (column + 1) * kv_group.block_size - 1
        hidden = kv_group.sliding_window and last_position <= computed - kv_group.sliding_window
        row += [pad if hidden else block * factor + part for part in range(factor)]
    return row + [pad] * (width - len(row))


class Worker(RuleBasedStateMachine):
    @initialize(fields=configs)
    def attach(self, fields):
        limits = {"max_num_batched_tokens": MAX_NUM_SEQS * MAX_SCHEDULED, "max_model_len": MAX_MODEL_LEN}
        self.config = Config(**fields, **limits, num_blocks=10**6, max_num_seqs=MAX_NUM_SEQS, max_tracked_requests=9)
        self.planner, self.verifier = connect("embedded", self.config), Verifier(self.config)
        self.mirror, self.sidecar = Pipeline(self.config), Pipeline(self.config)
        self.blocks = count(1)
        self.tables, self.drafts, self.order = {}, {}, []

    @rule(
        data=st.data(),
        finished=st.lists(IDS, max_size=2),
        listed=st.lists(IDS, unique=True, max_size=MAX_NUM_SEQS),
        all_decode=st.booleans(),
        other_rank=st.none() | st.integers(0, 30),
    )
    def run_a_step(self, data, finished, listed, all_decode, other_rank):
        for req_id in finished:
            self.tables.pop(req_id, None)
        requests = [self.draw_request(data.draw, req_id, all_decode) for req_id in listed]
        fields = {"finished": finished, "requests": requests}
        if other_rank is not None:
            proposals = [self.planner.dispatch(Step.from_dict(fields)), dispatch(self.config, other_rank)]
            fields["agreed"] = vars(agree(self.config, proposals)[0])

        plan = self.planner.plan(Step.from_dict(fields))
        self.verifier.check(fields, plan)
        assert self.through_the_wire(Step.from_dict(fields)).to_dict() == plan.to_dict()
        for batch in plan.batches:
            self.check_block_tables(batch, requests)
        self.order = plan.req_ids
        self.drafts = {request["id"]: request["num_draft_tokens"] for request in requests}

    @precondition(lambda self: self.order)
    @rule(finished=st.lists(IDS, max_size=2))
    def send_a_bad_step(self, finished):
        appended = [[1] for _ in self.config.kv_groups]
        requests = [known(req_id, 0, 1, *appended, rejected=0) for req_id in self.order]
        requests[-1]["new_block_ids"] = [[10**6] for _ in self.config.kv_groups]
        for plan in (self.planner.plan, self.through_the_wire):
            with pytest.raises(StepError):
                plan(Step.from_dict({"finished": finished, "requests": requests}))

    @rule()
    def restart_the_sidecar(self):
        packed = take_snapshot(self.sidecar.state)
        self.sidecar = Pipeline(self.config)
        restore_snapshot(self.sidecar.state, packed)

    def draw_request(self, draw, req_id, decode):
        config = self.config
        scheduled = config.decode_query_len if decode else draw(st.integers(1, MAX_SCHEDULED))
        computed = draw(st.integers(decode, MAX_MODEL_LEN - 3 - scheduled) | st.just(int(decode)))
        drafts = draw(st.integers(0, min(config.num_spec_tokens, scheduled - 1)))
        request = known(req_id, computed, scheduled, draft=drafts, output=draw(st.none() | st.integers(0, 9)))
        is_new = req_id not in self.tables
        replaces = is_new or draw(st.integers(0, 5)) == 5
        if is_new or (replaces and draw(st.booleans())):
            request["num_prompt_tokens"] = draw(st.integers(1, 40))
        if replaces:
            self.tables[req_id] = [[] for _ in config.kv_groups]
        elif config.async_spec and self.drafts.get(req_id):
            request["num_rejected_tokens"] = draw(st.integers(0, self.drafts[req_id] if computed else 0))
            request["num_computed_tokens"] += request["num_rejected_tokens"]

        added = []
        for index, group in enumerate(config.kv_groups):
            needed = 1 if group.recurrent else -(-(computed + scheduled) // group.block_size)
            added.append(list(islice(self.blocks, max(needed - len(self.tables[req_id][index]), 0))))
            self.tables[req_id][index] += added[index]
        return request | {"block_ids" if replaces else "new_block_ids": added}

    def through_the_wire(self, step):
        delta = self.mirror.resolve(step)
        sent = bytearray(bytes(delta))
        outcome = self.sidecar.run(sent)
        self.sidecar.require_planned(sent, outcome)
        packed = bytearray(bytes(self.sidecar.result(sent, outcome)))
        plan = self.mirror.follow(delta, packed)
        assert read_plan(self.mirror.layout, delta, packed).to_dict() == plan.to_dict()
        return plan

    def check_block_tables(self, batch, requests):
        pad_request = {"num_computed_tokens": 0, "block_ids": [[] for _ in self.config.kv_groups]}
        rows = [requests[index] | {"block_ids": self.tables[requests[index]["id"]]} for index in batch.step_indices]
        rows += [pad_request] * (batch.num_reqs_after_padding - len(rows))
        for group, table in enumerate(batch.block_table):
            assert table.tolist() == [expected_table(self.config, group, row, table.shape[1]) for row in rows]


TestWorker = Worker.TestCase
TestWorker.settings = settings(settings.get_profile("seeded"), max_examples=150, stateful_step_count=20)
