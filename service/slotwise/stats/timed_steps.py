"""A step as the cost model sees it, and the steps that still wait for their time."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, StrictInt

from slotwise.planner.counts import DECODE, StepStats
from slotwise.planner.layouts.interface import Layout
from slotwise.planner.shape import GRAPH_MODES, BatchPhase

FAMILIES: tuple[BatchPhase | None, ...] = None, "prefill", "decode"  # A pass's phase. The first may hold both.
MIXED, PROMPT, DECODES = range(len(FAMILIES))
MAX_PASSES = 8  # A step with more is timed, but says too little about any one of them to be kept.
MAX_STEP_US = 600 * 10**6
MAX_WAITING = 2048
_MAX_SHAPES = 4096

Count = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Result = Literal["timed", "host_only", "rejected", "unmatched"]


class Work(NamedTuple):
    """One pass. A pair is a prompt's token and a key that it attends to."""

    family: Annotated[Count, Field(lt=len(FAMILIES))]
    graph_mode: Annotated[Count, Field(lt=len(GRAPH_MODES))]
    num_reqs: Count
    real_tokens: Count
    real_blocks: Count  # That decodes read, or a prefill pass's context.
    real_pairs: Count
    tokens: Count  # These three take in the padding.
    blocks: Count
    pairs: Count


class Untimed(NamedTuple):
    passes: tuple[Work, ...]  # Empty above MAX_PASSES.
    padding_tokens: tuple[int, ...]  # In the order of the layout's causes.
    is_first_run: bool  # Of one of its shapes, which may then have been compiled or loaded.


class Waiting:
    """One worker's latest steps, by their numbers."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._block_size = layout, layout.config.capacity.block_size
        self._steps: dict[int, tuple[StepStats, bool]] = {}
        self._shapes_run: set[object] = set()

    def add(self, number: int, stats: StepStats) -> None:
        is_first_run = False
        for each in stats.passes:
            # Passes without a graph come in every size, so they count by their power of two.
            shape = each.graph_mode, each.shape if each.phase or not each.reason else each.shape[1].bit_length()
            if shape not in self._shapes_run and len(self._shapes_run) < _MAX_SHAPES:
                self._shapes_run.add(shape)
                is_first_run = True
        if stats.passes:  # Its `rows` would keep the plan alive.
            passes = stats.passes if len(stats.passes) <= MAX_PASSES else ()
            self._steps[number] = StepStats(stats.counts, passes, 0, list), is_first_run
            if len(self._steps) > MAX_WAITING:
                del self._steps[next(iter(self._steps))]

    def take(self, number: int) -> Untimed | None:
        """None if the step is too old, ran no pass, or has had its time."""
        if (found := self._steps.pop(number, None)) is None:
            return None
        (counts, passes, _, _), works = found[0], []
        for each in passes:
            mode, (rows, query, blocks), num_tokens = GRAPH_MODES.index(each.graph_mode), each.shape, each.num_tokens
            if each.phase == "decode":
                work = DECODES, mode, each.num_reqs, num_tokens, each.num_blocks, 0, rows, blocks, 0
            elif each.phase == "prefill":
                real = num_tokens * (each.num_blocks * self._block_size + num_tokens) // each.num_reqs
                pairs = rows * query * (blocks * self._block_size + query)
                work = (
                    PROMPT,
                    mode,
                    each.num_reqs,
                    num_tokens,
                    each.num_blocks,
                    real,
                    rows * query,
                    rows * blocks,
                    pairs,
                )
            else:
                read, decoded = counts.kv_blocks[DECODE], counts.tokens[DECODE]
                num_prompts = max(each.num_reqs - decoded // self._layout.config.decode_query_len, 1)
                keys = (sum(counts.kv_blocks) - read) * self._block_size // num_prompts
                pairs = (sum(counts.tokens) - decoded) * max(keys, 1)
                work = MIXED, mode, each.num_reqs, num_tokens, read, pairs, query, read, pairs
            works.append(Work._make(work))
        return Untimed(tuple(works), counts.padding_tokens, found[1])


def result_of(step: Untimed | None, device_us: int | None, host_us: int | None) -> Result:
    if step is None:
        return "unmatched"
    if device_us is None:
        return "host_only" if is_plausible(host_us) else "rejected"
    return "timed" if is_plausible(device_us) else "rejected"


def is_plausible(microseconds: int | None) -> bool:
    return microseconds is not None and 0 < microseconds <= MAX_STEP_US
