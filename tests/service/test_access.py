"""Who can reach a sidecar: socket permissions, TLS and the HTTP token. Also how it logs."""

import json
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx
import pytest
import trustme
from fastapi.testclient import TestClient

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import ConfigError, UnavailableError, connect
from slotwise.server.address import is_loopback
from slotwise.server.connections import MAX_CONNECTIONS
from slotwise.server.http import make_app
from slotwise.server.options import Options
from slotwise.server.service import Service
from tests.cases import batch, config, new
from tests.commands import slotwise

CLOSED = "/debug", "/debug/workers", "/debug/shapes", "/openapi.json", "/v1/plan", "/metrics/", "/no-such-route"


def mode_of(sidecar):
    return stat.S_IMODE(Path(sidecar.target.removeprefix("unix://")).stat().st_mode)


def test_the_socket_is_for_its_user_and_group(sidecar):
    assert mode_of(sidecar) == 0o660


def test_a_token_a_socket_mode_and_json_logs():
    flags, token = ("--socket-mode", "600", "--log-format", "json"), "s3cret"
    with local_sidecar(*flags, SLOTWISE_HTTP_TOKEN=token + "\n") as sidecar:
        with httpx.Client(base_url=sidecar.url, trust_env=False, timeout=30) as http:
            assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
            for wrong in (b"", b"Bearer s3cre", b"Bearer \xff", b"Basic \xff!", b"Basic czNjcmV0", b"s3cret"):
                assert {http.get(path, headers={"Authorization": wrong}).status_code for path in CLOSED} == {401}
            assert http.get("/debug", headers={"Authorization": f"Bearer {token}"}).status_code == 200
            assert http.get("/debug/workers", auth=("anyone", token)).json() == {"workers": [], "unobserved": []}
        connect(sidecar.target, config(model='two\nlines"'), fallback=False).close()
        assert mode_of(sidecar) == 0o600
        sidecar.process.terminate()
        assert sidecar.process.wait(60) == 0
        text = sidecar.log.read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert {tuple(sorted(line)) for line in lines} == {("level", "message", "time")}
    assert ("draining after SIGTERM" in text, "attached" in text, token in text) == (True, True, False)


@pytest.mark.parametrize(
    ("host", "status"),
    [("LocalHost", 200), ("[::1]:80", 200), ("rebound.example:9471", 403), ("localhost.example", 403)],
)
def test_without_a_token_a_foreign_host_header_is_refused(http, host, status):
    statuses = [http.get(path, headers={"Host": host}).status_code for path in ("/debug/workers", "/metrics")]
    assert statuses == [status, 200]


def test_beyond_loopback_only_health_and_metrics_are_open_without_a_token():
    """In this process, since no test listens beyond loopback."""
    options = dict.fromkeys(Options.__annotations__) | {"max_workers": 1, "http_token": ""}
    http = TestClient(make_app(Service(Options(**options)), is_local=False))
    assert [http.get(path).status_code for path in ("/healthz", "/metrics")] == [200, 200]
    assert {http.request(method, path).status_code for path in CLOSED for method in ("GET", "POST")} == {403}
    hosts = "127.0.0.1", "127.8.0.1", "[::1]", "localhost", "0.0.0.0", "[::]", "10.0.0.1", "localhost.example"
    assert [*map(is_loopback, hosts)] == [True] * 4 + [False] * 4


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, ours, theirs = tmp_path_factory.mktemp("tls"), trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ca")
    for name, issuer in (("server", ours), ("worker", ours), ("stranger", theirs)):
        leaf = issuer.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def tls_flags(pems):
    return "--grpc", "127.0.0.1:0", "--tls-cert", str(pems / "server.crt"), "--tls-key", str(pems / "server.key")


def plans(sidecar, **arguments):
    try:
        with connect(sidecar.target, config(), fallback=False, **arguments) as planner:
            return batch(planner, new("a", 1, 0, 1, [1]))["slot_mapping"] == [[4]]
    except UnavailableError:
        return False


def test_tls_and_that_failed_handshakes_leave_the_log_json(pems):
    with local_sidecar(*tls_flags(pems), "--log-format", "json") as sidecar:
        assert not plans(sidecar, timeout_s=0.5)
        assert not plans(
            sidecar, timeout_s=0.5, credentials=grpc.ssl_channel_credentials((pems / "stranger.crt").read_bytes())
        )
        assert plans(sidecar, credentials=grpc.ssl_channel_credentials((pems / "ca").read_bytes()))
        assert all(json.loads(line)["message"] for line in sidecar.log.read_text().splitlines())


def test_a_failure_to_start_is_logged_as_json(tmp_path):
    result = slotwise("serve", "--grpc", f"unix://{tmp_path}/no/s", "--http", "127.0.0.1:0", "--log-format", "json")
    assert (result.returncode, json.loads(result.stderr)["message"][:16]) == (1, "cannot listen on")


def test_uncaught_exceptions_are_logged_as_json():
    code = """
import threading
from slotwise.server.logs import configure_logging
configure_logging("json")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start(), thread.join(), 1 / 0
"""
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stderr.splitlines()
    assert ["ZeroDivisionError" in json.loads(line)["exc_info"] for line in lines] == [True, True]


def test_client_certificates_by_variables(pems, monkeypatch):
    def present(name):
        monkeypatch.setenv("SLOTWISE_TLS_CERT", str(pems / f"{name}.crt"))
        monkeypatch.setenv("SLOTWISE_TLS_KEY", str(pems / f"{name}.key"))

    monkeypatch.setenv("SLOTWISE_TLS_CA", str(pems / "ca"))
    with local_sidecar(*tls_flags(pems), "--tls-client-ca", str(pems / "ca")) as sidecar:
        assert not plans(sidecar, timeout_s=0.5)
        present("stranger")
        assert not plans(sidecar, timeout_s=0.5)
        present("worker")
        assert plans(sidecar)


@pytest.mark.parametrize(("variable", "name"), [("CA", "absent"), ("KEY", "worker.key"), ("CA", "/dev/null")])
def test_a_workers_bad_tls_variable_is_named(pems, monkeypatch, variable, name):
    monkeypatch.setenv(f"SLOTWISE_TLS_{variable}", str(pems / name))
    with pytest.raises(ConfigError, match=f"SLOTWISE_TLS_{variable}"):
        connect("127.0.0.1:1", config())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--tls-cert server.crt", "--tls-key: is required"),
        ("--tls-cert server.crt --tls-key worker.key", "--tls-cert and --tls-key: cannot be used"),
        ("--tls-cert server.crt --tls-key server.key --tls-client-ca absent", "--tls-client-ca: cannot be used"),
        ("--socket-mode rw", "--socket-mode: 'rw' is not"),
    ],
)
def test_bad_flags_are_named(pems, monkeypatch, flags, said):
    monkeypatch.chdir(pems)
    result = slotwise("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", *flags.split())
    assert (result.returncode, said in result.stderr) == (2, True)


def test_idle_connections_do_not_fail_a_health_check(sidecar):
    with ExitStack() as idle:
        for index in range(MAX_CONNECTIONS + 300):
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(sidecar.url).port), 60))
            connection.sendall(b"GET /healthz HTTP/1.1\r\n" * (index % 2))
        assert httpx.get(f"{sidecar.url}/healthz", trust_env=False, timeout=60).status_code == 200
