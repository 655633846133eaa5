"""`serve --record`."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from slotwise.analysis.files import read_lines
from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.analysis.recording import Recording
from slotwise.analysis.replay import require_agreement
from slotwise.client import Step, Verifier, connect
from slotwise.server.record_folder import RecordFolder
from slotwise.stats.tally import Tally
from slotwise.vllm.observe.observer import Observer
from tests.cases import batch, config, known, new
from tests.commands import eventually, slotwise
from tests.observe.engines import observe, settled, worker
from tests.observe.test_streams import as_vllm_sends
from tests.streams import load_stream

WRITTEN, DROPPED = (("slotwise_recorded_steps_total", result) for result in ("written", "dropped"))


def replayed(path):
    """Each step's verified plan, from this file alone."""
    recording = Recording(read_lines(path))
    settings = recording.config()
    planner, verifier = connect("embedded", settings), Verifier(settings)
    if snapshot := recording.snapshot(settings):
        planner._restore(snapshot)
        verifier._resume(json.loads(path.read_text().partition("\n")[0])["state"])
    for _, fields, step in recording.steps():
        plan = planner.plan(step)
        verifier.check(fields, plan)
        yield plan, settings


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    """A stream's plans, and the folder that holds as much of it as fits, after a SIGTERM."""
    folder, (settings, steps) = tmp_path_factory.mktemp("record"), load_stream("async_spec")
    (folder / "notes.jsonl").write_text("mine")
    (folder / "slotwise-20200101T000000.000000Z-worker1.jsonl").write_text("from an earlier run")
    with (
        local_sidecar("--record", str(folder), "--record-bytes", "200000") as sidecar,
        connect(sidecar.target, settings, fallback=False) as planner,
    ):
        plans = [planner.plan(Step.from_dict(fields)).to_dict() for fields, _ in steps]
        sidecar.process.terminate()
        assert sidecar.process.wait(60) == 0
    return folder, plans


def test_the_oldest_files_make_way_and_nothing_else_is_touched(rotated):
    folder, _ = rotated
    sizes = [path.stat().st_size for path in folder.glob("slotwise-*")]
    assert 180_000 < sum(sizes) <= 200_000
    assert (len(sizes) >= 16, list(folder.glob("slotwise-2020*")), (folder / "notes.jsonl").read_text()) == (
        True,
        [],
        "mine",
    )


def test_each_file_replays_alone_to_the_plans_that_were_sent_up_to_the_last(rotated):
    folder, plans = rotated
    found = [plan.to_dict() for path in sorted(folder.glob("slotwise-*")) for plan, _ in replayed(path)]
    assert 100 < len(found) < len(plans)
    assert found == plans[-len(found) :]


def test_a_recording_of_an_observed_engine_replays_to_the_same_totals_after_a_kill(tmp_path):
    settings, steps = as_vllm_sends("preempt")
    with local_sidecar("--record", str(tmp_path)) as sidecar:
        engine = worker(settings)
        observer = Observer(sidecar.target, engine)
        observe(observer, steps[:1])
        engine.model_runner._determine_batch_execution_and_padding("NONE", 1)  # Too small, so the model stands.
        observe(observer, steps[1:])
        samples = settled(sidecar, len(steps))
        eventually(lambda: sidecar.scrape()[WRITTEN] == len(steps))
        children = children_of(sidecar)
        sidecar.process.kill()
    observer.close()
    eventually(lambda: not any(map(is_running, children)))
    (path,), tally = tmp_path.glob("*.jsonl"), Tally()
    for plan, _ in replayed(path):
        tally.add(plan.stats())
    require_agreement(tally, samples)
    assert json.loads(path.read_text().splitlines()[1])["ran"] == [["NONE", 1, False]]


def children_of(sidecar):
    tasks = Path(f"/proc/{sidecar.process.pid}/task").glob("*/children")
    return [int(pid) for task in tasks for pid in task.read_text().split()]


def recorder_of(sidecar):
    def has_started(pid):
        return "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()

    return eventually(lambda: next(filter(has_started, children_of(sidecar)), None))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_full_disk_drops_steps_from_the_recording_only_and_leaves_whole_files(tmp_path):
    with local_sidecar("--record", str(tmp_path / "new")) as sidecar, connect(sidecar.target, config()) as planner:

        def limit_files_to(num_bytes):
            for pid in children_of(sidecar):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (num_bytes, resource.RLIM_INFINITY))

        limit_files_to(len(json.dumps(config().to_dict())) + 300)  # Room for the header and the first few steps.
        batch(planner, new("a", 1, 0, 1, [1]), agreed={"num_tokens": 2, "graph_mode": "PIECEWISE"})
        for _ in range(20):
            assert batch(planner, known("a", 1, 1))["slot_mapping"] == [[5]]
        samples = eventually(lambda: (now := sidecar.scrape())[WRITTEN] + now[DROPPED] == 21 and now)
        assert (planner.attached, samples[DROPPED] > 10) == (True, True)
        limit_files_to(resource.RLIM_INFINITY)
        eventually(lambda: batch(planner, known("a", 1, 1)) and sidecar.scrape()[WRITTEN] > samples[WRITTEN])
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "new").glob("*.jsonl")} == {0o600}
    first, *_, last = (
        [plan.batches[0] for plan, _ in replayed(path)] for path in sorted((tmp_path / "new").glob("*.jsonl"))
    )
    assert (first[0].slot_mapping.tolist(), last[0].slot_mapping.tolist()) == ([[4, -1]], [[5]])


