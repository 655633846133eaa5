"""A plan's stats say what its arrays hold, whether the worker or the sidecar reads them."""

import pytest

from slotwise.client import Step
from slotwise.planner.core import Pipeline
from slotwise.planner.settings.profiles import PROFILES
from tests.streams import load_stream
from tests.transports.test_same_plans import config_for


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("name", ["preempt", "async_spec"])
def test_the_sidecars_stats_are_those_of_the_workers_plan(name, profile):
    recorded, steps = load_stream(name)
    config = config_for(profile, recorded)
    worker, sidecar = Pipeline(config), Pipeline(config)
    for fields in [{"requests": []}, *(fields for fields, _ in steps)]:
        delta = worker.resolve(Step.from_dict(fields))
        plan, sent = worker.plan(delta), bytearray(bytes(delta))
        stats = sidecar.result(sent, sidecar.run(sent)).stats()
        assert stats.counts == plan.counts
        assert stats.num_swaps == len(plan.swaps)
        requests = {request["id"]: request for request in fields["requests"]}
        for each, rows, batch in zip(stats.passes, stats.rows(), plan.batches, strict=True):
            assert (each.graph_mode, each.reason) == (batch.graph_mode, batch.reason)
            assert (each.num_reqs, each.num_tokens) == (len(batch.req_ids), batch.num_tokens)
            assert each.num_tokens_after_padding == batch.positions.size
            assert rows == [*map(row_of, map(requests.get, batch.req_ids), batch.to_dict()["phases"])]


def row_of(request, phase):
    context_len = request["num_computed_tokens"] - request.get("num_rejected_tokens", 0)
    return request["id"], phase, request["num_scheduled_tokens"], context_len
