"""Run the sidecar until it is told to stop."""

import logging
import os
import queue
import signal
from collections.abc import Callable
from contextlib import ExitStack

from slotwise.server.http import HttpServer
from slotwise.server.kernels import load_kernels
from slotwise.server.live_verifier import LiveVerifier
from slotwise.server.logs import configure_logging
from slotwise.server.rpc import RpcServer
from slotwise.server.service import Service

logger = logging.getLogger(__name__)


def serve(grpc_address: str, http_address: str, verify: bool, max_workers: int) -> None:
    configure_logging()
    service = Service(max_workers, LiveVerifier() if verify else None)
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # Unlike an Event, safe to use in a signal handler.
    # A compile cannot be interrupted, and until it ends there is nothing to drain.
    _on_stop_signal(lambda number: os._exit(128 + number))
    http = HttpServer(http_address, service)
    rpc = RpcServer(grpc_address, service)
    with ExitStack() as running:
        for part in (http, service.verifier):
            if part:
                part.start()
                running.callback(part.stop)
        logger.info("loading kernels; the first start compiles them")
        load_kernels()
        _on_stop_signal(signals.put)
        rpc.start()
        running.callback(rpc.stop)
        service.ready = True
        # Scripts read this line for the ports that were picked.
        print(f"slotwise ready grpc={rpc.address} http=http://{http.address}", flush=True)
        signals.get()
        service.ready = False


def _on_stop_signal(handle: Callable[[int], None]) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: handle(number))
