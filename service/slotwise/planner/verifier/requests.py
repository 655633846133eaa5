"""What holds for a batch's requests in any layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.compare import equal, equal_array, require
from slotwise.planner.verifier.row import PHASES, Row

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.plan import Batch


def verify_requests(config: Config, rows: list[Row], batch: Batch) -> None:
    has_reason = batch.reason is not None
    require((batch.graph_mode == "NONE") == has_reason, "reason: must be given exactly when there is no graph")
    equal_array("step_indices", batch.step_indices, "int32", [row.listed_at for row in rows])
    equal("req_ids", batch.req_ids, [row.id for row in rows])
    require(batch.num_reqs == len(rows), "num_reqs: is not the number of requests in the batch")
    equal_array("discard_mask", batch.discard_mask, "bool", [row.discard for row in rows], rows)
    equal_array("phases", batch.phases, "uint8", [PHASES.index(row.phase) for row in rows], rows)
    fixed_rows = batch.idx_mapping.tolist()
    in_range = {row for row in fixed_rows if 0 <= row < config.max_tracked_requests}
    require(len(in_range) == len(fixed_rows) == len(rows), "idx_mapping: each request needs a fixed row of its own")


def written_slots(config: Config, group: int, rows: list[Row]) -> list[int]:
    """Each token's slot, request by request, or -1 if another rank stores it. No two write one slot on any rank."""
    kv_group, field = config.kv_groups[group], f"slot_mapping[{group}]"
    shards = config.pcp_size * config.dcp_size if kv_group.sharded else 1
    size, span = kv_group.block_size, kv_group.block_size * shards
    cells: list[int] = []  # Places in the blocks of all ranks together.
    written: list[int] = []  # The same, less the tokens that only run again over what the cache has.
    for row in rows:
        table = row.tables[group]
        if row.positions.stop > len(table) * span:
            raise VerificationError(f"request {row.id!r}: {field}: a position is past the block table")
        for block in table[row.positions.start // span : row.positions[-1] // span + 1]:
            if block == config.null_block or not 0 <= block < config.num_blocks:
                raise VerificationError(f"request {row.id!r}: {field}: block {block} may not be written")
        cells += [table[position // span] * span + position % span for position in row.positions]
        # With no history, any request may be one that has just arrived.
        floor = row.positions.start + config.prefix_replay_tokens if row.write_floor is None else row.write_floor
        written += cells[len(cells) - row.scheduled + max(floor - row.positions.start, 0) :]
    require(len(set(written)) == len(written), f"{field}: two tokens are written to one slot")
    if shards == 1:
        return cells
    stripe, rank = config.cp_interleave, config.pcp_rank * config.dcp_size + config.dcp_rank
    return [
        cell // span * size + cell % span // (stripe * shards) * stripe + cell % stripe
        if cell // stripe % shards == rank
        else -1
        for cell in cells
    ]


def stored_on(config: Config, rank: int, length: int) -> int:
    """Of a sequence's first `length` tokens, those that a rank stores."""
    stripe, shards = config.cp_interleave, config.pcp_size * config.dcp_size
    whole_stripes, rest = divmod(length, stripe)
    return len(range(rank, whole_stripes, shards)) * stripe + (rest if whole_stripes % shards == rank else 0)
