"""Every array that a driven runner launches, beside the stock runner's, over the recorded streams."""

import pytest

from tests.gaudi_host.programs import needs_gaudi, run
from tests.gaudi_host.seam_cases import CASES, is_available

pytestmark = needs_gaudi


@pytest.mark.parametrize("case", CASES)
def test_the_arrays_differ_only_by_the_listed_departures(case):
    if not is_available(case):
        pytest.skip("its stream is not beside the repository")
    found, _ = run("compare", case)
    assert [name for name in found["differences"] if not name.startswith("departure: ")] == []
    assert found["passes"] > 500
    assert bool(found["moved_blocks"]) == case.startswith("contiguous")
