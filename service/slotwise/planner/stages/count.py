"""Count what was real and what was padding, from shapes alone."""

from slotwise.planner.kernel import kernel
from slotwise.planner.plan import DECODE, EXTEND, PREFILL
from slotwise.planner.settings import Settings
from slotwise.planner.stages.flat import FlatArrays
from slotwise.planner.stages.graph import Shape
from slotwise.planner.window import first_visible_column

ByPhase = tuple[int, int, int]


@kernel
def count_real(settings: Settings, batch: FlatArrays) -> tuple[ByPhase, ByPhase]:
    """Tokens, and the KV blocks that attention reads."""
    tokens = blocks = (0, 0, 0)
    for row, phase in enumerate(batch.phases):
        scheduled, seq_len = batch.query_start_loc[row + 1] - batch.query_start_loc[row], batch.seq_lens[row]
        tokens = _add(tokens, phase, scheduled)
        for group in range(len(settings.block_sizes)):
            block_size, window = settings.block_sizes[group], settings.sliding_windows[group]
            if block_size:
                first = first_visible_column(seq_len - scheduled, window, block_size)
                blocks = _add(blocks, phase, (seq_len - 1) // block_size - first + 1)
    return tokens, blocks


@kernel
def _add(totals: ByPhase, phase: int, count: int) -> ByPhase:
    decode, extend, prefill = totals
    return decode + count * (phase == DECODE), extend + count * (phase == EXTEND), prefill + count * (phase == PREFILL)


def count_padding(num_tokens: int, shape: Shape, own: Shape) -> tuple[int, int]:
    """By cause. `own` is the shape that the batch would have had without other ranks."""
    padding = shape.num_tokens_after_padding - num_tokens
    for_graph = min(own.num_tokens_after_padding - num_tokens, padding) if num_tokens else 0
    return for_graph, padding - for_graph
