"""Run the sidecar until it is told to stop."""

import logging
import os
import queue
import re
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from slotwise.server.http import HttpServer
from slotwise.server.kernels import load_kernels
from slotwise.server.logs import configure_logging
from slotwise.server.memory import forgo_huge_pages
from slotwise.server.options import Options
from slotwise.server.rpc import RpcServer
from slotwise.server.service import Service

logger = logging.getLogger(__name__)

_DRAIN_S = 5
_WATCH_INTERVAL_S = 1
# How long a worker's thread may wait for the GIL while a scrape or a page is made. Python's default is 5 ms.
_SWITCH_INTERVAL_S = 0.0005


def serve(options: Options) -> None:
    configure_logging(options.log_format)
    forgo_huge_pages()
    service = Service(options)
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # Unlike an Event, safe to use in a signal handler.
    # A compile cannot be interrupted, and until it ends there is nothing to drain.
    _on_stop_signal(lambda number: os._exit(128 + number))
    http = HttpServer(service)
    rpc = RpcServer(service)
    service.debug.grpc_address = re.sub(r"^(0\.0\.0\.0|\[::\])(?=:)", socket.gethostname(), rpc.address)
    with ExitStack() as running:
        http.start()
        running.callback(http.stop)
        for process in service.side_processes:
            process.start()
            running.callback(process.stop, _DRAIN_S)
        logger.info("loading kernels; any that are not cached take up to a minute to compile")
        load_kernels()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        _on_stop_signal(signals.put)
        rpc.start()
        running.callback(rpc.stop)
        service.ready = True
        # Scripts read this line for the ports that were picked.
        print(f"slotwise ready grpc={rpc.address} http=http://{http.address}", flush=True)
        logger.info("draining after %s", _watch(service, signals).name)
        service.ready = False


def _watch(service: Service, signals: queue.SimpleQueue[int]) -> signal.Signals:
    """Keep the side processes alive until a signal comes."""
    while True:
        with suppress(queue.Empty):
            return signal.Signals(signals.get(timeout=_WATCH_INTERVAL_S))
        for process in service.side_processes:
            process.revive()


def _on_stop_signal(handle: Callable[[int], None]) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: handle(number))
