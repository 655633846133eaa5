"""Observed steps on their way from the engine to the planner."""

import json
import random
import struct

import grpc
import pytest

from slotwise.client import Step, connect
from slotwise.planner.core import Pipeline
from slotwise.stats.shapes import shapes_hash
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from slotwise.vllm.observe.requests import Requests
from slotwise.wire.observed import Note, StepFollower, read_int32s, read_notes
from tests.ascend.workloads import random_steps
from tests.cases import config
from tests.scheduler_outputs import scheduler_output

NOTE, INT32S = Note(0, [], [], 0, ["a"], [0], [3], [0], [1], None, []), struct.pack("<4i", 0, 0, 3, 1)


def message(int32s=INT32S, count=1, restart=False, **fields):
    return pb.ObservedSteps(int32s=int32s, notes_json=json.dumps([NOTE._replace(**fields)] * count), restart=restart)


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (message(INT32S[:-3]), "int32s"),
        (message(INT32S[:-4]), "int32s"),
        (message(struct.pack("<4i", 0, 0, 3, 64)), "block_ids"),
        (pb.ObservedSteps(notes_json="[" * 999), "notes_json"),
        (message(executed=[["FULL", -4, False]]), "notes_json"),
        (message(INT32S * 4097, 4097), "notes_json"),
        (message(number=2**64), "notes_json"),
        (message(num_kept=1), "notes_json"),
        (message(changed=[1]), "notes_json"),
        (message(changed=[0, 0], num_new_blocks=[1, 0]), "notes_json"),
        (message(arrivals=[5]), "notes_json"),
        (message(num_prompt_tokens=[]), "notes_json"),
        (message(num_new_blocks=[-1]), "notes_json"),
        (message(num_new_blocks=[1, 1]), "notes_json"),
        (message(num_draft_tokens=[]), "notes_json"),
        (message(arrivals=[], num_prompt_tokens=[]), "id"),
        (message(added=["x" * 513]), "id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_and_a_restart_mends_the_stream(sidecar, bad, field):
    opening = pb.ObserveRequest(open=pb.Open(protocol_version=1, config_json=json.dumps(config().to_dict())))
    with grpc.insecure_channel(sidecar.target) as channel:
        requests = [opening, *(pb.ObserveRequest(steps=each) for each in (bad, message(), message(restart=True)))]
        _, *responses = PlannerServiceStub(channel).Observe(iter(requests))
    assert [each.refusal.field or each.WhichOneof("message") for each in responses] == [field, "restart", "counted"]


@pytest.mark.parametrize("seed", range(5))
def test_the_sidecar_gets_the_step_that_the_scheduler_made_in_any_order_and_after_any_restart(seed):
    rng = random.Random(seed)
    settings = config(num_blocks=40, kv_groups=[{"block_size": 4}] * 2, num_spec_tokens=1, max_num_batched_tokens=32)
    requests, whole, prompts = Requests(None), connect("embedded", settings), {} if seed % 2 else None
    for number, fields in enumerate(random_steps(rng, settings)):
        if number == 0 or rng.random() < 0.1:
            requests.forget_what_was_sent()
            follower, pipeline = StepFollower(len(settings.kv_groups)), Pipeline(settings)
        if rng.random() < 0.2:
            rng.shuffle(fields["requests"])
        int32s, parts = requests.take(scheduler_output(fields, prompts))
        (note,) = read_notes(json.loads(json.dumps([(number, *parts, [])])))
        step, rest = follower.read(note, read_int32s(int32s))
        delta = pipeline.resolve(step)
        found, expected = pipeline.plan(delta), whole.plan(Step.from_dict(fields))
        assert list(delta.req_ids) == [each["id"] for each in fields["requests"]]
        assert len(rest) == 0
        assert found.counts == expected.counts
        assert slots_of(found) == slots_of(expected)


def slots_of(plan):
    """Whatever the row order, which a restart forgets."""
    return [sorted(zip(each.positions.tolist(), *each.slot_mapping.tolist(), strict=True)) for each in plan.batches]


def test_two_pairs_of_graph_lists_with_one_union_have_different_hashes_and_one_list_keeps_its_hash():
    first, second = (
        config(
            profile="cuda-v2",
            prefill_cudagraph_capture_token_sizes=tokens,
            decode_cudagraph_capture_request_sizes=requests,
        )
        for tokens, requests in (([4], [1, 2]), ([2, 4], [1]))
    )
    assert (first.capture_sizes == second.capture_sizes, shapes_hash(first) == shapes_hash(second)) == (True, False)
    assert shapes_hash(config(capture_sizes=[1, 2, 4])) == "7fe58373ad60"
