"""Observed steps on the wire. The engine only copies its scheduler's counts; the sidecar finds the fixed rows."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, StrictInt, StrictStr, TypeAdapter, ValidationError

from slotwise.planner.arrays import ABSENT, Int32s
from slotwise.planner.errors import WireError, first_problem
from slotwise.planner.limits import MAX_KV_GROUPS, MAX_NUM_SEQS
from slotwise.planner.settings.schema import Natural
from slotwise.planner.step import Step
from slotwise.wire import MAX_OBSERVED_STEPS

Naturals = Annotated[list[Natural], Field(max_length=MAX_NUM_SEQS * MAX_KV_GROUPS, fail_fast=True)]
Ids = Annotated[list[StrictStr], Field(fail_fast=True)]


class Note(NamedTuple):
    """All of a step but its int32s: the output, computed and scheduled counts, then the new block ids."""

    number: Annotated[StrictInt, Field(ge=0)]
    finished: Ids
    # The requests listed are those of the last step, less `gone`, cut to `num_kept`, and then `added`.
    gone: Naturals
    num_kept: Natural
    added: Ids
    # These name requests by their places in that list.
    arrivals: Naturals  # They bring whole tables.
    num_prompt_tokens: Naturals  # Of each arrival.
    changed: Naturals  # They get blocks. Ascending.
    num_new_blocks: Naturals  # For each of those, by KV group.
    num_draft_tokens: Naturals | None
    executed: list[Any]  # The passes, as the layout's `executed_passes` takes them.


_NOTES: TypeAdapter[Any] = TypeAdapter(Annotated[list[Note], Field(max_length=MAX_OBSERVED_STEPS, fail_fast=True)])


def read_notes(notes: object) -> list[Note]:
    try:
        checked: list[Note] = _NOTES.validate_python(notes)
    except ValidationError as error:
        raise WireError(first_problem(error)[0], "notes_json") from None
    return checked


def read_int32s(data: bytes) -> Int32s:
    if len(data) % 4:
        raise WireError("is not a whole number of int32s", "int32s")
    return np.frombuffer(data, np.int32)


class StepFollower:
    """Follows one engine's steps from a restart. After an error it is of no further use."""

    def __init__(self, num_kv_groups: int) -> None:
        self._num_groups = num_kv_groups
        self._listed: list[str] = []

    def read(self, note: Note, int32s: Int32s) -> tuple[Step, Int32s]:
        """The step, and the int32s that follow its own."""
        gone = set(note.gone)
        kept = [req_id for index, req_id in enumerate(self._listed) if index not in gone] if gone else self._listed
        self._listed = kept[: note.num_kept] + note.added
        num_reqs, changed = len(self._listed), note.changed
        end = 3 * num_reqs + sum(note.num_new_blocks)
        if (
            note.num_kept > len(kept)
            or num_reqs > MAX_NUM_SEQS
            or max((*changed, *note.arrivals), default=-1) >= num_reqs
            or changed != sorted(set(changed))
            or (note.num_draft_tokens is not None and len(note.num_draft_tokens) != num_reqs)
            or len(note.num_prompt_tokens) != len(note.arrivals)
            or len(note.num_new_blocks) != len(changed) * self._num_groups
        ):
            raise WireError(f"step {note.number} does not agree with its list of requests", "notes_json")
        if end > len(int32s):
            raise WireError(f"ends within step {note.number}", "int32s")

        counts = np.full((6, num_reqs), ABSENT, np.int32)
        counts[1:4] = int32s[: 3 * num_reqs].reshape(3, num_reqs)
        counts[4] = note.num_draft_tokens or 0
        num_new_blocks = np.zeros((num_reqs, self._num_groups), np.int32)
        num_new_blocks[changed] = np.reshape(note.num_new_blocks, (-1, self._num_groups))
        arrivals = dict(sorted(zip(note.arrivals, note.num_prompt_tokens, strict=True)))
        blocks = arrivals, {self._num_groups: 0}, num_new_blocks, int32s[3 * num_reqs : end]
        return Step._from_packed(self._listed, tuple(note.finished), counts.tobytes(), blocks), int32s[end:]
