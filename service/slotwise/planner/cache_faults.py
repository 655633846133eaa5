"""What the guard reports: a request that is about to run on KV blocks that do not hold its own tokens."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from slotwise.planner.errors import StepError, brief

FaultKind = Literal["overwritten", "own_context", "two_writers", "shared_state", "null_block", "missing_copy"]
FAULT_KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
OVERWRITTEN, OWN_CONTEXT, TWO_WRITERS, SHARED_STATE, NULL_BLOCK, MISSING_COPY = range(len(FAULT_KINDS))

_PROBLEMS = {
    "overwritten": "is overwritten by {writer} in step {write_step}",
    "own_context": "is overwritten by its own later tokens in step {write_step}",
    "two_writers": "is also written by {writer} in step {write_step}",
    "shared_state": "holds its recurrent state, but is written by {writer} in step {write_step}",
    "null_block": "is the null block, which holds nothing",
    "missing_copy": "should begin with its prefix hit, but step {write_step} copies nothing into it",
}


class CacheFault(NamedTuple):
    kind: FaultKind
    victim: str  # The request that would read the wrong contents.
    writer: str | None  # None for a block copy, and where nothing wrote.
    kv_group: int  # The victim's.
    block: int
    position: int  # The first of the victim's tokens that the block stands for.
    step: int  # The one in which the victim runs.
    write_step: int

    @property
    def problem(self) -> str:
        writer = "a block copy" if self.writer is None else f"request {brief(self.writer)}"
        what = _PROBLEMS[self.kind].format(writer=writer, write_step=self.write_step)
        return f"block {self.block} of KV group {self.kv_group}, at its position {self.position}, {what}"

    def __str__(self) -> str:
        return f"step {self.step}: request {brief(self.victim)}: {self.problem}"


class CacheFaultError(StepError):
    """A step would run on a corrupted KV cache. The message is that of the first of `faults`."""

    def __init__(self, faults: Sequence[CacheFault]) -> None:
        remedy = "finish this request, or send it again with a whole table"
        super().__init__(f"{faults[0].problem}; {remedy}", "block_ids", faults[0].victim)
        self.faults = tuple(faults)
        self.args = (self.faults,)  # So that it can be pickled.
