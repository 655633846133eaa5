import functools
import os

import pytest

from tests.releases.names import RELEASES
from tests.releases.sources import Source, fetch


@pytest.fixture(scope="session")
def kernels():
    """Replaces the suite's fixture, since nothing here plans a step."""


@pytest.fixture(scope="session")
def source_of():
    if not os.environ.get("SLOTWISE_TEST_RELEASES"):
        pytest.skip("downloads vLLM's wheels: run `make test-engines`")
    return functools.cache(lambda release: Source(fetch(release)))


@pytest.fixture(params=os.environ.get("SLOTWISE_TRY_RELEASES", "").split() or RELEASES)
def release(request):
    """Each supported release. To try others: `make test-engines SLOTWISE_TRY_RELEASES="0.37.0 0.38.0"`."""
    return request.param
