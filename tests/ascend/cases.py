"""Short ways to write an Ascend case. Every plan made here is verified."""

from itertools import product

from slotwise.client import Config, connect, verify
from tests.cases import config, step


def ascend(**settings):
    """Blocks hold 4 tokens on each rank, and there are no graphs."""
    return config(**({"profile": "ascend", "graph_mode": "NONE"} | settings))


def on_every_rank(settings):
    """The config of each CP rank, in order."""
    ranks = product(range(settings.pcp_size), range(settings.dcp_size))
    return [Config.from_dict(settings.to_dict() | {"pcp_rank": pcp, "dcp_rank": dcp}) for pcp, dcp in ranks]


def planned(settings, *requests, **fields):
    plan = connect("embedded", settings).plan(step(*requests, **fields))
    verify(settings, requests, plan)
    return plan


def only_batch(settings, *requests, **fields):
    (batch,) = planned(settings, *requests, **fields).batches
    return batch
