"""A worker that speaks the shared-memory protocol by hand, as planner.proto gives it."""

import json
import mmap
import os
import queue
import socket
import struct
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc

from slotwise.v1 import planner_pb2 as pb
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from tests.commands import eventually

STEP, SNAPSHOT, PLAN, RESPONSE = 1, 2, 3, 4
HEADER = 64


def checksum(data):
    whole, rest = divmod(len(data), 4)
    weighted = sum(word * (2 * index + 1) for index, word in enumerate(struct.unpack_from(f"<{whole}I", data)))
    return (len(data) + weighted + int.from_bytes(data[len(data) - rest :], "little")) % 2**32


class RawWorker:
    def __init__(self, offer, responses, doorbell):
        self.offer, self.responses, self.doorbell = offer, responses, doorbell

    def claim(self, token=None):
        self.doorbell.send(token or self.offer.token)
        _, memfds, _, _ = socket.recv_fds(self.doorbell, 16, 1)
        for self.memfd in memfds:
            self.region, self.num_read = mmap.mmap(self.memfd, 0), 0
        return bool(memfds)

    def write(self, data, at=0):
        self.region[HEADER + at : HEADER + at + len(data)] = data

    def announce(self, kind, length, checksum):
        struct.pack_into("<3I", self.region, 4, kind, length, checksum)
        struct.pack_into("<I", self.region, 0, struct.unpack_from("<I", self.region)[0] + 1)
        with suppress(ConnectionError):  # A sidecar that was awake may have refused and gone already.
            self.doorbell.send(b"!")

    def ring(self, *header):
        self.announce(*header)
        return self.answer()

    def answer(self):
        """The plan's bytes, or an AttachResponse."""
        start, self.num_read = self.offer.request_bytes, self.num_read + 1
        eventually(lambda: struct.unpack_from("<I", self.region, start)[0] >= self.num_read, interval_s=0.001)
        kind, length, expected = struct.unpack_from("<3I", self.region, start + 4)
        data = self.region[start + HEADER : start + HEADER + length]
        assert checksum(data) == expected
        return data if kind == PLAN else pb.AttachResponse.FromString(data)

    def ask(self, kind, data):
        self.write(data)
        return self.ring(kind, len(data), checksum(data))


@contextmanager
def raw_worker(target, config, claim=True):
    outbox = queue.SimpleQueue()
    outbox.put(
        pb.AttachRequest(
            open={"protocol_version": 1, "config_json": json.dumps(config.to_dict()), "wants_shared_memory": True}
        )
    )
    with grpc.insecure_channel(target) as channel, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as doorbell:
        responses = PlannerServiceStub(channel).Attach(iter(outbox.get, None), timeout=120)
        worker = RawWorker(next(responses).opened.shared_memory, responses, doorbell)
        doorbell.settimeout(30)
        doorbell.connect(str(Path(target.removeprefix("unix://")).with_name(worker.offer.socket_name)))
        assert not claim or worker.claim()
        try:
            yield worker
        finally:
            outbox.put(None)
            if claim:
                os.close(worker.memfd)
