"""From a SchedulerOutput to a Step."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from slotwise.client import Step, StepError, connect
from slotwise.vllm import to_step
from slotwise.vllm.adapter.outputs import listed_columns
from slotwise.vllm.adapter.releases import NEWEST, OLDEST
from tests.cases import embedded, known, new
from tests.scheduler_outputs import scheduler_output
from tests.streams import STREAMS, load_stream, stream_path


@pytest.mark.parametrize("is_v2", [False, True], ids=["v1", "v2"])
@pytest.mark.parametrize("name", STREAMS)
def test_both_formats_give_the_plans_of_the_json_form(name, is_v2):
    if not stream_path(name):
        pytest.skip("the large streams are kept in ../shared")
    config, steps = load_stream(name, profile="cuda-v2" if is_v2 else "cuda")
    ours, reference, prompts = connect("embedded", config), connect("embedded", config), {} if is_v2 else None
    for fields, _ in steps[:400]:
        rejected = {
            each["id"]: each["num_rejected_tokens"] for each in fields["requests"] if "num_rejected_tokens" in each
        }
        found = ours.plan(to_step(scheduler_output(fields, prompts), rejected or None))
        assert found.to_dict() == reference.plan(Step.from_dict(fields)).to_dict()


@pytest.mark.parametrize("prompts", [None, {"old": 4}], ids=["v1", "v2"])
def test_a_resumed_request_between_new_ones_keeps_its_place_and_replays(prompts):
    planner = embedded(profile="cuda-v2")
    planner.plan(to_step(scheduler_output({"requests": [new("old", 4, 0, 4, [1])]})))
    resumed = known("old", 4, 2, output=5) | {"block_ids": [[7, 8]]}
    output = scheduler_output({"requests": [new("a", 2, 0, 2, [2]), resumed, new("b", 2, 0, 2, [3])]}, prompts)
    (batch,) = planner.plan(to_step(output)).to_dict()["batches"]
    assert (batch["req_ids"], batch["discard_mask"]) == (["a", "old", "b"], [False, True, False])
    assert batch["slot_mapping"][0][:6] == [8, 9, 32, 33, 12, 13]


def test_a_prompt_of_embeddings_has_their_length():
    output = scheduler_output({"requests": [new("a", 9, 0, 4, [2])]})
    output.scheduled_new_reqs[0].prompt_token_ids, output.scheduled_new_reqs[0].prompt_embeds = None, [[0.5]] * 4
    assert embedded().plan(to_step(output)).batches[0].discard_mask.tolist() == [False]


def test_a_prompt_of_embeddings_keeps_its_length_when_the_computed_ones_are_cut_off():
    output = scheduler_output({"requests": [new("a", 5, 4, 1, [2, 3])]}, {})
    vars(output.scheduled_new_reqs[0]).update(prompt_token_ids=None, prompt_embeds=[[0.5]], prompt_len=5)
    _, outputs, _, _, prompts = listed_columns(output)
    assert (prompts, outputs) == ({0: 5}, [0])


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (lambda output: output, "scheduled_cached_reqs"),
        (lambda output: output, "finished_req_ids"),
        (lambda output: output, "scheduled_spec_decode_tokens"),
        (lambda output: output.scheduled_cached_reqs, "num_output_tokens"),
        (lambda output: output.scheduled_new_reqs[0], "block_ids"),
    ],
)
def test_an_output_that_lacks_a_name_is_refused_with_the_release_and_the_supported_range(holder, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.99.1"))
    output = scheduler_output({"requests": [new("a", 2, 0, 2, [2])]})
    delattr(holder(output), name)
    with pytest.raises(StepError, match=f"supports vLLM {OLDEST} to {NEWEST}, and cannot read vLLM 0.99.1: .*'{name}'"):
        to_step(output)


@pytest.mark.parametrize(
    "changed",
    [
        {"num_scheduled_tokens": ["a"]},
        {"finished_req_ids": None},
        {"scheduled_new_reqs": 1},
        {"scheduled_spec_decode_tokens": [[1]]},
    ],
)
def test_an_output_whose_field_has_another_type_is_refused(changed):
    output = scheduler_output({"requests": [new("a", 2, 0, 2, [2])]})
    vars(output).update(changed)
    with pytest.raises(StepError, match="scheduler_output: Slotwise supports vLLM"):
        to_step(output)


def test_the_step_is_not_changed_by_what_the_runner_does_to_the_output():
    output = scheduler_output({"requests": [new("a", 2, 0, 2, [2])]})
    step = to_step(output)
    output.scheduled_new_reqs[0].block_ids[0][0] = 9
    output.num_scheduled_tokens.clear()
    assert embedded().plan(step).batches[0].slot_mapping.tolist() == [[8, 9]]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (new("b", 2, 2**31, 1, [3]), "num_computed_tokens"),
        (new("b", 2, -1, 1, [3]), "num_computed_tokens"),
        (new("b", 2, 0, 1.0, [3]), "num_scheduled_tokens"),
        (new("b", 2, 0, 1, [2**31]), "block_ids"),
        (new("b", 2, 0, 1, [-1]), "block_ids"),
        (new("b", 2, 0, 1, [3], [4]), "block_ids"),
        (new("b", 2, 0, 1), "block_ids"),
        (new("b", 0, 0, 1, [3]), "num_prompt_tokens"),
        (known("b", 1, 1), "id"),
    ],
)
def test_a_bad_output_names_its_request_and_field(bad, field):
    with pytest.raises(StepError) as refusal:
        embedded().plan(to_step(scheduler_output({"requests": [new("a", 2, 0, 2, [2]), bad]})))
    assert (refusal.value.req_id, refusal.value.field.removeprefix("new_")) == ("b", field)


def test_a_scheduled_request_without_data_is_refused():
    output = scheduler_output({"requests": [new("a", 2, 0, 2, [2])]})
    output.num_scheduled_tokens["b"] = 1
    with pytest.raises(StepError, match="request 'b'"):
        to_step(output)


def test_importing_the_adapter_loads_nothing_heavy():
    code = "import sys, slotwise.vllm; print({'torch', 'numba', 'vllm', 'grpc'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "set()\n"
