"""An engine with several passes in a step must launch the writer of a shared block before its reader."""

from collections.abc import Sequence

import numpy as np

from slotwise.planner.errors import brief
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import RequestState
from slotwise.server.sampled_arrays import EngineFault


def early_readers(delta: Delta, state: RequestState, prefills: Sequence[Sequence[str]]) -> list[EngineFault]:
    """`prefills` has each prefill pass's requests, in launch order, and the decodes run last. The step is taken in."""
    ids, rows, contexts = delta.req_ids, delta.rows, delta.num_computed_tokens
    launched = {req_id: turn for turn, req_ids in enumerate(prefills) for req_id in req_ids}
    turns = np.array([launched.get(req_id, len(prefills)) for req_id in ids])
    tables, span = state.arrays.block_ids[0], state.config.tokens_per_block[0]
    # A prefix hit shares a block in the same column, and whoever fills that block has it among the columns it writes.
    firsts, ends = contexts // span, -(-(contexts + delta.num_scheduled_tokens) // span)
    faults = []
    for reader in np.flatnonzero((turns < len(prefills)) & (firsts > 0)).tolist():
        for writer in np.flatnonzero((turns > turns[reader]) & (firsts < firsts[reader])).tolist():
            columns = slice(firsts[writer], min(ends[writer], firsts[reader]))
            written = tables[rows[writer], columns]
            if len(shared := written[written == tables[rows[reader], columns]]):
                problem = f"it is launched before request {brief(ids[writer])} writes block {shared[0]} of its context"
                faults.append(EngineFault("launch_order", ids[reader], delta.number, problem))
                break
    return faults
