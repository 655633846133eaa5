"""Other people's servers, on loopback, for as long as a test needs them."""

import socket
import subprocess
from contextlib import contextmanager

from tests.commands import ROOT

DEPLOY = ROOT / "deploy"


def free_port():
    """For a server that cannot pick its own and say which."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(folder, program, *flags):
    """Yields a function that fails, with the program's log, if the program has ended."""
    log = folder / f"{program}.log"
    with log.open("w") as out, subprocess.Popen([program, *flags], cwd=folder, stdout=out, stderr=out) as process:

        def check_alive():
            assert process.poll() is None, log.read_text()[-3000:]

        try:
            yield check_alive
        finally:
            process.kill()
