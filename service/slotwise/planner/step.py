"""What a worker says before each forward pass."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotwise.planner.arrays import ABSENT, Int32s, host_list, int32s
from slotwise.planner.errors import StepError, brief, field_name
from slotwise.planner.limits import MAX_BATCHED_TOKENS, MAX_KV_GROUPS
from slotwise.planner.shape import GRAPH_MODES, GraphMode

# A list, a NumPy array or a CPU tensor, with one entry per request.
Column = Any

REQUIRED_KEYS = ("num_computed_tokens", "num_scheduled_tokens")
OPTIONAL_KEYS = (
    "num_prompt_tokens",
    "num_output_tokens",
    "num_draft_tokens",
    "num_rejected_tokens",
    "block_ids",
    "new_block_ids",
)
_REQUEST_KEYS = frozenset(("id", *REQUIRED_KEYS, *OPTIONAL_KEYS))


@dataclass(frozen=True)
class Agreed:
    """The padded size and graph mode on which data-parallel ranks settled."""

    num_tokens: int
    graph_mode: GraphMode

    def __post_init__(self) -> None:
        if type(self.num_tokens) is not int or not 1 <= self.num_tokens <= MAX_BATCHED_TOKENS:
            problem = f"must be an int from 1 to {MAX_BATCHED_TOKENS}, not {brief(self.num_tokens)}"
            raise StepError(problem, "agreed.num_tokens")
        if self.graph_mode not in GRAPH_MODES:
            raise StepError(f"{brief(self.graph_mode)} is not one of {', '.join(GRAPH_MODES)}", "agreed.graph_mode")


# What a step does to the block tables. A plain tuple, which is several times quicker to make than a named one.
BlockChanges = tuple[
    dict[int, int],  # By index, the requests that bring a whole table, each with its prompt length or ABSENT.
    dict[int, int],  # By number of lists, the first request that has that many. Each needs one for every KV group.
    Any,  # A buffer of int32, [num_reqs, lists]: how many new ids each list has.
    Any,  # A buffer of int32: those ids, end to end.
]


class Step:
    """One scheduler step, as columns in the scheduler's order.

    An optional column may be left out, or hold None for the requests to which it does not apply.
    An entry of `block_ids` (the whole table) or `new_block_ids` (to append) has one list per KV group.
    `block_copies` are pairs of a source and a destination block, which the worker copies before the forward pass.
    """

    def __init__(
        self,
        req_ids: Collection[str] = (),
        num_computed_tokens: Column = (),
        num_scheduled_tokens: Column = (),
        *,
        num_prompt_tokens: Column | None = None,
        num_output_tokens: Column | None = None,
        num_draft_tokens: Column | None = None,
        num_rejected_tokens: Column | None = None,
        block_ids: Column | None = None,
        new_block_ids: Column | None = None,
        finished: Collection[str] = (),
        block_copies: Column = (),
        agreed: Agreed | None = None,
    ) -> None:
        self.req_ids: Sequence[str] = _ids(req_ids, "id")
        self.finished = _ids(list(finished) if isinstance(finished, (set, frozenset)) else finished, "finished")
        if agreed is not None and not isinstance(agreed, Agreed):
            raise StepError(f"must be an Agreed, not {brief(agreed)}", "agreed")
        self.agreed = agreed
        computed = self._counts_of(num_computed_tokens, "num_computed_tokens")
        scheduled = self._counts_of(num_scheduled_tokens, "num_scheduled_tokens")
        prompts = self._optional_counts(num_prompt_tokens, "num_prompt_tokens")
        outputs = self._optional_counts(num_output_tokens, "num_output_tokens")
        drafts = self._optional_counts(num_draft_tokens, "num_draft_tokens")
        rejected = self._optional_counts(num_rejected_tokens, "num_rejected_tokens")
        self._counts = np.concatenate((prompts, outputs, computed, scheduled, drafts, rejected)).tobytes()
        self._block_changes = self._blocks(block_ids, new_block_ids, prompts)
        self._block_copies: Sequence[Any] = _copies(block_copies)

    @classmethod
    def _from_packed(
        cls,
        req_ids: Sequence[str],
        finished: tuple[str, ...],
        counts: bytes,
        block_changes: BlockChanges,
        block_copies: Sequence[Any] = (),
    ) -> "Step":
        """For a scheduler's own output, which needs only the planner's checks.

        `counts` has the prompt, output, computed, scheduled, draft and rejected counts as int32 columns, end to end.
        """
        step = object.__new__(cls)
        step.req_ids, step.finished, step.agreed = req_ids, finished, None
        step._counts, step._block_changes = counts, block_changes
        step._block_copies = block_copies and _copies(block_copies)
        return step

    @classmethod
    def from_dict(cls, step: object) -> "Step":
        """Read the JSON form: one line of a recording. The key `ran` has no bearing on a plan."""
        step = _object(
            step, frozenset(("requests", "finished", "block_copies", "agreed", "ran", "times", "warm_up")), "step"
        )
        requests = host_list(_or_empty(step.get("requests")), "requests")
        for position, request in enumerate(requests):
            if not isinstance(request, dict) or not request.keys() <= _REQUEST_KEYS:
                _object(request, _REQUEST_KEYS, f"requests[{position}]")
        keys = set(REQUIRED_KEYS).union(*requests) - {"id"}
        agreed = step.get("agreed")
        if agreed is not None:
            agreed = _object(agreed, frozenset(("num_tokens", "graph_mode")), "agreed")
            agreed = Agreed(agreed.get("num_tokens"), agreed.get("graph_mode"))
        return cls(
            [request.get("id") for request in requests],
            **{key: [request.get(key) for request in requests] for key in keys},
            finished=_or_empty(step.get("finished")),
            block_copies=_or_empty(step.get("block_copies")),
            agreed=agreed,
        )

    def _contents(self) -> tuple[Any, ...]:
        """Equal for steps that say the same, and safe from later changes to this one."""
        arrivals, _, num_new_blocks, block_ids = self._block_changes
        blocks = dict(arrivals), bytes(num_new_blocks), bytes(block_ids), np.array(self._block_copies).tolist()
        return tuple(self.req_ids), set(self.finished), self.agreed, bytes(self._counts), *blocks

    def _column(self, column: Column, field: str) -> Sequence[Any]:
        values = host_list(column, field)
        if len(values) != len(self.req_ids):
            raise StepError(f"has {len(values)} entries for {len(self.req_ids)} requests", field)
        return values

    def _counts_of(self, column: Column, field: str, optional: bool = False) -> Int32s:
        return int32s(self._column(column, field), lambda index: (field, self.req_ids[index]), optional)

    def _optional_counts(self, column: Column | None, field: str) -> Int32s:
        if column is None:
            return np.full(len(self.req_ids), ABSENT, np.int32)
        return self._counts_of(column, field, optional=True)

    def _entries(self, column: Column | None, field: str) -> dict[int, Any]:
        values = () if column is None else self._column(column, field)
        return {index: value for index, value in enumerate(values) if value is not None}

    def _blocks(self, block_ids: Column | None, new_block_ids: Column | None, prompts: Int32s) -> BlockChanges:
        replaced, appended = self._entries(block_ids, "block_ids"), self._entries(new_block_ids, "new_block_ids")
        lengths: dict[int, list[int]] = {}
        ids: list[Any] = []
        owners: list[tuple[str, str]] = []
        for index, groups in sorted((appended | replaced).items()):
            owner = field, req_id = "block_ids" if index in replaced else "new_block_ids", self.req_ids[index]
            if index in replaced and index in appended:
                raise StepError("cannot be given together with block_ids", "new_block_ids", req_id)
            lists = host_list(groups, field, req_id)
            if any(isinstance(group, int) for group in lists):
                raise StepError("must hold one list per KV group, such as [[3, 7]]", field, req_id)
            if lists or index in replaced:
                lengths[index] = []
            for group in lists:
                group_ids = host_list(group, field, req_id)
                lengths[index].append(len(group_ids))
                ids += group_ids
                owners += [owner] * len(group_ids)

        first_with = {len(counts): index for index, counts in reversed(lengths.items())}
        counts = np.zeros((len(self.req_ids), min(min(first_with, default=0), MAX_KV_GROUPS)), np.int32)
        for index, its_lengths in lengths.items():
            counts[index] = its_lengths[: counts.shape[1]]
        arrivals = {index: int(prompts[index]) for index in replaced}
        return arrivals, first_with, counts, int32s(ids, owners.__getitem__)


def _copies(values: Any) -> list[list[int]]:
    pairs = [host_list(pair, "block_copies") for pair in host_list(values, "block_copies")]
    if any(len(pair) != 2 for pair in pairs):
        raise StepError("must hold pairs of a source and a destination block, such as [[3, 7]]", "block_copies")
    blocks: Any = int32s([block for pair in pairs for block in pair], lambda _: ("block_copies", None))
    checked: list[list[int]] = blocks.reshape(-1, 2).tolist()
    return checked


def _ids(values: object, field: str) -> tuple[str, ...]:
    ids = tuple(host_list(values, field))
    try:
        "".join(ids)  # The quickest test that all are strings.
    except TypeError:
        position = next(index for index, value in enumerate(ids) if not isinstance(value, str))
        raise StepError(f"must be a string, but entry {position} has {brief(ids[position])}", field) from None
    return ids


def _object(value: object, keys: frozenset[str], field: str) -> Any:
    if not isinstance(value, Mapping):
        raise StepError(f"must be an object, not {brief(value)}", field)
    for key in value:
        if key not in keys:
            req_id = value.get("id")
            problem = f"unknown key; the keys are {', '.join(sorted(keys))}"
            raise StepError(problem, field_name(key), req_id if isinstance(req_id, str) else None)
    return value


def _or_empty(value: Any) -> Any:
    return () if value is None else value
