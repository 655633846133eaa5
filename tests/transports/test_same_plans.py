"""Every transport, blocking or not, gives the bytes of the pipeline's own plan."""

from contextlib import ExitStack

import pytest

from slotwise.client import Config, Step, connect
from slotwise.planner.core import Pipeline
from slotwise.planner.settings.profiles import PROFILES
from tests.streams import STREAMS, load_stream, stream_path

LIMITS = "num_blocks", "max_num_seqs", "max_num_batched_tokens", "max_model_len", "num_spec_tokens", "async_spec"


def config_for(profile, recorded):
    settings = {name: getattr(recorded, name) for name in LIMITS} | {"profile": profile}
    groups = [group.model_dump() for group in recorded.kv_groups]
    if profile == "ascend":
        settings |= {"pcp_size": 2, "pcp_rank": 1, "mla": True}
        groups = [group | {"sharded": False} for group in groups]  # The recorded tables are for one rank.
    if profile == "ascend-310p":
        groups = [group | {"kernel_block_size": group["block_size"] // 2} for group in groups]
    return Config(**settings, kv_groups=groups)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("name", STREAMS)
def test_all_streams_and_profiles(sidecar, name, profile):
    if not stream_path(name):
        pytest.skip("the large streams are kept in ../shared")
    recorded, steps = load_stream(name)
    config = (
        config_for(profile, recorded) if (name, profile) != ("hybrid", "gaudi") else first_group_only(recorded, steps)
    )
    pipeline = Pipeline(config)
    with ExitStack() as stack:
        planners = [
            stack.enter_context(connect(sidecar.target, config, transport=each, fallback=False))
            for each in ("shm", "grpc")
        ]
        planners.append(connect("embedded", config))
        assert [planner.transport for planner in planners] == ["shm", "grpc", "embedded"]
        for number, (fields, _) in enumerate(steps):
            step = Step.from_dict(fields)
            expected = bytes(pipeline.plan(pipeline.resolve(step)))
            plans = [planner.plan(step) if number % 3 else planner.submit(step).result() for planner in planners]
            assert [bytes(plan) for plan in plans] == [expected] * 3


def first_group_only(recorded, steps):
    """The padded layout takes one group of full attention."""
    kept = next(index for index, group in enumerate(recorded.kv_groups) if not group.sliding_window)
    for request in (request for fields, _ in steps for request in fields["requests"]):
        request |= {key: [request[key][kept]] for key in ("block_ids", "new_block_ids") if key in request}
    return config_for("gaudi", recorded.model_copy(update={"kv_groups": (recorded.kv_groups[kept],)}))
