"""The guard as a driven worker meets it. tests/guard has its property test, and vLLM's real schedulers."""

import json
import pickle

import pytest

from slotwise.client import CacheFault, CacheFaultError, Config, StepError, connect
from slotwise.planner.requests.snapshot import Snapshot, take_snapshot
from slotwise.planner.requests.snapshot_json import snapshot_from_dict, state_to_dict
from tests import cases
from tests.cases import step

FULL, WINDOW = {"block_size": 4}, {"block_size": 4, "sliding_window": 4}
CHUNKS, RECURRENT = {"block_size": 4, "attention_chunk_size": 8}, {"block_size": 4, "recurrent": True}


def config_of(*groups, **settings):
    return cases.config(num_blocks=32, max_model_len=64, kv_groups=list(groups or [FULL]), **settings)


def new(req_id, computed, scheduled, *tables, prompt=None):
    return cases.new(req_id, prompt or computed + scheduled, computed, scheduled, *tables)


def run(req_id, computed, scheduled=1, *appended):
    return cases.known(req_id, computed, scheduled, *appended)


def faults_of(planner, faulty):
    with pytest.raises(CacheFaultError) as refusal:
        planner.plan(faulty)
    return list(refusal.value.faults)


def play(config, steps):
    planner = connect("embedded", config)
    for sound in steps:
        planner.plan(sound)
    return planner


A_HOLDS_345 = step(new("a", 0, 9, [3, 4, 5]))
B_TAKES_4 = step(new("b", 0, 4, [4]))
MARKED = CacheFault("overwritten", "a", "b", 0, 4, 4, 2, 1)

FAULTY = {
    "a live block, while its holder waits": (config_of(), [A_HOLDS_345, B_TAKES_4, step(run("a", 9))], MARKED),
    "a live block, while its holder runs": (
        config_of(),
        [A_HOLDS_345, step(run("a", 9), new("b", 0, 4, [4]))],
        MARKED._replace(step=1),
    ),
    "the victim is back after many steps": (
        config_of(),
        [A_HOLDS_345, B_TAKES_4, step(finished=["b"]), step(new("c", 0, 1, [9])), step(run("a", 9))],
        MARKED._replace(step=4),
    ),
    "one block twice in a table": (
        config_of(),
        [step(new("a", 0, 4, [3], prompt=8)), step(run("a", 4, 4, [3]))],
        CacheFault("own_context", "a", "a", 0, 3, 0, 1, 1),
    ),
    "two writers at different slots": (
        config_of(),
        [step(new("a", 0, 2, [3])), step(run("a", 2), new("b", 0, 1, [3]))],
        CacheFault("two_writers", "b", "a", 0, 3, 0, 1, 1),
    ),
    "another KV group's block": (
        config_of(FULL, FULL),
        [step(new("a", 0, 4, [3], [4])), step(new("b", 0, 4, [4], [5])), step(run("a", 4, 1, [6], [7]))],
        CacheFault("overwritten", "a", "b", 1, 4, 0, 2, 1),
    ),
    "a window's oldest block": (
        config_of(WINDOW),
        [step(new("a", 0, 10, [3, 4, 5])), B_TAKES_4, step(run("a", 10))],
        MARKED,
    ),
    "a chunk's first block": (
        config_of(CHUNKS),
        [step(new("a", 0, 13, [2, 3, 4, 5])), B_TAKES_4, step(run("a", 13))],
        MARKED._replace(position=8),
    ),
    "a null block in the context": (
        config_of(WINDOW),
        [step(new("a", 8, 1, [0, 0, 5]))],
        CacheFault("null_block", "a", None, 0, 0, 4, 0, 0),
    ),
    "a null recurrent state": (
        config_of(FULL, RECURRENT),
        [step(new("a", 0, 3, [3], [0]))],
        CacheFault("null_block", "a", None, 1, 0, 0, 0, 0),
    ),
    "a shared recurrent state": (
        config_of(FULL, RECURRENT),
        [step(new("a", 0, 3, [3], [4])), step(new("b", 0, 3, [5], [4])), step(run("a", 3))],
        CacheFault("shared_state", "a", "b", 1, 4, 0, 2, 1),
    ),
    "a copy onto a live block": (
        config_of(),
        [A_HOLDS_345, step(new("b", 2, 1, [4]), block_copies=[[9, 4]]), step(run("a", 9))],
        MARKED._replace(writer=None),
    ),
    "a preempted request that resumes in its old block": (
        config_of(prefix_match_unit=2),
        [A_HOLDS_345, step(new("a", 6, 3, [3, 4, 6]))],
        CacheFault("missing_copy", "a", None, 0, 4, 4, 1, 1),
    ),
    "a hit in mid-block without its copy": (
        config_of(prefix_match_unit=2),
        [A_HOLDS_345, step(new("b", 6, 1, [3, 9]))],
        CacheFault("missing_copy", "b", None, 0, 9, 4, 1, 1),
    ),
}