def test_a_recorder_that_hangs_holds_up_no_step_and_no_exit(tmp_path):
    with (
        local_sidecar("--record", str(tmp_path)) as sidecar,
        connect(sidecar.target, config(), fallback=False) as planner,
    ):
        os.kill(recorder := recorder_of(sidecar), signal.SIGSTOP)
        batch(planner, new("a", 1, 0, 1, [1]))
        for _ in range(9000):
            planner.plan(Step(["a"], [1], [1]))
        assert sidecar.scrape()[DROPPED] > 0
        sidecar.process.terminate()
        assert (sidecar.process.wait(60), is_running(recorder)) == (0, False)


def test_a_recorder_that_dies_is_replaced_and_a_signal_to_it_alone_is_not_heeded(tmp_path):
    with local_sidecar("--record", str(tmp_path)) as sidecar, connect(sidecar.target, config()) as planner:
        os.kill(first := recorder_of(sidecar), signal.SIGTERM)
        batch(planner, new("a", 1, 0, 1, [1]))
        eventually(lambda: sidecar.scrape()[WRITTEN] == 1)
        assert recorder_of(sidecar) == first
        os.kill(first, signal.SIGSTOP)
        batch(planner, known("a", 1, 1))
        sidecar.scrape()
        os.kill(first, signal.SIGKILL)
        eventually(lambda: sidecar.scrape()[DROPPED] == 1)
        batch(planner, known("a", 2, 1))  # The new process gets the state that this step leaves.
        batch(planner, known("a", 3, 1))
        assert eventually(lambda: (now := sidecar.scrape())[WRITTEN] == 2 and now)[DROPPED] == 2
        sidecar.process.terminate()
        assert (sidecar.process.wait(60), sidecar.log.read_text().count("the recorder has died")) == (0, 1)
    slots = [
        [plan.batches[0].slot_mapping.item() for plan, _ in replayed(path)] for path in sorted(tmp_path.glob("*.jsonl"))
    ]
    assert slots == [[4], [7]]


def test_a_users_copy_of_a_recording_is_kept_and_a_later_recorder_keeps_the_bound(tmp_path):
    first, second = RecordFolder(tmp_path, 100), RecordFolder(tmp_path, 100)
    first.close(old := first.create(1, bytes(60)))
    copy = shutil.copy(old, old.with_stem(old.stem + "-incident"))
    second.close(newer := second.create(1, bytes(60)))
    assert set(tmp_path.glob("*.jsonl")) == {copy, newer}


def test_recording_goes_on_after_the_folder_is_cleared_away(tmp_path):
    folder = RecordFolder(tmp_path / "gone", 1000)
    path = folder.create(1, b"a")
    shutil.rmtree(tmp_path / "gone")
    assert not folder.append(path, b"b")
    folder.close(path := folder.create(1, b"c"))
    assert path.read_bytes() == b"c"


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    result = slotwise("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", "--record", tmp_path / "file")
    assert (result.returncode, result.stderr.startswith("slotwise: --record: cannot write to")) == (2, True)


def test_steps_that_are_not_written_by_the_end_are_counted_in_the_log(tmp_path):
    with local_sidecar("--record", str(tmp_path)) as sidecar:
        for pid in children_of(sidecar):
            if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGSTOP)
        with connect(sidecar.target, config(), fallback=False) as planner:
            for _ in range(3):
                batch(planner, new("a", 1, 0, 1, [1]))
        sidecar.process.terminate()
        assert sidecar.process.wait(60) == 0
        assert "recorder is stopped with 3 steps still to do" in sidecar.log.read_text()


def test_a_second_sidecar_cannot_record_to_the_same_folder(tmp_path):
    with local_sidecar("--record", str(tmp_path)):
        second = slotwise("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", "--record", tmp_path)
        assert (second.returncode, "another sidecar records to" in second.stderr) == (2, True)
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        eventually((tmp_path / ".slotwise.lock").exists)
