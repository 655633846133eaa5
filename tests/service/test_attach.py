"""The `Attach` stream, spoken to directly."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from slotwise.client import Step, Verifier, connect
from slotwise.planner.core import Pipeline
from slotwise.planner.requests.snapshot import Snapshot, _format_of, _Tables, take_snapshot
from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from tests.cases import config, known, new, step
from tests.commands import eventually
from tests.streams import load_stream

CONFIG = config(kv_groups=[{"block_size": 4}, {"block_size": 2}], num_spec_tokens=1, async_spec=True)
STEPS = [
    step(new("a", 4, 0, 4, [3], [1, 2]), new("b", 1, 1, 2, [5], [6, 7], draft=1)),
    step(new("c", 2, 0, 2, [9], [10]), known("b", 3, 1, [11], [12], rejected=1), finished=["a"]),
]


def conversation(settings=CONFIG, steps=STEPS):
    """For each step: the bytes of the snapshot before it, of the step, and of its plan."""
    pipeline = Pipeline(settings)
    for each in steps:
        delta = pipeline.resolve(each)
        yield bytes(take_snapshot(pipeline.state)), bytes(delta), bytes(pipeline.plan(delta))


@pytest.fixture
def ask(sidecar):
    outbox = queue.SimpleQueue()
    with grpc.insecure_channel(sidecar.target) as channel:
        responses = PlannerServiceStub(channel).Attach(iter(outbox.get, None), timeout=120)

        def ask(**message):
            outbox.put(pb.AttachRequest(**message))
            return next(responses)

        yield ask
        outbox.put(None)


@pytest.fixture
def opened(ask):
    assert ask(open={"protocol_version": 1, "config_json": CONFIG.model_dump_json()}).HasField("opened")
    return ask


@pytest.mark.parametrize(
    ("message", "kind", "field"),
    [
        ({"step": b""}, pb.REFUSAL_KIND_WIRE, "message"),
        ({"open": {"protocol_version": 2}}, pb.REFUSAL_KIND_CONFIG, "protocol_version"),
        ({"open": {"protocol_version": 1, "config_json": "{"}}, pb.REFUSAL_KIND_WIRE, "config_json"),
        ({"open": {"protocol_version": 1, "config_json": '{"num_blocks": 4, "x": 1}'}}, pb.REFUSAL_KIND_CONFIG, "x"),
    ],
)
def test_a_bad_opening_is_refused(ask, message, kind, field):
    refusal = ask(**message).refusal
    assert (refusal.kind, refusal.field) == (kind, field)


def test_the_sidecar_warns_of_a_fullest_batch_without_a_graph(ask):
    response = ask(open={"protocol_version": 1, "config_json": config(capture_sizes=[4]).model_dump_json()})
    assert "has no graph" in response.opened.warnings[0]


def test_a_gap_or_a_repeat_asks_for_resync_and_a_snapshot_mends_it(opened):
    _, (snapshot, second, plan) = conversation()
    assert opened(step=second) == pb.AttachResponse(resync={"expected_step": 0})
    assert opened(snapshot=snapshot).HasField("restored")
    assert opened(step=second).plan == plan
    assert opened(step=second).resync.expected_step == 2


def test_every_short_or_long_buffer_is_refused_and_the_next_step_works(opened):
    for snapshot, data, plan in conversation():
        for kind, whole in (("step", data), ("snapshot", snapshot)):
            # A snapshot's first part is whole by itself, since older workers send no more.
            first_part = _format_of(_Tables, CONFIG).locate(bytearray(whole))[1] if kind == "snapshot" else None
            short = [whole[:length] for length in range(len(whole)) if length != first_part]
            for bad in [*short, whole + b"\0", b"?" + whole[1:]]:
                assert opened(**{kind: bad}).refusal.kind == pb.REFUSAL_KIND_WIRE
        assert opened(step=data).plan == plan


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("rows", [0, 0]),
        ("rows", [0, 64]),
        ("block_ids", [3, 1, 2, 5, 6, 64]),
        ("num_blocks", [[1, 2], [1, 3]]),
        ("num_blocks", [[-1, 4], [1, 2]]),
        ("num_draft_tokens", [0, 2]),
        ("row_order", [1, 1]),
        ("row_order", [1, 5]),
    ],
)
def test_an_unsound_snapshot_is_refused(opened, field, values):
    _, (snapshot, _, _) = conversation()
    unsound = Snapshot(CONFIG, snapshot)
    getattr(unsound, field)[:] = values
    assert opened(snapshot=bytes(unsound)).refusal.field == field


def test_garbled_steps_are_refused_or_planned_but_never_hurt(opened):
    _, (snapshot, data, plan) = conversation()
    rng, answers = random.Random(0), set()
    for _ in range(1500):
        opened(snapshot=snapshot)
        garbled = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            start = 4 * rng.randrange(len(data) // 4)
            value = rng.choice([-(2**31), -2, -1, 0, 1, 2, 3, 63, 64, 129, 2**31 - 1])
            garbled[start : start + 4] = value.to_bytes(4, "little", signed=True)
        answer = opened(step=bytes(garbled)).WhichOneof("message")
        answers.add(answer)
        if answer != "plan":
            assert opened(step=data).plan == plan
    assert answers == {"plan", "refusal", "resync"}


def test_bytes_per_step_do_not_grow_with_context():
    def decode_sizes(context):
        steps = [
            step(new("a", context, context, 1, list(range(1, context // 4 + 2)))),
            step(known("a", context + 1, 1)),
        ]
        _, (_, *packed) = conversation(config(num_blocks=2**15, max_model_len=2**17), steps)
        return [len(each) for each in packed]

    assert decode_sizes(8) == decode_sizes(100_000)


def test_many_workers_at_once_do_not_disturb_each_other(sidecar):
    def work(name):
        settings, steps = load_stream(name)
        verifier = Verifier(settings)
        with connect(sidecar.target, settings, fallback=False, timeout_s=60) as planner:
            for fields, record in steps[:150]:
                plan = planner.plan(Step.from_dict(fields))
                verifier.check(fields, plan)
                assert plan.req_ids == record["expect"]["order"]

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(work, ["async_spec", "hybrid", "preempt"] * 8))


def test_debug_workers_shows_config_and_last_plans_until_the_worker_leaves(sidecar, http):
    def listed():
        return [each for each in http.get("/debug/workers").json()["workers"] if each["config"]["model"] == "<b>m</b>"]

    with connect(sidecar.target, config(model="<b>m</b>"), fallback=False) as planner:
        steps = [step(new(f"<{number}>é", 1, 0, 1, [1]), finished=[f"<{number - 1}>é"]) for number in range(5)]
        plans = [{"step": number, **planner.plan(each).to_dict()} for number, each in enumerate(steps)]
        (worker,) = listed()
        assert worker["config"] == planner.config.to_dict()
        assert (worker["steps"], worker["tracked_requests"], worker["last_plans"]) == (5, 1, plans[-3:])
    eventually(lambda: not listed())
