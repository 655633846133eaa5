"""Comparisons that name the request, the field and the entry at fault."""

from collections.abc import Sequence
from typing import Any

from slotwise.planner.errors import VerificationError
from slotwise.planner.verifier.row import Row


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise VerificationError(problem)


def equal_array(
    field: str, array: Any, dtype: str, expected: list[Any], rows: Sequence[Row] = (), lens: Sequence[int] = ()
) -> None:
    if array.dtype != dtype:
        raise VerificationError(f"{field}: has type {array.dtype}, not {dtype}")
    equal(field, array.tolist(), expected, rows, lens)


def equal(
    field: str, found: list[Any], expected: list[Any], rows: Sequence[Row] = (), lens: Sequence[int] = ()
) -> None:
    """Each of `rows` owns one entry, or as many as `lens` says."""
    if found == expected:
        return
    require(len(found) == len(expected), f"{field}: has {len(found)} entries, not {len(expected)}")
    index = next(index for index, value in enumerate(found) if value != expected[index])
    owners = [row.id for at, row in enumerate(rows) for _ in range(lens[at] if lens else 1)]
    request = f"request {owners[index]!r}: " if index < len(owners) else ""
    raise VerificationError(f"{request}{field}: entry {index} is {found[index]!r}, not {expected[index]!r}")
