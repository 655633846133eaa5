"""Counting without arrays gives what counting the plan gives."""

import pytest

from slotwise.client import Step
from slotwise.planner.counts import outline_of
from slotwise.planner.core import Pipeline
from slotwise.planner.settings.profiles import PROFILES
from slotwise.planner.requests.fixed_rows import FixedRows
from tests.streams import load_stream
from tests.transports.test_same_plans import config_for


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("name", ["preempt", "async_spec"])
def test_an_outline_is_the_plans(name, profile):
    recorded, steps = load_stream(name)
    config = config_for(profile, recorded)
    roster, planning, outlining = Roster(config), Pipeline(config), Pipeline(config)
    for fields in [{}, *(fields for fields, _ in steps)]:
        delta = roster.resolve(Step.from_dict(fields))
        expected, found = outline_of(planning.plan(delta), config), outlining.outline(delta)
        roster.commit(delta)
        assert (found.counts, found.num_swaps) == (expected.counts, expected.num_swaps)
        if config.pcp_size > 1:  # There a plan has only its rank's tokens of each request.
            assert [each[:5] for each in found.passes] == [each[:5] for each in expected.passes]
        else:
            assert (found.passes, found.rows()) == (expected.passes, expected.rows())
