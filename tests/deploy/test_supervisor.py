"""The image's entry point and command, with real processes."""

import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

from slotwise.client import Config, Step, connect
from tests.commands import REQUIRED
from tests.deploy.programs import DEPLOY

# The environment need not be activated.
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
needs_supervisor = pytest.mark.skipif(
    not find_spec("supervisor") and not REQUIRED, reason="supervisor is not installed"
)


class Supervisor:
    def __init__(self, process):
        self.process = process
        self._lines = queue.SimpleQueue()
        threading.Thread(target=lambda: [self._lines.put(line) for line in process.stdout], daemon=True).start()

    def await_line(self, pattern):
        while not (match := re.search(pattern, line := self._lines.get(timeout=180))):
            assert "gave up" not in line
        return match

    def await_spawn(self):
        return int(self.await_line(r"spawned: 'slotwise' with pid (\d+)")[1])


@pytest.fixture
def address(tmp_path_factory):
    return f"unix://{tmp_path_factory.mktemp('run')}/grpc.sock"


@pytest.fixture
def supervisor(tmp_path, address):
    configuration = f"--configuration={DEPLOY}/image/supervisord.conf"
    command = [sys.executable, "-m", "supervisor.supervisord", configuration, f"--pidfile={tmp_path}/pid"]
    variables = os.environ | {"PATH": PATH, "SLOTWISE_GRPC": address, "SLOTWISE_HTTP": "127.0.0.1:0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        try:
            yield Supervisor(process)
        finally:
            process.terminate()
            process.wait(60)


def plan_one_step(address):
    with connect(
        address, Config(num_blocks=8, kv_groups=[{"block_size": 4}]), transport="shm", fallback=False
    ) as planner:
        return planner.plan(Step(["a"], [0], [1], num_prompt_tokens=[1], block_ids=[[[3]]])).batches[0].slot_mapping[0]


@needs_supervisor
def test_the_server_is_restarted_after_every_kill_and_gets_sigterm(supervisor, address):
    # Left to its defaults, Supervisor gives up after four quick deaths.
    for _ in range(5):
        os.kill(supervisor.await_spawn(), signal.SIGKILL)
    server = supervisor.await_spawn()
    supervisor.await_line("slotwise ready")
    os.kill(server, signal.SIGKILL)  # This leaves its socket behind.
    supervisor.await_line("slotwise ready")
    assert list(plan_one_step(address)) == [12]

    supervisor.process.terminate()
    assert supervisor.await_line(r"stopped: slotwise \((.*)\)")[1] == "exit status 0"
    assert supervisor.process.wait(60) == 0


@pytest.mark.parametrize(("cache", "found"), [("cache", "compiled"), ("missing/cache", "")])
def test_the_entry_point_runs_its_command_whether_or_not_it_can_copy_the_kernels(tmp_path, cache, found):
    entry_point = shutil.copy(DEPLOY / "image/with-kernels", tmp_path)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/index").write_text("compiled")
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache)}
    for _ in "first start", "restart, with the volume kept":
        command = [entry_point, "sh", "-c", 'find "$NUMBA_CACHE_DIR" -type f -exec cat {} +; exit 7']
        result = subprocess.run(command, capture_output=True, text=True, env=variables)
        assert (result.returncode, result.stdout) == (7, found)
        assert ("could not copy" in result.stderr) == (not found)
