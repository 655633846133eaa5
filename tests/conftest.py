import httpx
import pytest
from hypothesis import settings

from slotwise.analysis.local_sidecar import local_sidecar
from slotwise.planner.stateless import compile_kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def kernels():
    """Compiled once here, so that every sidecar finds them in the cache."""
    compile_kernels()


@pytest.fixture(scope="session")
def sidecar():
    """A real sidecar that tests share. Tests that read totals start their own."""
    with local_sidecar() as running:
        yield running


@pytest.fixture
def http(sidecar):
    with httpx.Client(base_url=sidecar.url, trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture(params=["embedded", "grpc"])
def target(request):
    return "embedded" if request.param == "embedded" else request.getfixturevalue("sidecar").target
