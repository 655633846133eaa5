"""Verifying a worker's plans in turn, against the verifier's own record of its requests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.ownership import Ownership
from slotwise.planner.verifier.row import Row
from slotwise.planner.verifier.rules import verify

if TYPE_CHECKING:
    from slotwise.planner.config import Config
    from slotwise.planner.plan import Plan

_KEPT_COUNTS = "num_prompt_tokens", "num_output_tokens"


class Verifier:
    """Checks what `verify` does, and what takes history: block ownership, the row order, swaps and fixed rows."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._requests: dict[str, dict[str, int]] = {}
        self._ownership = Ownership(config)
        self._fixed_rows: dict[str, int] = {}
        self._row_order: list[str] = []

    def check(self, step: Mapping[str, Any], plan: Plan) -> None:
        """Raise VerificationError unless `plan` is right for the next accepted step, given in its JSON form."""
        for req_id in step.get("finished") or ():
            self._requests.pop(req_id, None)
            self._fixed_rows.pop(req_id, None)
        listed = step.get("requests") or ()
        faults = self._ownership.take(step)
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
        if faults:
            raise VerificationError(str(faults[0]))

    def _resume(self, state: Mapping[str, Any]) -> None:
        """Start in mid-stream, before the first `check`, from a planner's state in its JSON form."""
        for request in state["requests"]:
            self._requests[request["id"]] = {key: request[key] for key in _KEPT_COUNTS}
            self._fixed_rows[request["id"]] = request["fixed_row"]
            self._ownership.resume(request)
        self._row_order = [req_id for req_id in state["row_order"] if req_id in self._requests]

    def _seat(self, listed: Sequence[Mapping[str, Any]]) -> list[str]:
        """The persistent batch before any swap: remove, add, condense."""
        # Under decode_first, as in vllm-gaudi, a request also keeps its seat when its table is replaced.
        replaced_stay = self._requests.keys() if self._config.order == "decode_first" else ()
        staying = {each["id"] for each in listed if each.get("block_ids") is None or each["id"] in replaced_stay}
        staying &= set(self._row_order)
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
        req_id = given["id"]
        known = self._requests.setdefault(req_id, {"num_output_tokens": 0})
        if "block_ids" in given and given.get("num_prompt_tokens") not in (None, known.get("num_prompt_tokens")):
            known["num_output_tokens"] = 0
        known |= {key: given[key] for key in _KEPT_COUNTS if key in given}
        blocks = {"block_ids": self._ownership.block_ids(req_id), "write_floor": self._ownership.write_floors[req_id]}
        whole = given | known | blocks

        row = Row(0, whole)
        num_sampled = 0 if row.discard else row.positions.stop - row.drafts + 1 - row.prompt
        num_kept = known["num_output_tokens"] - given.get("num_rejected_tokens", 0)
        known["num_output_tokens"] = max(num_kept, num_sampled, 0)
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
