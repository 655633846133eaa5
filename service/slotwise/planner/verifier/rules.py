"""The rules of every plan: the row order here, and the batches by their layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slotwise.planner.verifier.compare import equal, require
from slotwise.planner.verifier.flat import verify_flat
from slotwise.planner.verifier.padded import verify_padded
from slotwise.planner.verifier.row import PHASES, Row

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.plan import Plan


def verify(config: Config, requests: Sequence[Mapping[str, Any]], plan: Plan) -> None:
    """Raise VerificationError unless `plan` is right for `requests`.

    `requests` are the step's, in the order listed and in the JSON form, each with its prompt length and
    its whole `block_ids`.
    """
    listed = [Row(index, request) for index, request in enumerate(requests)]
    order = plan.step_indices.tolist()
    require(sorted(order) == list(range(len(listed))), "step_indices: a request is missing or appears twice")
    rows = [listed[index] for index in order]
    equal("req_ids", plan.req_ids, [row.id for row in rows])
    _verify_order(config, rows, plan)
    tokens = [sum(row.scheduled for row in rows if row.phase == phase) for phase in PHASES]
    batches: list[Any] = plan.batches
    is_padded = config.layout == "padded"
    require(all(hasattr(batch, "shape") == is_padded for batch in batches), f"batches: are not {config.layout}")
    (verify_padded if is_padded else verify_flat)(config, rows, batches, plan)
    equal("counts.tokens", list(plan.counts.tokens), tokens)


def _verify_order(config: Config, rows: list[Row], plan: Plan) -> None:
    keys = [_order_key(config, row) for row in rows]
    require(keys == sorted(keys), f"req_ids: the rows are not in {config.order} order")
    num_regions = {"three_region": 3, "four_region": 4, "decode_first": 2}.get(config.order, 0)
    equal("region_sizes", plan.region_sizes.tolist(), [keys.count((region,)) for region in range(num_regions)])
    for first, second in plan.swaps.tolist():
        require(0 <= first < len(rows) and 0 <= second < len(rows) and first != second, "swaps: a row is out of range")


def _order_key(config: Config, row: Row) -> tuple[int, ...]:
    short = row.scheduled <= config.decode_threshold
    if config.order == "three_region":
        return ([short, row.sent > 0, True].index(True),)
    if config.order == "four_region":
        return ([short and row.sent >= row.prompt, short and row.sent > 0, row.sent > 0, True].index(True),)
    if config.order == "decode_first":
        return (int(not row.fits_decode_pass),)
    if config.order == "sorted":
        return row.drafts == 0, row.scheduled != 1 + config.num_spec_tokens, row.scheduled, row.listed_at
    return ()
