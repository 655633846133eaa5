"""`slotwise serve` as a process."""

import os
import queue
import re
import signal
import socket
import subprocess

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import UnavailableError, connect
from slotwise.v1.planner_pb2_grpc import PlannerServiceStub
from tests.cases import batch, config, new
from tests.commands import SLOTWISE, eventually, slotwise


def test_flags_are_variables_and_tcp_works():
    variables = {"SLOTWISE_GRPC": "127.0.0.1:0", "SLOTWISE_HTTP": "127.0.0.1:0", "SLOTWISE_MAX_WORKERS": "1"}
    with subprocess.Popen(
        [*SLOTWISE, "serve"], env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            target = re.search(r"grpc=(\S+)", process.stdout.readline())[1]
            with connect(target, config(), fallback=False) as planner:
                assert batch(planner, new("a", 1, 0, 1, [3]))["slot_mapping"] == [[12]]
                with pytest.raises(UnavailableError, match="full: 1 workers"):
                    connect(target, config(), fallback=False)
                process.terminate()
                assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("command", ["serve", "plan", "replay"])
def test_every_flag_has_its_variable(command):
    text = slotwise(command, "--help", COLUMNS="200", NO_COLOR="1").stdout
    flags = set(re.findall(r"^\W{1,6}--([a-z-]+)", text, re.MULTILINE)) - {"help"}
    assert flags
    assert {f"SLOTWISE_{flag.upper().replace('-', '_')}" for flag in flags} == set(re.findall(r"SLOTWISE_\w+", text))


def test_the_default_addresses_are_on_this_host_only():
    text = slotwise("serve", "--help", COLUMNS="200", NO_COLOR="1").stdout
    assert re.findall(r"default: ([\d.]+):\d+", text) == ["127.0.0.1", "127.0.0.1"]


def test_it_is_healthy_at_once_but_ready_only_with_every_kernel_compiled(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    target, cache = f"unix://{tmp_path}/s", tmp_path / "cache"

    def status(path):
        try:
            return httpx.get(f"http://{address}{path}", trust_env=False, timeout=60).status_code
        except httpx.TransportError:
            return None

    command = [*SLOTWISE, "serve", "--grpc", target, "--http", address]
    with subprocess.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}) as process:
        try:
            eventually(lambda: status("/healthz") == 200)
            assert status("/readyz") == 503
            eventually(lambda: status("/readyz") == 200, 600)
            compiled = set(cache.rglob("*.nbc"))
            for settings in ({"profile": "cuda-v2"}, {"slot_dtype": "int32", "null_block": None, "async_spec": True}):
                with connect(target, config(**settings), fallback=False) as planner:
                    batch(planner, new("a", 1, 0, 1, [3]))
                    batch(planner, agreed={"num_tokens": 2, "graph_mode": "FULL"})
            assert compiled
            assert set(cache.rglob("*.nbc")) == compiled
        finally:
            process.kill()


def test_an_address_in_use_is_refused_and_its_owner_goes_on(sidecar):
    http_address = sidecar.url.removeprefix("http://")
    for grpc_address, http in [
        (sidecar.target, "127.0.0.1:0"),
        (http_address, "127.0.0.1:0"),
        ("127.0.0.1:0", http_address),
    ]:
        result = slotwise("serve", "--grpc", grpc_address, "--http", http)
        assert (result.returncode, "slotwise: cannot listen on" in result.stderr) == (1, True)
    with connect(sidecar.target, config(), fallback=False) as planner:
        assert planner.attached


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
def test_a_malformed_address_is_bad_input(flag):
    result = slotwise("serve", "--http", "127.0.0.1:0", flag, "9470")
    assert (result.returncode, result.stderr.startswith(f"slotwise: {flag}: '9470' is")) == (2, True)


def test_it_leaves_no_socket_behind(tmp_path):
    with local_sidecar("--grpc", f"unix://{tmp_path}/s"):
        assert (tmp_path / "s").is_socket()
    assert not (tmp_path / "s").exists()


def test_streams_that_never_open_do_not_starve_health():
    silence = queue.SimpleQueue()
    with local_sidecar("--max-workers", "1") as sidecar, grpc.insecure_channel(sidecar.target) as channel:
        streams = [PlannerServiceStub(channel).Attach(iter(silence.get, None)) for _ in range(20)]
        eventually(lambda: sum(stream.done() for stream in streams) == 19)
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert response.status == health_pb2.HealthCheckResponse.SERVING
    for _ in streams:
        silence.put(None)


def test_ctrl_c_during_the_first_compile_stops_it_before_it_is_ready(tmp_path):
    command = [*SLOTWISE, "serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, **pipes) as process:
        assert "loading kernels" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 130)
