"""A real sidecar in a child process."""

import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from slotwise.planner.errors import UnavailableError

_READY = re.compile(r"slotwise ready grpc=(.+) http=(\S+)")
_TIMEOUT_S = 10
# The `slotwise` command, except that it stops when its input closes, so it cannot outlive even a killed parent.
_BOOTSTRAP = """
import sys
sys.path = [entry for entry in sys.path if entry]  # Not the current folder, whose files could shadow modules.
import os, runpy, signal, threading
threading.Thread(target=lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True).start()
runpy.run_module("slotwise.cli", run_name="__main__")
"""


class LocalSidecar(NamedTuple):
    target: str
    url: str
    process: "subprocess.Popen[str]"
    log: Path

    def scrape(self, model: str | None = None) -> dict[tuple[str, ...], float]:
        """Each sample of /metrics, by its name and then its other label values: of one model, or summed over all."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/metrics", timeout=_TIMEOUT_S) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples: dict[tuple[str, ...], float] = {}
        for name, labels, value, *_ in (sample for family in families for sample in family.samples):
            if labels.pop("model", model) == model or model is None:
                key = name, *labels.values()
                samples[key] = samples.get(key, 0) + value
        return samples


@contextmanager
def local_sidecar(*flags: str, **variables: str) -> Iterator[LocalSidecar]:
    """Serve on a private Unix socket and a free loopback port, unless `flags` say otherwise."""
    with tempfile.TemporaryDirectory(prefix="slotwise-") as folder:
        log = Path(folder, "log")
        addresses = ["--grpc", f"unix://{folder}/grpc.sock", "--http", "127.0.0.1:0"]
        command = [sys.executable, "-c", _BOOTSTRAP, "serve", *addresses, *flags]
        # The caller's variables are meant for another sidecar.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SLOTWISE_")}
        environment |= variables
        with (
            log.open("w") as stderr,
            subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=stderr, text=True, env=environment) as process,
        ):
            try:
                ready = next(filter(None, map(_READY.match, process.stdout or ())), None)
                if not ready:
                    raise UnavailableError(f"the sidecar did not start: {log.read_text().strip()}")
                yield LocalSidecar(ready[1], ready[2], process, log)
            finally:
                process.terminate()
                try:
                    process.wait(_TIMEOUT_S)
                except subprocess.TimeoutExpired:
                    process.kill()
