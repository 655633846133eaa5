"""Count what was real and what was padding, from shapes alone."""

from collections.abc import Iterable

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.counts import DECODE, EXTEND, PREFILL, PaddedCounts
from slotwise.planner.delta import Columns
from slotwise.planner.kernel import kernel
from slotwise.planner.outline import PaddedPass
from slotwise.planner.settings import Settings
from slotwise.planner.stages.classify import context_len
from slotwise.planner.stages.graph import Shape
from slotwise.planner.window import first_visible_column

ByPhase = tuple[int, int, int]


@kernel
def count_blocks(step: Columns, settings: Settings, phases: UInt8s) -> ByPhase:
    """The KV blocks that attention reads in the flat layout, on each rank."""
    blocks = (0, 0, 0)
    for group, block_size in enumerate(settings.block_sizes):
        window, chunk_size = settings.sliding_windows[group], settings.chunk_sizes[group]
        for index in range(len(step.rows) if block_size else 0):
            context = context_len(step, index)
            last = (context + step.num_scheduled_tokens[index] - 1) // block_size
            first = first_visible_column(context, window, chunk_size, block_size)
            blocks = _add(blocks, phases[index], last - first + 1)
    return blocks


@kernel
def _add(totals: ByPhase, phase: int, count: int) -> ByPhase:
    decode, extend, prefill = totals
    return decode + count * (phase == DECODE), extend + count * (phase == EXTEND), prefill + count * (phase == PREFILL)


def count_padding(num_tokens: int, shape: Shape, own: Shape) -> tuple[int, int]:
    """By cause. `own` is the shape that the batch would have had without other ranks."""
    padding = shape.num_tokens_after_padding - num_tokens
    for_graph = min(own.num_tokens_after_padding - num_tokens, padding) if num_tokens else 0
    return for_graph, padding - for_graph


@kernel
def count_tokens(scheduled: Int32s, phases: UInt8s) -> ByPhase:
    tokens = (0, 0, 0)
    for index, count in enumerate(scheduled):
        tokens = _add(tokens, phases[index], count)
    return tokens


def count_passes(tokens: ByPhase, passes: Iterable[PaddedPass]) -> PaddedCounts:
    blocks, padding_blocks = [0, 0, 0], [0, 0, 0]
    query_length = prefill_pad_rows = decode_pad_rows = 0
    for each in passes:
        rows, query, width = each.shape
        if each.phase == "decode":
            phase, num_entries = DECODE, width
            decode_pad_rows += rows - each.num_tokens
        else:
            phase, num_entries = EXTEND if each.num_blocks else PREFILL, rows * width
            query_length += each.need[0] * query - each.num_tokens
            prefill_pad_rows += (rows - each.need[0]) * query
        blocks[phase] += each.num_blocks
        padding_blocks[phase] += num_entries - each.num_blocks
    return PaddedCounts(tokens, tuple(blocks), (query_length, prefill_pad_rows, decode_pad_rows), tuple(padding_blocks))
