"""Feed garbled steps, snapshots and plans to both ends of shared memory. Run it with NUMBA_BOUNDSCHECK=1.

An IndexError in a layout's entry point is printed, and its caller raises a RuntimeError. Either ends the run.
"""

import argparse
import json
import random
import socket
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numba

from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, Step, Verifier, WireError
from slotwise.client.buffers import TorchBuffers
from slotwise.planner.core import Pipeline
from slotwise.planner.requests.snapshot import restore_snapshot, take_snapshot
from slotwise.server.attachment import Attachment
from slotwise.server.memory import Memory
from slotwise.server.metrics import Metrics
from slotwise.server.shared_memory import answer_messages
from slotwise.server.workers import Sinks
from slotwise.wire.mailbox import PLAN, RESPONSE, SEQUENCE, SNAPSHOT, STEP
from slotwise.wire.shared_memory import Link, sealed_memfd
from slotwise.wire.sizes import max_plan_bytes, max_request_bytes
from tests.ascend import workloads
from tests.padded import test_random_workloads as padded

EDGES = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 7, 8, 24, 47, 48, 49, 63, 64, 65, 299, 300, 2**16, 2**31 - 1]


def plain_config(rng):
    settings = {"profile": rng.choice(["cuda", "cuda-v2"]), "dcp_size": 1, "pcp_size": 1, "sequence_parallel_size": 1}
    return Config.from_dict(
        workloads.random_config(rng).to_dict() | settings | {"graph_rule": None, "slot_dtype": None, "order": None}
    )


def garble(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = 4 * rng.randrange(len(data) // 4)
        old = int.from_bytes(data[at : at + 4], "little", signed=True)
        new = rng.choice([rng.choice(EDGES), old + rng.choice([-1, 1]), rng.getrandbits(32)])
        data[at : at + 4] = (new % 2**32).to_bytes(4, "little")
    return data if rng.random() < 0.9 else data[: rng.randrange(len(data))] + rng.randbytes(rng.randrange(9))


class Served:
    """A sidecar's end of shared memory, in a thread, so that an IndexError in its kernels shows here."""

    def __init__(self, config):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.attachment = Attachment(1, "", config, Sinks(Metrics(), Memory(2**40), None, None))
        with sealed_memfd(max_request_bytes(config) + max_plan_bytes(config)) as memfd:
            self.link, far = (Link(end, memfd, max_request_bytes(config), end is ours) for end in (ours, theirs))
        self.pool = ThreadPoolExecutor(1)
        self.serving = self.pool.submit(self._serve, far)

    def ask(self, kind, data):
        """The plan, or None. A worker that is cut off is served again, on the state that it left."""
        self.link.send(kind, data)
        kind, answer = self.link.receive(0, 300)
        return answer if kind == PLAN else None

    def close(self):
        """Raises whatever ended the thread, unless that was this worker's leaving."""
        self.link.doorbell.close()
        self.pool.shutdown()
        self.serving.result()

    def _serve(self, link):
        with link.doorbell, suppress(ConnectionError):
            while True:
                try:
                    answer_messages(link, self.attachment)
                except WireError:
                    boxes = link.boxes.record
                    if boxes.outbox[SEQUENCE] < boxes.private[SEQUENCE]:  # It has not been answered.
                        link.send(RESPONSE, bytearray())


class Follower:
    """A worker's end, which is put back to a snapshot before each plan."""

    def __init__(self, config):
        self.pipeline, self.buffers = Pipeline(config), TorchBuffers(config, pin_memory=False)

    def takes(self, snapshot, delta, data):
        self.pipeline.forget_requests()
        restore_snapshot(self.pipeline.state, snapshot)
        try:
            plan = self.pipeline.follow(delta, data)
        except WireError:
            return False
        for batch in plan.batches:
            with suppress(WireError):
                _ = batch.has_block_table and batch.block_table
            with suppress(WireError):
                self.buffers.load(batch)
        return True


def fuzz(seed, outcomes_by_layout):
    rng = random.Random(seed)
    config = [plain_config, workloads.random_config, workloads.random_config, padded.random_config][seed % 4](rng)
    mirror, follower, verifier = Pipeline(config), Follower(config), Verifier(config)
    outcomes = outcomes_by_layout[type(mirror.layout).__name__]
    with closing(Served(config)) as served:
        for fields in Simulator(config, workloads.random_trace(rng, 6)).steps():
            # A copy onto a block that this step brings anyway changes nothing, until it is garbled.
            arrivals = [
                each for each in fields["requests"] if each.get("block_ids") and not each["num_computed_tokens"]
            ]
            fields["block_copies"] = [[block, block] for each in arrivals for block in each["block_ids"][0][:1]]
            delta, snapshot = mirror.resolve(Step.from_dict(fields)), take_snapshot(mirror.state)
            data = bytearray(bytes(delta))
            for _ in range(10):
                served.ask(SNAPSHOT, snapshot)
                if rng.random() < 0.25:
                    served.ask(SNAPSHOT, garble(rng, snapshot))
                answer = served.ask(STEP, garble(rng, data) if rng.random() < 0.9 else data)
                outcomes["steps refused" if answer is None else "steps planned"] += 1
            served.ask(SNAPSHOT, snapshot)
            answer = served.ask(STEP, data)
            for _ in range(6):
                is_taken = follower.takes(snapshot, delta, garble(rng, answer))
                outcomes["garbled plans loaded" if is_taken else "garbled plans refused"] += 1
            verifier.check(fields, mirror.follow(delta, answer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=400)
    assert numba.config.BOUNDSCHECK, "set NUMBA_BOUNDSCHECK=1, and point NUMBA_CACHE_DIR at an empty folder"
    outcomes_by_layout = defaultdict(Counter)
    for seed in range(parser.parse_args().seeds):
        fuzz(seed, outcomes_by_layout)
    print(json.dumps(outcomes_by_layout))
