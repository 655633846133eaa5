"""After a restart of observing, a running request looks to the sidecar like one that arrives with a prefix hit."""

import struct

from slotwise.planner.config import Config
from slotwise.vllm.observe.reporter import Report


def with_own_copies(report: Report, config: Config) -> Report:
    """A hit that ends inside a block needs a copy. Copying the block onto itself says that it is filled already."""
    if config.prefix_match_unit is None:
        return report
    note, copies = report.note, [*report.note.block_copies]
    num_reqs = note.num_kept + len(note.added)
    contexts = struct.unpack_from(f"<{num_reqs}i", report.int32s, 4 * num_reqs)
    filled = {destination for _, destination in copies} | {config.null_block}
    for index, tables in report.brought_back.items():
        for table, span, group in zip(tables, config.tokens_per_block, config.kv_groups, strict=True):
            column, offset = divmod(contexts[index], span)
            if group.guarded and offset and column < len(table) and table[column] not in filled:
                copies.append((table[column], table[column]))
    return report._replace(note=note._replace(block_copies=copies))
