import httpx
import pytest
from hypothesis import settings

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.server.shared_memory import compile_doorbell
from slotwise.wire.warm_up import warm_up

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def kernels():
    """Compiled once here, so that every sidecar finds them in the cache."""
    warm_up()
    compile_doorbell()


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
