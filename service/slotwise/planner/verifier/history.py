"""Verifying a worker's plans in turn, against the verifier's own record of its requests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.rules import verify

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.plan import Plan


class Verifier:
    """Checks what `verify` does, and what takes history: the row order, the swaps and the fixed rows."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._requests: dict[str, dict[str, Any]] = {}
        self._fixed_rows: dict[str, int] = {}
        self._row_order: list[str] = []

    def check(self, step: Mapping[str, Any], plan: Plan) -> None:
        """Raise VerificationError unless `plan` is right for the next accepted step, given in its JSON form."""
        for req_id in step.get("finished") or ():
            self._requests.pop(req_id, None)
            self._fixed_rows.pop(req_id, None)
        listed = step.get("requests") or ()
        seated = self._seat(listed)
        requests = [self._whole(request) for request in listed]
        # Should the checks below fail, the next step is still judged from where the worker now stands.
        self._row_order = seated
        if sorted(plan.step_indices.tolist()) == list(range(len(seated))):
            self._row_order = list(plan.req_ids)

        verify(self._config, requests, plan)
        _verify_swaps(seated, plan)
        _verify_moves(self._config, seated, plan)
        self._verify_fixed_rows(plan)

    def _resume(self, tables: dict[str, list[list[int]]], fixed_rows: dict[str, int], row_order: list[str]) -> None:
        """Start in mid-stream, from the steps of a sidecar, which always carry their prompt and output counts."""
        self._requests = {req_id: {"block_ids": groups, "num_output_tokens": 0} for req_id, groups in tables.items()}
        self._fixed_rows, self._row_order = fixed_rows, row_order

    def _seat(self, listed: Sequence[Mapping[str, Any]]) -> list[str]:
        """The persistent batch before any swap: remove, add, condense."""
        staying = {request["id"] for request in listed if request.get("block_ids") is None} & set(self._row_order)
        arriving = [request["id"] for request in listed if request["id"] not in staying]
        arriving.sort(key=lambda req_id: req_id in self._requests)
        seats = list(self._row_order)
        holes = [seat for seat, req_id in enumerate(seats) if req_id not in staying]
        for req_id in arriving:
            if holes:
                seats[holes.pop(0)] = req_id
            else:
                seats.append(req_id)
        while holes:
            last = seats.pop()
            if holes[-1] == len(seats):
                holes.pop()
            else:
                seats[holes.pop(0)] = last
        return seats

    def _whole(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """The request as `verify` takes it."""
        given = {key: value for key, value in request.items() if value is not None}
        known = self._requests.setdefault(given["id"], {"num_output_tokens": 0})
        if "block_ids" in given:
            given["block_ids"] = [list(table) for table in given["block_ids"]]
            if given.get("num_prompt_tokens") not in (None, known.get("num_prompt_tokens")):
                known["num_output_tokens"] = 0
        for key in ("block_ids", "num_prompt_tokens", "num_output_tokens"):
            if key in given:
                known[key] = given[key]
        for group, appended in enumerate(given.get("new_block_ids", ())):
            known["block_ids"][group] += appended
        whole = given | known
        known["num_output_tokens"] = max(known["num_output_tokens"] - given.get("num_rejected_tokens", 0), 0)
        return whole

    def _verify_fixed_rows(self, plan: Plan) -> None:
        for batch in plan.batches:
            for req_id, row in zip(batch.req_ids, batch.idx_mapping.tolist(), strict=True):
                if req_id not in self._fixed_rows and row in self._fixed_rows.values():
                    raise VerificationError(f"request {req_id!r}: idx_mapping: fixed row {row} is another request's")
                if self._fixed_rows.setdefault(req_id, row) != row:
                    raise VerificationError(f"request {req_id!r}: idx_mapping: it has moved to fixed row {row}")


def _verify_swaps(seated: list[str], plan: Plan) -> None:
    rows = list(seated)
    for first, second in plan.swaps.tolist():
        rows[first], rows[second] = rows[second], rows[first]
    if rows != plan.req_ids:
        raise VerificationError("swaps: they do not lead from the persistent batch to req_ids")


def _verify_moves(config: Config, seated: list[str], plan: Plan) -> None:
    """A row that is in its region stays, and the rows that move into a region keep their order.

    Under decode_first they are swapped from both ends, which reverses it.
    """
    old_seats = {req_id: seat for seat, req_id in enumerate(seated)}
    start = 0
    for size in plan.region_sizes.tolist() if config.order != "none" else [len(seated)]:
        region = range(start, start + size)
        moved_from = [old_seats[plan.req_ids[row]] for row in region if plan.req_ids[row] != seated[row]]
        if moved_from != sorted(moved_from, reverse=config.order == "decode_first") or any(
            seat in region for seat in moved_from
        ):
            raise VerificationError(f"req_ids: rows from {start} on are not where the persistent batch has them")
        start += size
