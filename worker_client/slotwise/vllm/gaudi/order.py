"""A safe launch order without a plan, for the steps that the runner prepares itself.

The scheduler can give an arriving request a prefix hit on blocks that another request fills in the same step.
The runner launches prefills in row order and then the decodes, which may put that reader before the writer.
"""

from typing import Any

import numpy as np

from slotwise.vllm.adapter.gaudi_rows import GaudiRows
from slotwise.vllm.adapter.outputs import arrivals_with_context, by_request


def writers_and_readers(rows: GaudiRows, output: Any) -> list[tuple[str, str]]:
    if not (readers := arrivals_with_context(output)):
        return []
    req_ids, contexts, table, size = rows.req_ids, rows.contexts, rows.block_table, rows.block_size
    ends = np.add(contexts, [*map(by_request(output)[0].__getitem__, req_ids)])
    pairs = []
    for reader in map(req_ids.index, readers):
        # A prefix hit shares a block in the same column.
        columns, earlier = np.arange(-(-contexts[reader] // size)), np.flatnonzero(contexts < contexts[reader])
        is_written = (contexts[earlier, None] // size <= columns) & (columns * size < ends[earlier, None])
        is_shared = table[earlier, : len(columns)] == table[reader, : len(columns)]
        pairs += [(req_ids[writer], req_ids[reader]) for writer in earlier[(is_written & is_shared).any(1)]]
    return pairs


def make_safe(rows: GaudiRows, output: Any, phases: Any) -> Any:
    """The runner's phases as they are if no reader precedes its writer. Otherwise new ones, with the rows moved."""
    (decodes, prefills), scheduled = rows.decodes_and_prefills(phases), by_request(output)[0]
    turns = {req_id: turn for turn, req_id in enumerate(prefills)}
    pairs = [(writer, reader) for writer, reader in writers_and_readers(rows, output) if reader in turns]
    if all(turns.get(writer, len(turns)) < turns[reader] for writer, reader in pairs):
        return phases
    decodes = [*decodes]
    # A recurrent layer cannot start a prefill in mid-block. Its scheduler gives no hit on a state of this step.
    early = set() if rows.is_recurrent else {writer for writer, _ in pairs} - turns.keys()
    for writer in sorted(early):
        rows.fetch_last_sample(writer)
        decodes[decodes.index(writer)] = decodes[-1]
        decodes.pop()
    # The scheduler's own order is safe, since a hit is only on what it has scheduled before.
    prefills = [req_id for req_id in scheduled if req_id in turns or req_id in early]
    rows.arrange(decodes + prefills)
    return rows.phases(decodes, prefills, scheduled)
