"""Observed steps on the wire. The engine only copies its scheduler's counts; the sidecar finds the fixed rows."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, StrictBool, StrictInt, StrictStr, TypeAdapter, ValidationError

from slotwise.planner.arrays import ABSENT, Int32Grid, Int32s
from slotwise.planner.config import Config
from slotwise.planner.errors import WireError, first_problem
from slotwise.planner.limits import MAX_BLOCK_COPIES, MAX_KV_GROUPS, MAX_NUM_SEQS
from slotwise.planner.settings.schema import Natural, Positive
from slotwise.planner.step import Step
from slotwise.wire import MAX_OBSERVED_STEPS
from slotwise.wire.times import Times, WarmUpCost

Naturals = Annotated[list[Natural], Field(max_length=MAX_NUM_SEQS * MAX_KV_GROUPS, fail_fast=True)]
Ids = Annotated[list[StrictStr], Field(fail_fast=True)]

MAX_SAMPLE_INT32S = 2**17  # For all passes of one step.
MAX_SAMPLES_IN_FLIGHT = 4  # Sampled steps whose arrays have yet to be sent.
# What a table's row lists: blocks up to the last token, those of the context alone, or the former in any order.
Listing = Literal["sequence", "context", "unordered"]


class SampledGroup(NamedTuple):
    """Its int32s are the slots, real tokens first, and then some rows of the table."""

    kv_group: Natural
    kernel_block_size: Positive  # The tokens that one entry of the table stands for.
    num_slots: Natural
    first_row: Natural
    num_rows: Natural
    num_columns: Natural


class Sample(NamedTuple):
    """One pass's own arrays. Its int32s are `query_start_loc`, the positions, and then those of each group."""

    number: Annotated[StrictInt, Field(ge=0, lt=2**62)]  # The step's, which may be an earlier one.
    req_ids: Ids
    num_positions: Natural  # 0 if they are not known.
    max_drafts_in_flight: Natural  # By this much a request may start below its computed count.
    listing: Listing
    groups: Annotated[list[SampledGroup], Field(max_length=MAX_KV_GROUPS, fail_fast=True)]


class GroupValues(NamedTuple):
    header: SampledGroup
    slots: Int32s
    table: Int32Grid


class SampleValues(NamedTuple):
    query_start_loc: Int32s
    positions: Int32s
    groups: list[GroupValues]


class Note(NamedTuple):
    """All of a step but its int32s: the output, computed and scheduled counts, the new block ids, and the samples'."""

    number: Annotated[StrictInt, Field(ge=0, lt=2**62)]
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
    # A sender may leave out the rest.
    times: Times = ()  # Of this step or earlier ones.
    block_copies: Annotated[Sequence[tuple[Natural, Natural]], Field(max_length=MAX_BLOCK_COPIES)] = ()
    prefills: Annotated[Sequence[Ids], Field(max_length=MAX_NUM_SEQS)] = ()  # Each pass's requests, in launch order.
    is_sampled: StrictBool = False  # This note or a later one has the step's samples.
    samples: Annotated[Sequence[Sample], Field(max_length=MAX_NUM_SEQS + 1)] = ()
    is_planned: StrictBool = False  # The runner is also driven, and ran this step from a plan's arrays.
    warm_up: WarmUpCost | None = None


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


def read_sample(sample: Sample, int32s: Int32s, config: Config) -> tuple[SampleValues, Int32s]:
    """Its arrays, and the int32s that follow them."""
    sizes = [len(sample.req_ids) + 1, sample.num_positions]
    for group in sample.groups:
        if (
            group.kv_group >= len(config.kv_groups)
            or not is_comparable(config, group.kv_group)
            or config.kv_groups[group.kv_group].block_size % group.kernel_block_size
            or group.first_row + group.num_rows > len(sample.req_ids)
        ):
            raise WireError(f"a sample of step {sample.number} does not fit KV group {group.kv_group}", "notes_json")
        sizes += group.num_slots, group.num_rows * group.num_columns
    if sum(sizes) > min(len(int32s), MAX_SAMPLE_INT32S):
        raise WireError(f"a sample of step {sample.number} is cut short, or is too large", "int32s")
    starts, positions, *parts, rest = np.split(int32s, np.cumsum(sizes))
    groups = [
        GroupValues(group, slots, table.reshape(group.num_rows, group.num_columns))
        for group, slots, table in zip(sample.groups, parts[::2], parts[1::2], strict=True)
    ]
    return SampleValues(starts, positions, groups), rest


def is_comparable(config: Config, kv_group: int) -> bool:
    """Whether every runner gives a token of this KV group the slot that follows from its table and position alone."""
    group = config.kv_groups[kv_group]
    return group.guarded and not group.recurrent and config.tokens_per_block[kv_group] == group.block_size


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
        step = Step._from_packed(self._listed, tuple(note.finished), counts.tobytes(), blocks, note.block_copies)
        return step, int32s[end:]