LEGAL = {
    "a shared prefix": (config_of(), [A_HOLDS_345, step(run("a", 9), new("b", 8, 2, [3, 4, 6])), step(run("b", 10))]),
    "a hit within the step": (
        config_of(),
        [step(new("a", 0, 9, [3, 4, 5]), new("b", 8, 1, [3, 4, 6])), step(run("a", 9), run("b", 9))],
    ),
    "a block behind the window": (config_of(WINDOW), [step(new("a", 0, 11, [3, 4, 5])), B_TAKES_4, step(run("a", 11))]),
    "a block before the chunk": (config_of(CHUNKS), [A_HOLDS_345, B_TAKES_4, step(run("a", 9))]),
    "preemption": (
        config_of(),
        [A_HOLDS_345, B_TAKES_4, step(new("a", 4, 6, [3, 6, 7], prompt=9)), step(run("a", 10))],
    ),
    "a block of a request that finishes": (config_of(), [A_HOLDS_345, step(new("b", 0, 4, [4]), finished=["a"])]),
    "streaming input": (config_of(prefix_match_unit=2), [A_HOLDS_345, step(new("a", 9, 5, [3, 4, 5, 6]))]),
    "copy-on-write": (
        config_of(prefix_match_unit=2),
        [
            A_HOLDS_345,
            step(run("a", 9), new("b", 6, 1, [3, 9]), block_copies=[[4, 9]]),
            step(run("a", 10), run("b", 7)),
        ],
    ),
    "Mamba's gaps and freed states": (
        config_of(FULL, RECURRENT),
        [
            step(new("a", 0, 8, [3, 4], [0, 5], prompt=20)),
            step(run("a", 8, 8, [6, 7], [0, 8])),
            step(new("b", 0, 3, [9], [5]), run("a", 16, 4, [10], [11])),
        ],
    ),
    "a failed KV load": (
        config_of(),
        [A_HOLDS_345, step(new("b", 8, 1, [3, 4, 6], prompt=12)), step(run("b", 4, 8)), step(run("a", 9))],
    ),
    "two replays of a hit's last window": (
        config_of(prefix_replay_tokens=4),
        [A_HOLDS_345, step(new("b", 4, 5, [3, 4, 6]), new("c", 4, 5, [3, 4, 7])), step(run("a", 9), run("b", 9))],
    ),
    "groups with pools of their own": (
        config_of(FULL, {**FULL, "guarded": False}),
        [step(new("a", 0, 3, [3], [3])), step(run("a", 3))],
    ),
}


@pytest.mark.parametrize(("config", "steps", "fault"), FAULTY.values(), ids=FAULTY)
def test_a_fault_is_refused_when_its_victim_runs(config, steps, fault):
    planner = play(config, steps[:-1])
    before = take_snapshot(planner._local.state)
    assert faults_of(planner, steps[-1]) == [fault]
    assert take_snapshot(planner._local.state) == before
    assert faults_of(planner, steps[-1]) == [fault]


@pytest.mark.parametrize(("config", "steps"), LEGAL.values(), ids=LEGAL)
def test_legal_sharing_is_planned(config, steps):
    assert play(config, steps[:-1]).plan(steps[-1]).batches[0].num_reqs == len(steps[-1].req_ids)


@pytest.mark.parametrize(("config", "steps", "fault"), FAULTY.values(), ids=FAULTY)
def test_the_state_survives_as_json(config, steps, fault):
    saved = json.dumps(state_to_dict(Snapshot(config, take_snapshot(play(config, steps[:-1])._local.state))))
    heir = connect("embedded", config)
    heir._restore(snapshot_from_dict(config, json.loads(saved)))
    assert faults_of(heir, steps[-1]) == [fault]


@pytest.mark.parametrize("profile", ["cuda", "cuda-v2", "gaudi", "ascend"])
def test_every_layout_is_guarded(profile):
    config = Config(profile=profile, num_blocks=32, max_model_len=512, max_num_seqs=4, kv_groups=[{"block_size": 128}])
    planner = play(config, [step(new("a", 0, 200, [3, 4])), step(new("b", 0, 4, [3]))])
    assert faults_of(planner, step(run("a", 200))) == [CacheFault("overwritten", "a", "b", 0, 3, 0, 2, 1)]


