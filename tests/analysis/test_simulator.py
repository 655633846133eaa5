import pytest

from slotwise.analysis.simulator import Simulator, size_to_trace
from slotwise.analysis.traces import TraceRequest, builtin_trace
from slotwise.client import Step, connect
from slotwise.planner.errors import FileError
from tests.cases import config


def schedule(simulator):
    """Per step, each request's (computed, scheduled)."""
    return [
        {each["id"]: (each["num_computed_tokens"], each["num_scheduled_tokens"]) for each in step["requests"]}
        for step in simulator.steps()
    ]


def test_prefills_are_chunked_and_share_the_budget_with_decodes():
    simulator = Simulator(config(max_num_batched_tokens=8), [TraceRequest(0, 3, 3), TraceRequest(0, 14, 1)])
    assert schedule(simulator) == [
        {"r0": (0, 3), "r1": (0, 5)},
        {"r0": (3, 1), "r1": (5, 7)},
        {"r0": (4, 1), "r1": (12, 2)},
    ]
    assert simulator.clock_s == pytest.approx(3 * 0.025 + 19 * 0.000025)


def test_a_request_waits_for_its_arrival_time():
    trace = [TraceRequest(0, 1, 3), TraceRequest(0.03, 1, 1), TraceRequest(60, 1, 1)]
    assert [list(step) for step in schedule(Simulator(config(), trace))] == [["r0"], ["r0"], ["r0", "r1"], ["r2"]]


def test_equal_hash_ids_reuse_the_prefix_but_the_last_token_always_runs():
    trace = [TraceRequest(0, 1024, 1, (1, 2)), TraceRequest(1, 600, 1, (1, 3)), TraceRequest(2, 1024, 1, (1, 2))]
    steps = schedule(Simulator(config(num_blocks=1000, max_model_len=2048), trace))
    assert steps == [{"r0": (0, 1024)}, {"r1": (512, 88)}, {"r2": (1020, 4)}]


def test_the_newest_request_is_preempted_and_replays_its_output():
    simulator = Simulator(config(num_blocks=5), [TraceRequest(0, 8, 3), TraceRequest(0, 8, 2)])
    # r0 takes r1's last block. r1's first block survives in the prefix cache.
    assert schedule(simulator) == [{"r0": (0, 8), "r1": (0, 8)}, {"r0": (8, 1)}, {"r0": (9, 1)}, {"r1": (4, 5)}]
    assert simulator.num_preemptions == 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_spec_tokens": 3, "async_spec": True}, {"kv_groups": [{"block_size": 32}, {"block_size": 48}]}],
)
def test_every_request_reads_back_its_own_tokens_from_the_cache(settings):
    trace = [each._replace(num_prompt_tokens=min(each.num_prompt_tokens, 900)) for each in builtin_trace(60)]
    settings = size_to_trace(settings | {"num_blocks": 260, "max_num_batched_tokens": 300}, trace)
    simulator, planner, cache = Simulator(settings, trace), connect("embedded", settings), {}

    def token(req_id, position):
        hash_ids = trace[int(req_id[1:])].hash_ids
        return (hash_ids[0] if hash_ids and position < 512 else req_id), position

    for number, step in enumerate(simulator.steps()):
        (batch,) = planner.plan(Step.from_dict(step)).batches
        for row, req_id in enumerate(batch.req_ids):
            for index in range(*batch.query_start_loc[row : row + 2]):
                cache.update(
                    dict.fromkeys(enumerate(batch.slot_mapping[:, index]), token(req_id, batch.positions[index]))
                )
        for group, kv_group in enumerate(settings.kv_groups if number % 10 == 0 else ()):
            size = kv_group.block_size
            for req_id, table, length in zip(
                batch.req_ids, batch.block_table[group].tolist(), batch.seq_lens, strict=False
            ):
                assert all(
                    cache[group, table[at // size] * size + at % size] == token(req_id, at) for at in range(length)
                )
    assert simulator.num_finished == 60
    assert simulator.num_preemptions > 0
    assert simulator.num_prefix_hit_tokens > 0


def test_the_config_is_sized_to_the_trace_unless_told():
    trace = [TraceRequest(0, 190_000, 10, line=4)]
    assert size_to_trace({}, trace).max_model_len == 262_144
    with pytest.raises(FileError, match="line 4: a request has 190010 tokens, above max_model_len 4096"):
        Simulator(size_to_trace({"max_model_len": 4096}, trace), trace)
    with pytest.raises(FileError, match="line 4: a request needs 11876 blocks, and num_blocks leaves 99"):
        Simulator(size_to_trace({"num_blocks": 100}, trace), trace)
    with pytest.raises(FileError, match="line 9: a request of 99999999999 tokens is too long"):
        size_to_trace({}, [*trace, TraceRequest(0, 99_999_999_998, 1, line=9)])


def test_a_recurrent_state_is_hit_only_in_a_later_step_and_drafts_have_blocks_of_their_own():
    groups = [{"block_size": 512}, {"block_size": 512, "recurrent": True, "num_speculative_blocks": 2}]
    trace = [TraceRequest(0, 512, 4, (1,)), TraceRequest(0, 600, 4, (1, 2)), TraceRequest(0.01, 600, 4, (1, 3))]
    settings = size_to_trace({"kv_groups": groups, "num_spec_tokens": 2}, trace)
    steps, planner = list(Simulator(settings, trace).steps()), connect("embedded", settings)
    arrivals = [each for step in steps for each in step["requests"] if "block_ids" in each]
    assert [(each["num_computed_tokens"], len(each["block_ids"][1])) for each in arrivals] == [(0, 3), (0, 4), (512, 4)]
    for step in steps:
        planner.plan(Step.from_dict(step))  # The guard would raise.
