"""`slotwise serve`, and `slotwise compile`."""

import logging
import os
import re
from enum import Enum
from pathlib import Path
from typing import Annotated

from slotwise.cli.options import flag, reporting
from slotwise.planner.errors import ConfigError, brief


class LogFormat(str, Enum):
    text = "text"
    json = "json"


def serve(
    grpc: Annotated[str, flag("grpc", "unix:///path or HOST:PORT. Port 0 picks a free one.")] = "127.0.0.1:9470",
    http: Annotated[str, flag("http", "HOST:PORT for health, metrics and debugging.")] = "127.0.0.1:9471",
    verify: Annotated[bool, flag("verify", "Verify live plans, off the reply path.")] = False,
    record: Annotated[Path | None, flag("record", "Write recordings to this folder.")] = None,
    record_bytes: Annotated[int, flag("record-bytes", "Past this, the oldest recordings go.", min=2**16)] = 2**30,
    max_workers: Annotated[int, flag("max-workers", "Workers that may attach at once.", min=1, max=4096)] = 128,
    max_worker_bytes: Annotated[int, flag("max-worker-bytes", "Refuse a config that could need more.", min=1)] = 2**32,
    max_memory_bytes: Annotated[
        int | None, flag("max-memory-bytes", "For all its processes. Default: the cgroup's limit.", min=2**28)
    ] = None,
    socket_mode: Annotated[str, flag("socket-mode", "The Unix socket's permissions, in octal.")] = "660",
    tls_cert: Annotated[Path | None, flag("tls-cert", "A PEM certificate chain, for gRPC over TLS.")] = None,
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key.")] = None,
    tls_client_ca: Annotated[Path | None, flag("tls-client-ca", "Admit only clients that this CA signed.")] = None,
    log_format: Annotated[LogFormat, flag("log-format", "How log lines are written.")] = LogFormat.text,
) -> None:
    """Run the sidecar."""
    if log_format is LogFormat.json:
        from slotwise.server.logs import configure_logging

        # Set before gRPC is loaded, whose core writes lines of its own, as for each failed TLS handshake.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        configure_logging("json")
    with reporting(say=logging.getLogger(__name__).error) if log_format is LogFormat.json else reporting():
        from slotwise.server.options import Options
        from slotwise.server.serve import serve as run_sidecar

        if not re.fullmatch("0?[0-7]{3}", socket_mode):
            raise ConfigError(f"{brief(socket_mode)} is not three octal digits, such as 660", "--socket-mode")
        options = Options(
            grpc=grpc,
            http=http,
            verify=verify,
            record=record,
            record_bytes=record_bytes,
            max_workers=max_workers,
            max_worker_bytes=max_worker_bytes,
            max_memory_bytes=max_memory_bytes,
            socket_mode=int(socket_mode, 8),
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            http_token=os.environ.get("SLOTWISE_HTTP_TOKEN", "").strip(),  # No flag, which `ps` would show.
            log_format="json" if log_format is LogFormat.json else "text",
        )
        run_sidecar(options)


def compile() -> None:
    """Compile the kernels into Numba's cache, as when building an image, so that no start waits for that."""
    from slotwise.server.kernels import load_kernels

    load_kernels()
