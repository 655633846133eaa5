"""Run the sidecar until it is told to stop."""

import logging
import os
import signal
import threading
from contextlib import ExitStack

from slotwise.planner.stateless import compile_kernels
from slotwise.server.http import HttpServer
from slotwise.server.live_verifier import LiveVerifier
from slotwise.server.logs import configure_logging
from slotwise.server.rpc import RpcServer
from slotwise.server.service import Service

logger = logging.getLogger(__name__)


def serve(grpc_address: str, http_address: str, verify: bool, max_workers: int) -> None:
    configure_logging()
    service = Service(max_workers, LiveVerifier() if verify else None)
    stopping = threading.Event()

    def stop(signal_number: int, _: object) -> None:
        if not service.ready and not stopping.is_set():  # A compile cannot be interrupted, and nothing needs draining.
            os._exit(128 + signal_number)
        stopping.set()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, stop)
    http = HttpServer(http_address, service)
    rpc = RpcServer(grpc_address, service)
    with ExitStack() as running:
        for part in (http, service.verifier):
            if part:
                part.start()
                running.callback(part.stop)
        logger.info("loading kernels; the first start compiles them")
        compile_kernels()
        service.ready = True
        rpc.start()
        running.callback(rpc.stop)
        # Scripts read this line for the ports that were picked.
        print(f"slotwise ready grpc={rpc.address} http=http://{http.address}", flush=True)
        stopping.wait()
        service.ready = False
