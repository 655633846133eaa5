"""The Gaudi driver against the recorded inputs and outputs of the real runner. tests/gaudi_host has that runner."""

import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Planner, StepError
from slotwise.vllm.adapter.arrays import GAUDI_MODULE
from slotwise.vllm.attached import Attached
from slotwise.vllm.gaudi import driver
from tests.cases import config, known, new
from tests.drive.recorded_runner import load_vector
from tests.gaudi_host.seam import digests, run_step
from tests.gaudi_host.seam_cases import RECORDED
from tests.observe.engines import settled, worker
from tests.scheduler_outputs import scheduler_output

DEPARTURES = {
    "departure: one logit for a replay": ["logits_indices", "logits_requests"],
    "departure: no sample in mid-replay": ["discarded"],
    "departure: a returning decode's own token": ["token_ids"],
}


@pytest.fixture
def attach(monkeypatch):
    def attach(runner, target="embedded"):
        monkeypatch.setitem(sys.modules, GAUDI_MODULE, runner.module)
        monkeypatch.setattr(driver, "driving_config", lambda _: runner.config)
        return Attached(SimpleNamespace(model_runner=runner), target, "")

    return attach


def as_stock(passes, record):
    """Without the arrays of this step's departures."""
    ignored = [name for departure in record["departures"] for name in DEPARTURES[departure]]
    return [{name: value for name, value in each.items() if name not in ignored} for each in passes]


def require_recorded(passes, record):
    assert as_stock(map(digests, passes), record) == as_stock(record["passes"], record)


@pytest.mark.parametrize("name", RECORDED)
def test_every_array_is_the_stock_runners(attach, target, name):
    runner, outputs = load_vector(name)
    attached = attach(runner, target)
    for output, record in zip(outputs, runner.records, strict=True):
        require_recorded(run_step(runner, output), record)
    attached.close(wait=True)
    assert runner.own_steps == []
    assert "_prepare_inputs" not in vars(runner)


@pytest.mark.parametrize("name", ["preempt", "contiguous"])
@pytest.mark.parametrize("error", [StepError("planted"), KeyError("planted")])
def test_a_step_that_fails_is_the_engines_own_and_the_next_is_planned_again(attach, monkeypatch, caplog, name, error):
    (runner, outputs), plan, failing = load_vector(name), Planner.plan, range(20, 300, 37)

    def plan_or_fail(planner, step):
        if number in failing:
            raise error
        return plan(planner, step)

    monkeypatch.setattr(Planner, "plan", plan_or_fail)
    with local_sidecar("--verify") as sidecar:
        attached = attach(runner, sidecar.target)
        for number, (output, record) in enumerate(zip(outputs, runner.records, strict=True)):
            passes = run_step(runner, output)
            if number not in failing:  # The rows may now stand in another order, which leaves a lone prefill as it is.
                lone = [[each for each in some if each["req_ids"][1:] == []] for some in (passes, record["passes"])]
                stock = {each["req_ids"][0]: each["slot_mapping"] for each in lone[1]}
                ours = {each["req_ids"][0]: digests(each)["slot_mapping"] for each in lone[0]}
                assert [ours[each] for each in ours if each in stock] == [stock[each] for each in ours if each in stock]
        attached.close(wait=True)
        samples = sidecar.scrape()
    num_steps = sum(bool(output.num_scheduled_tokens) for output in outputs)
    assert len(runner.own_steps) == samples["slotwise_prepared_steps_total", "engine"] == len(failing)
    assert samples["slotwise_prepared_steps_total", "slotwise"] == num_steps - len(failing)
    assert caplog.text.count("in a launch order that Slotwise keeps safe") == 1


FIRST = {"requests": [new("other", 5, 0, 5, [1]), new("decode", 15, 0, 15, [2])]}
HITS = {
    "a prefill": (
        [known("other", 5, 1), new("writer", 20, 0, 20, [3, 4]), new("reader", 20, 16, 4, [3, 5])],
        ["other", "reader", "writer"],
        (["other"], ["writer", "reader"]),
    ),
    "a decode": (
        [known("decode", 15, 1), known("other", 5, 1), new("reader", 20, 16, 4, [2, 5])],
        ["decode", "other", "reader"],
        (["other"], ["decode", "reader"]),
    ),
    "an earlier step": (
        [new("late", 20, 0, 20, [3, 4]), new("reader", 20, 16, 4, [9, 5])],
        ["reader", "late"],
        ([], ["reader", "late"]),
    ),
}


@pytest.mark.parametrize("writer", HITS)
def test_an_engine_that_is_not_covered_launches_a_reader_after_its_writer(attach, caplog, writer):
    requests, rows, expected = HITS[writer]
    runner, _ = load_vector("preempt")
    runner._states = iter({"rows": each, "places": []} for each in (["other", "decode"], rows))
    runner.uses_mrope = True
    attach(runner)
    for step in (FIRST, {"requests": requests}):
        run_step(runner, scheduler_output(step))
    assert runner.own_steps[-1] == expected
    assert runner.input_batch.num_refreshes == (writer != "an earlier step")
    assert caplog.text.count("plans do not cover M-RoPE") == 1


def test_a_prompt_with_media_is_prepared_by_the_engine_and_its_decodes_are_planned(attach, caplog):
    runner, _ = load_vector("preempt")
    runner._states = iter([{"rows": ["a"], "places": []}] * 3)
    attach(runner)
    run_step(runner, scheduler_output({"requests": [new("a", 9, 0, 5, [1])]}))
    runner.requests["a"].mm_features = ["an image"]
    run_step(runner, scheduler_output({"requests": [known("a", 5, 4)]}))
    (decode,) = run_step(runner, scheduler_output({"requests": [known("a", 9, 1)]}))
    assert (runner.own_steps, decode["slot_mapping"][0].item()) == ([([], ["a"])], 16 + 9)
    assert "plans do not cover prompts with images" in caplog.text


def test_a_release_with_another_seam_is_left_as_it_is(attach, caplog):
    runner, _ = load_vector("preempt")
    runner.module.ensure_multi_token_decodes_last = lambda b, scheduled_tokens, novelty: None
    attach(runner)
    assert "_prepare_inputs" not in vars(runner)
    assert "does not drive this release of vllm-gaudi" in caplog.text
    assert "differs in novelty" in caplog.text


def test_another_runner_is_observed_at_the_address_to_drive_from(caplog):
    with local_sidecar() as sidecar:
        attached = Attached(worker(config()), sidecar.target, "")
        attached.before_step(scheduler_output({"requests": [new("a", 3, 0, 3, [1])]}))
        attached.close(wait=True)
        samples = settled(sidecar, 1)
    assert samples["slotwise_prepared_steps_total", "engine"] == 1
    assert "Slotwise does not drive" in caplog.text
