from pathlib import Path

import httpx
import pytest
from hypothesis import settings

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.client import patience
from slotwise.server.kernels import load_kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# What `make test-quick` leaves out: files and folders that start many processes, load a model, or search at length.
SLOW = [
    "analysis/test_commands.py",
    "ascend/test_attention.py",
    "ascend/test_service.py",
    "benchmarks",
    "deploy",
    "engine",
    "faults",
    "guard/test_second_opinion.py",
    "observe/test_streams.py",
    "observe/test_unobserved.py",
    "padded/test_random_workloads.py",
    "padded/test_service.py",
    "paged/test_command.py",
    "paged/test_real_model.py",
    "planner/test_state_machine.py",
    "service/test_access.py",
    "service/test_limits.py",
    "service/test_memory.py",
    "service/test_metrics.py",
    "service/test_record.py",
    "service/test_schema.py",
    "service/test_serve.py",
    "timing",
    "transports/test_fuzz.py",
    "transports/test_same_plans.py",
    "transports/test_shared_memory.py",
    "tuning/test_fitted_buckets.py",
    "views/test_browser.py",
    "views/test_live_page.py",
]


def pytest_collection_modifyitems(items):
    slow = [Path(__file__).parent / name for name in SLOW]
    if gone := [str(path) for path in slow if not path.exists()]:
        raise pytest.UsageError(f"SLOW in tests/conftest.py names what does not exist: {', '.join(gone)}")
    for item in items:
        if any(map(item.path.is_relative_to, slow)):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def kernels():
    """Compiled once here, so that every sidecar finds them in the cache."""
    load_kernels()


@pytest.fixture(autouse=True)
def patient_workers(monkeypatch):
    """Workers wait for all of `timeout_s`, so that who makes a plan does not depend on the machine's load."""
    monkeypatch.setattr(patience, "_LONGEST_WAIT_S", float("inf"))
    monkeypatch.setattr(patience.Patience, "is_spent", lambda _: False)
    monkeypatch.setattr("slotwise.client.sidecar._CONNECTING_S", 60)


@pytest.fixture(scope="session")
def sidecar():
    """A real sidecar that tests share. Tests that read totals start their own."""
    with local_sidecar() as running:
        yield running


@pytest.fixture
def http(sidecar):
    with httpx.Client(base_url=sidecar.url, trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture(scope="session")
def tcp_sidecar():
    """Over TCP a worker gets no shared memory."""
    with local_sidecar("--grpc", "127.0.0.1:0") as running:
        yield running


@pytest.fixture(params=["embedded", "grpc", "shm"])
def target(request):
    if request.param == "embedded":
        return "embedded"
    return request.getfixturevalue("sidecar" if request.param == "shm" else "tcp_sidecar").target
