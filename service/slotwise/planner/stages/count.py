"""Count what was real and what was padding, from shapes alone."""

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.config import Config
from slotwise.planner.kernel import kernel
from slotwise.planner.plan import DECODE, EXTEND, PREFILL, Counts, FlatBatch
from slotwise.planner.stages.classify import Load
from slotwise.planner.stages.graph import Shape

NOTHING = Counts((0, 0, 0), (0, 0, 0), (0, 0))


def count_flat(config: Config, load: Load, batch: FlatBatch, own: Shape) -> Counts:
    """`own` is the shape that the batch would have had without other ranks."""
    blocks = 0, 0, 0
    for group in config.kv_groups:
        if not group.recurrent:
            window = group.sliding_window or 0
            blocks = _add_blocks(*blocks, batch.phases, batch.query_start_loc, batch.seq_lens, group.block_size, window)

    padding = len(batch.positions) - load.num_tokens
    for_graph = min(own.num_tokens_after_padding - own.num_tokens, padding) if load.num_tokens else 0
    return Counts(load.tokens_by_phase, blocks, (for_graph, padding - for_graph))


@kernel
def _add_blocks(
    decode: int,
    extend: int,
    prefill: int,
    phases: UInt8s,
    query_start_loc: Int32s,
    seq_lens: Int32s,
    block_size: int,
    sliding_window: int,
) -> tuple[int, int, int]:
    """Add the blocks that one KV group's attention reads."""
    for row, phase in enumerate(phases):
        blocks = (seq_lens[row] + block_size - 1) // block_size
        if sliding_window:
            computed = seq_lens[row] - (query_start_loc[row + 1] - query_start_loc[row])
            blocks -= max(0, computed - sliding_window + 1) // block_size
        decode += blocks * (phase == DECODE)
        extend += blocks * (phase == EXTEND)
        prefill += blocks * (phase == PREFILL)
    return decode, extend, prefill
