"""One real `vllm serve` for each step format of the installed release. A start is expensive, so tests share them."""

from importlib.util import find_spec

import pytest

from tests.benchmarks.peer.host import HAS_V1_RUNNER
from tests.engine.server import start_engine


@pytest.fixture(scope="session")
def vllm_cache(tmp_path_factory):
    """vLLM inspects a model's class in a process of its own, and keeps the result here for the next engine."""
    if not find_spec("vllm"):
        pytest.skip("needs vLLM: see tests/engine/install.sh")
    return tmp_path_factory.mktemp("vllm-cache")


@pytest.fixture(scope="session", params=["v1", "v2"] if HAS_V1_RUNNER else ["v2"])
def engine(request, vllm_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"engine-{request.param}")
    with start_engine(folder, vllm_cache, v2=request.param == "v2") as running:
        yield running
