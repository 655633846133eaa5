"""Feed garbled steps, snapshots and plans to the wire's decoders. Run it with NUMBA_BOUNDSCHECK=1."""

import argparse
import json
import random
import socket
import threading
from collections import Counter
from contextlib import closing, suppress

import numba
import numpy as np

from slotwise.analysis.simulator import Simulator
from slotwise.client import Config, Step, Verifier, WireError
from slotwise.planner.requests.fixed_rows import FixedRows
from slotwise.server.attachment import Attachment
from slotwise.server.debug import Debug
from slotwise.server.metrics import Metrics
from slotwise.server.shared_memory import answer_messages
from slotwise.server.workers import Sinks
from slotwise.wire.mailbox import PLAN, SNAPSHOT, STEP
from slotwise.wire.packed import pack_snapshot, pack_step
from slotwise.wire.packed_planner import PackedPlanner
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
        self.attachment = Attachment(1, "", config, Sinks(Metrics(), Debug(), None, None))
        with sealed_memfd(max_request_bytes(config) + max_plan_bytes(config)) as memfd:
            self.link, far = (Link(end, memfd, max_request_bytes(config), end is ours) for end in (ours, theirs))
        self.thread = threading.Thread(target=self._serve, args=(far,))
        self.thread.start()

    def ask(self, kind, data):
        """The plan, or None. A worker that is cut off is served again, on the state that it left."""
        self.link.send(kind, data)
        kind, answer = self.link.receive(0, 300, np.empty(512, np.uint8))
        return answer if kind == PLAN else None

    def close(self):
        self.link.doorbell.close()
        self.thread.join()

    def _serve(self, link):
        with link.doorbell, suppress(ConnectionError):
            while True:
                try:
                    answer_messages(link, self.attachment)
                except WireError:
                    if link.outbox[0] < link.private[0]:  # It has not been answered.
                        link.send(0, b"")


def fuzz(seed, outcomes):
    rng = random.Random(seed)
    config = [plain_config, plain_config, workloads.random_config, padded.random_config][seed % 4](rng)
    roster, mirror, verifier = Roster(config), PackedPlanner(config), Verifier(config)
    with closing(Served(config)) as served:
        for number, fields in enumerate(Simulator(config, workloads.random_trace(rng, 6)).steps()):
            step = Step.from_dict(fields)
            delta, snapshot = roster.resolve(step), mirror.pipeline.state.snapshot()
            data, packed_snapshot = pack_step(number, delta), pack_snapshot(snapshot)
            for _ in range(10):
                served.ask(SNAPSHOT, packed_snapshot)
                if rng.random() < 0.25:
                    served.ask(SNAPSHOT, garble(rng, packed_snapshot))
                answer = served.ask(STEP, garble(rng, data) if rng.random() < 0.9 else data)
                outcomes["refused" if answer is None else "planned"] += 1
            served.ask(SNAPSHOT, packed_snapshot)
            answer = served.ask(STEP, data)
            for _ in range(3):
                with suppress(WireError):
                    outcomes["garbled plans"] += 1
                    for batch in mirror.follow(delta, np.frombuffer(garble(rng, answer), np.uint8)).batches:
                        getattr(batch, "block_table", None)
                mirror.pipeline.restore(snapshot)
            verifier.check(fields, mirror.follow(delta, answer))
            roster.commit(delta)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=400)
    assert numba.config.BOUNDSCHECK, "set NUMBA_BOUNDSCHECK=1, and point NUMBA_CACHE_DIR at an empty folder"
    outcomes = Counter()
    for seed in range(parser.parse_args().seeds):
        fuzz(seed, outcomes)
    print(json.dumps(outcomes))
