"""`slotwise serve`."""

from typing import Annotated

from slotwise.cli.options import flag, reporting


def serve(
    grpc: Annotated[str, flag("grpc", "unix:///path or HOST:PORT. Port 0 picks a free one.")] = "127.0.0.1:9470",
    http: Annotated[str, flag("http", "HOST:PORT for health, metrics and debugging.")] = "127.0.0.1:9471",
    verify: Annotated[bool, flag("verify", "Verify live plans, off the reply path.")] = False,
    max_workers: Annotated[int, flag("max-workers", "Workers that may attach at once.", min=1, max=4096)] = 128,
) -> None:
    """Run the sidecar."""
    from slotwise.server.serve import serve as run_sidecar

    with reporting():
        run_sidecar(grpc, http, verify, max_workers)
