"""How a sidecar is set up. `slotwise serve --help` describes each flag."""

from dataclasses import dataclass, field
from pathlib import Path

from slotwise.server.logs import LogFormat


@dataclass(frozen=True, kw_only=True)
class Options:
    grpc: str
    http: str
    verify: bool
    record: Path | None
    record_bytes: int
    max_workers: int
    max_worker_bytes: int
    max_memory_bytes: int | None
    socket_mode: int
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    http_token: str = field(repr=False)
    log_format: LogFormat
