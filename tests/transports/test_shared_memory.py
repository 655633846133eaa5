"""Choosing shared memory, what it leaves behind, and workers that misuse it."""

import os
import random
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import Config, Step, UnavailableError, connect
from slotwise.client.call import Endpoint
from slotwise.client.stream import Stream
from slotwise.v1 import planner_pb2 as pb
from tests.cases import batch, config, known, new, step
from tests.commands import ROOT, eventually
from tests.service.test_attach import CONFIG, conversation
from tests.transports.raw_worker import SNAPSHOT, STEP, checksum, raw_worker


def folder_of(sidecar):
    return Path(sidecar.target.removeprefix("unix://")).parent


def num_memfds(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:slotwise")


@pytest.fixture
def neighbour(sidecar):
    """A worker that is attached throughout, and must not notice."""
    with connect(sidecar.target, config(), transport="shm", fallback=False) as planner:
        batch(planner, new("a", 1, 0, 1, [1]))
        yield
        assert batch(planner, known("a", 1, 1))["slot_mapping"] == [[5]]


def test_auto_takes_shared_memory_on_a_unix_socket_and_not_over_tcp(sidecar):
    with connect(sidecar.target, config()) as planner:
        assert planner.transport == "shm"
    with local_sidecar("--grpc", "127.0.0.1:0") as running, connect(running.target, config()) as planner:
        assert planner.transport == "grpc"


def test_a_worker_that_sees_the_socket_but_not_its_folder_uses_grpc(sidecar, tmp_path, caplog):
    (tmp_path / "s").symlink_to(folder_of(sidecar) / "grpc.sock")
    with connect(f"unix://{tmp_path}/s", config(), fallback=False) as planner:
        assert (batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"], planner.transport) == ([[4]], "grpc")
    assert "mount the socket's whole folder" in caplog.text
    with pytest.raises(UnavailableError, match="no shared memory"):
        connect(f"unix://{tmp_path}/s", config(), transport="shm", fallback=False)
    eventually(lambda: not list(folder_of(sidecar).glob(".shm-*")), timeout_s=5)


def test_a_kill_leaves_only_the_grpc_socket_even_in_the_longest_path(tmp_path_factory):
    base = tmp_path_factory.mktemp("d")
    folder = base / ("x" * (100 - len(str(base))))
    folder.mkdir()
    with local_sidecar("--grpc", f"unix://{folder}/s") as running, connect(running.target, config()) as planner:
        assert (planner.transport, num_memfds(running.process.pid)) == ("shm", 1)
        # Its own mappings, since other processes come and go in that folder.
        assert "/dev/shm" not in Path(f"/proc/{running.process.pid}/maps").read_text()
        running.process.kill()
        running.process.wait()
        assert [path.name for path in folder.iterdir()] == ["s"]


def test_the_next_sidecar_removes_an_offer_that_a_kill_cut_short(tmp_path):
    address = f"unix://{tmp_path}/s"
    with local_sidecar("--grpc", address) as running:
        stream = Stream(Endpoint(address), config(), 5, True, wants_shared_memory=True)
        running.process.kill()
        running.process.wait()
        stream.close()
    assert len(list(tmp_path.glob(".shm-*"))) == 1
    with local_sidecar("--grpc", address):
        assert not list(tmp_path.glob(".shm-*"))


def test_an_idle_worker_has_its_thread_asleep_and_sigterm_still_stops_the_sidecar():
    with local_sidecar() as running, connect(running.target, config(), transport="shm") as planner:
        for number in range(50):
            planner.plan(step(new("a", 1, 0, 1, [1]), finished=["a"] * (number > 0)))

        def all_asleep():
            stats = Path(f"/proc/{running.process.pid}/task").glob("*/stat")
            return all(path.read_text().rpartition(")")[2].split()[0] == "S" for path in stats)

        eventually(all_asleep, timeout_s=5)
        running.process.terminate()
        assert running.process.wait(10) == 0


def test_the_longest_table_fits_and_its_pages_are_given_back(sidecar):
    settings = Config(num_blocks=400_000, kv_groups=[{"block_size": 1}], max_num_seqs=1, max_model_len=300_001)
    large = Step(["a"], [300_000], [1], num_prompt_tokens=[1], block_ids=[[list(range(1, 300_002))]])
    with connect(sidecar.target, settings, transport="shm", fallback=False) as planner:
        assert planner.plan(large).batches[0].slot_mapping.tolist() == [[300_001]]
        outbox = planner._sidecar._backlog.stream._link.boxes.record.outbox
        assert (outbox[1000] > 0, outbox[2**18 :].any()) == (True, False)
        assert planner.plan(Step(["a"], [299_999], [1])).batches[0].slot_mapping.tolist() == [[300_000]]


def test_the_protocol_by_hand_with_a_resync(sidecar):
    _, (snapshot, data, plan) = conversation()
    with raw_worker(sidecar.target, CONFIG) as worker:
        assert worker.ask(STEP, data).HasField("resync")
        assert worker.ask(SNAPSHOT, snapshot).HasField("restored")
        assert worker.ask(STEP, data) == plan
        with pytest.raises(PermissionError):
            os.ftruncate(worker.memfd, 0)


def test_a_wrong_token_gets_no_memory_and_the_offer_is_gone(sidecar, neighbour):
    with raw_worker(sidecar.target, CONFIG, claim=False) as worker:
        assert not worker.claim(b"0123456789abcdef")
        assert next(worker.responses).refusal.field == "token"
        assert not (folder_of(sidecar) / worker.offer.socket_name).exists()


def garbage(worker, data):
    return worker.ask(STEP, random.Random(0).randbytes(len(data)))


def short(worker, data):
    return worker.ask(STEP, data[:-5])


def half_written(worker, data):
    worker.write(data[:60])
    return worker.ring(STEP, len(data), checksum(data))


def changed_into_another_good_step(worker, data):
    worker.write(data.replace(struct.pack("<3i", 3, 1, 2), struct.pack("<3i", 8, 1, 2)))
    return worker.ring(STEP, len(data), checksum(data))


def longer_than_the_region(worker, data):
    return worker.ring(STEP, 2**32 - 1, 0)


def unknown_kind(worker, data):
    return worker.ask(9, data)


def garbage_everywhere(worker, data):
    worker.region[:4096] = random.Random(0).randbytes(4096)
    worker.doorbell.send(b"!")
    return worker.answer()


def ids_that_are_not_text(worker, data):
    return worker.ask(STEP, data[:-1] + b"\xff")


@pytest.mark.parametrize(
    "misuse",
    [
        garbage,
        short,
        half_written,
        changed_into_another_good_step,
        longer_than_the_region,
        unknown_kind,
        garbage_everywhere,
        ids_that_are_not_text,
    ],
)
def test_bad_bytes_end_that_attachment_with_an_error(sidecar, neighbour, misuse):
    (_, data, _), _ = conversation()
    with raw_worker(sidecar.target, CONFIG) as worker:
        refusal = misuse(worker, data).refusal
        assert refusal.kind == pb.REFUSAL_KIND_WIRE
        assert [response.refusal for response in worker.responses] == [refusal]


def test_bytes_that_change_while_they_are_read_give_the_right_plan_or_an_error(sidecar, neighbour):
    (_, data, plan), _ = conversation()
    rng, outcomes = random.Random(0), set()

    def scribble(worker, at, stop):
        while not stop.is_set():
            worker.write(b"\xff\xff\xff\x7f", at)
            time.sleep(0)
            worker.write(data[at : at + 4], at)
            time.sleep(0)

    for _ in range(60):
        with raw_worker(sidecar.target, CONFIG) as worker:
            worker.write(data)
            stop = threading.Event()
            thread = threading.Thread(target=scribble, args=(worker, 4 * rng.randrange(len(data) // 4), stop))
            thread.start()
            answer = worker.ring(STEP, len(data), checksum(data))
            stop.set()
            thread.join()
            assert answer == plan or answer.refusal.kind == pb.REFUSAL_KIND_WIRE
            outcomes.add(answer == plan)
    assert False in outcomes


def test_rings_without_a_message_are_passed_over(sidecar):
    (_, data, plan), _ = conversation()
    with raw_worker(sidecar.target, CONFIG) as worker:
        for _ in range(1000):
            worker.doorbell.send(b"ring")
        assert worker.ask(STEP, data) == plan


def test_a_worker_killed_in_mid_write_frees_its_place_and_memory():
    code = (
        "import sys, time; from tests.cases import config; from tests.transports.raw_worker import raw_worker\n"
        "with raw_worker(sys.argv[1], config()) as worker:\n"
        "    worker.write(b'sw1step.half'); print(flush=True); time.sleep(60)"
    )
    with local_sidecar() as running, connect(running.target, config(), fallback=False) as other:
        with subprocess.Popen([sys.executable, "-c", code, running.target], cwd=ROOT, stdout=subprocess.PIPE) as worker:
            worker.stdout.readline()
            assert (running.scrape()["slotwise_workers",], num_memfds(running.process.pid)) == (2, 2)
            worker.kill()
        eventually(lambda: (running.scrape()["slotwise_workers",], num_memfds(running.process.pid)) == (1, 1))
        assert batch(other, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]


def test_a_plan_that_is_garbled_in_the_region_is_never_used(sidecar, caplog):
    with connect(sidecar.target, config(), transport="shm") as planner:
        pending, inbox = (
            planner.submit(step(new("a", 1, 0, 1, [1]))),
            planner._sidecar._backlog.stream._link.boxes.record.inbox,
        )
        eventually(lambda: inbox[0] == 1)
        inbox[60] += 1
        assert pending.result().batches[0].slot_mapping.tolist() == [[4]]
    assert "garbled" in caplog.text
