"""Short ways to write a case. Blocks hold 4 tokens unless a test says otherwise."""

import copy

from slotwise.client import Config, Step, connect


def config(**settings):
    defaults = {"num_blocks": 64, "kv_groups": [{"block_size": 4}], "max_num_seqs": 8, "max_model_len": 128}
    return Config(**(defaults | settings))


def embedded(**settings):
    return connect("embedded", config(**settings))


def new(req_id, prompt, computed, scheduled, *tables, **counts):
    """A request that brings its whole tables."""
    return known(req_id, computed, scheduled, **counts) | {"num_prompt_tokens": prompt, "block_ids": list(tables)}


def known(req_id, computed, scheduled, *appended, **counts):
    """`counts` are named as in output=12, draft=2 and rejected=1."""
    request = {"id": req_id, "num_computed_tokens": computed, "num_scheduled_tokens": scheduled}
    request |= {f"num_{name}_tokens": count for name, count in counts.items()}
    return request | ({"new_block_ids": list(appended)} if appended else {})


def step(*requests, **fields):
    return Step.from_dict({"requests": list(requests), **fields})


def batch(planner, *requests, **fields):
    """The JSON form of the step's one batch."""
    (only,) = planner.plan(step(*requests, **fields)).to_dict()["batches"]
    return only


def altered(view, **changes):
    """A copy of a plan or a batch in which some fields or arrays read otherwise. Its bytes stay as they were."""
    assert all(hasattr(view, name) for name in changes)
    other = copy.copy(view)
    # A subclass can also override properties, such as a padded batch's shape.
    other.__class__ = type(type(view).__name__, (type(view),), dict.fromkeys(changes))
    vars(other).update(changes)
    return other


def swapped(order, swaps):
    order = list(order)
    for first, second in swaps:
        order[first], order[second] = order[second], order[first]
    return order
