"""What holds for a batch's requests in any layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.compare import equal, equal_array, require
from slotwise.planner.verifier.row import PHASES, Row

if TYPE_CHECKING:
    from slotwise.planner.batch import Batch
    from slotwise.planner.config import Config


def verify_requests(config: Config, rows: list[Row], batch: Batch) -> None:
    require(batch.num_tokens == sum(row.scheduled for row in rows), "num_tokens: is not the number scheduled")
    has_reason = batch.reason is not None
    require((batch.graph_mode == "NONE") == has_reason, "reason: must be given exactly when there is no graph")
    equal_array("step_indices", batch.step_indices, "int32", [row.listed_at for row in rows])
    equal("req_ids", batch.req_ids, [row.id for row in rows])
    equal_array("discard_mask", batch.discard_mask, "bool", [row.discard for row in rows], rows)
    equal_array("phases", batch.phases, "uint8", [PHASES.index(row.phase) for row in rows], rows)
    fixed_rows = batch.idx_mapping.tolist()
    in_range = {row for row in fixed_rows if 0 <= row < config.max_tracked_requests}
    require(len(in_range) == len(fixed_rows) == len(rows), "idx_mapping: each request needs a fixed row of its own")


def written_slots(config: Config, group: int, rows: list[Row]) -> list[int]:
    """Each token's slot, request by request. No two are the same."""
    field, size = f"slot_mapping[{group}]", config.kv_groups[group].block_size
    slots: list[int] = []
    for row in rows:
        table = row.tables[group]
        if row.positions.stop > len(table) * size:
            raise VerificationError(f"request {row.id!r}: {field}: a position is past the block table")
        for block in table[row.positions.start // size : row.positions[-1] // size + 1]:
            if block == config.null_block or not 0 <= block < config.num_blocks:
                raise VerificationError(f"request {row.id!r}: {field}: block {block} may not be written")
        slots += [table[position // size] * size + position % size for position in row.positions]
    require(len(set(slots)) == len(slots), f"{field}: two tokens are written to one slot")
    return slots