def test_the_error_names_the_victim_the_writer_the_block_and_the_step():
    with pytest.raises(StepError, match=r"request 'a'.*block 4 .*by request 'b' in step 1") as refusal:
        play(config_of(), [A_HOLDS_345, B_TAKES_4, step(run("a", 9))])
    assert (refusal.value.req_id, refusal.value.field) == ("a", "block_ids")
    assert pickle.loads(pickle.dumps(refusal.value)).faults == (MARKED,)


@pytest.mark.parametrize(
    "remedy",
    [step(run("b", 4, 1, [8]), finished=["a"]), step(new("a", 4, 6, [3, 6, 7], prompt=9), run("b", 4, 1, [8]))],
)
def test_the_worker_goes_on_after_either_remedy(remedy):
    planner = play(config_of(), [A_HOLDS_345, B_TAKES_4])
    assert faults_of(planner, step(run("a", 9), run("b", 4, 1, [8]))) == [MARKED]
    planner.plan(remedy)
    assert planner.plan(step(run("b", 5))).batches[0].slot_mapping[0].tolist() == [33]


def test_a_refused_write_leaves_no_mark():
    planner = play(config_of(), [A_HOLDS_345, step(new("c", 0, 1, [9]))])
    with pytest.raises(StepError, match="'c'"):
        planner.plan(step(new("b", 0, 4, [4]), run("c", 1, 9)))
    assert planner.plan(step(run("a", 9))).batches[0].slot_mapping[0].tolist() == [21]


def test_every_victim_of_a_step_is_named():
    planner = play(config_of(), [A_HOLDS_345, step(new("c", 8, 1, [3, 4, 6])), B_TAKES_4])
    assert [fault.victim for fault in faults_of(planner, step(run("a", 9), run("c", 9)))] == ["a", "c"]


def test_an_unguarded_group_is_announced():
    assert any("KV group 1" in line for line in play(config_of(FULL, {**FULL, "guarded": False}), []).warnings)


@pytest.mark.parametrize("copies", [[[1, 32]], [[-1, 2]], [[1]], [[1, "2"]], 7])
def test_a_bad_copy_is_refused_by_its_field(copies):
    with pytest.raises(StepError) as refusal:
        play(config_of(), [step(new("a", 0, 1, [3]), block_copies=copies)])
    assert refusal.value.field == "block_copies"


def test_a_replay_keeps_no_token_though_its_output_count_is_left_out():
    steps = [step(new("a", 0, 4, [3])), step(run("a", 4, 1, [4])), step(run("a", 5))]
    planner = play(config_of(), steps)
    assert planner.plan(step(run("a", 0, 5) | {"block_ids": [[5, 6]]})).batches[0].discard_mask.tolist() == [True]
    assert planner.plan(step(run("a", 5, 2))).batches[0].discard_mask.tolist() == [False]


@pytest.mark.parametrize(
    ("groups", "profile", "drafts", "mode"),
    [
        ([FULL], "cuda", 1, "FULL"),
        ([FULL, RECURRENT], "cuda", 1, "PIECEWISE"),
        ([FULL, RECURRENT], "cuda", 0, "PIECEWISE"),
        ([FULL, RECURRENT], "cuda-v2", 0, "FULL"),
    ],
)
def test_a_prompts_tail_takes_no_decode_graph_on_a_hybrid_model(groups, profile, drafts, mode):
    tables = [[3], [4]][: len(groups)]
    planner = play(
        config_of(*groups, profile=profile, num_spec_tokens=drafts), [step(new("a", 0, 2, *tables, prompt=3 + drafts))]
    )
    assert planner.plan(step(run("a", 2, 1 + drafts))).batches[0].graph_mode == mode


def test_a_prompt_above_max_model_len_is_refused():
    with pytest.raises(StepError, match="num_prompt_tokens: 65 is above max_model_len 64"):
        play(config_of(), [step(new("a", 0, 4, [3], prompt=65))])


@pytest.mark.parametrize("earlier", [[], [step(new("first", 0, 1, [3]))]], ids=["in one step", "across steps"])
def test_a_hand_written_client_cannot_give_two_rows_one_id(earlier):
    pipeline = play(config_of(), earlier)._local
    arrivals = [new("other", 0, 1, [4])] + ([] if earlier else [new("first", 0, 1, [3])])
    data = bytearray(bytes(pipeline.resolve(step(*arrivals))).replace(b"other", b"first"))
    with pytest.raises(StepError, match=r"request 'first'.*(twice|already)"):
        pipeline.require_planned(data, pipeline.run(data))
