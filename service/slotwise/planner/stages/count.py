"""Count what was real and what was padding, from shapes alone."""

from slotwise.planner.arrays import Int32s, UInt8s
from slotwise.planner.config import Config
from slotwise.planner.kernel import kernel
from slotwise.planner.plan import DECODE, EXTEND, PREFILL, Counts, FlatBatch
from slotwise.planner.stages.graph import Shape

NOTHING = Counts((0, 0, 0), (0, 0, 0), (0, 0))


def count_flat(config: Config, batch: FlatBatch, own: Shape) -> Counts:
    """`own` is the shape that the batch would have had without other ranks."""
    phases, query_start_loc = batch.phases, batch.query_start_loc
    decode = extend = prefill = 0
    for group in config.kv_groups:
        if not group.recurrent:
            read = _kv_blocks(phases, query_start_loc, batch.seq_lens, group.block_size, group.sliding_window or 0)
            decode, extend, prefill = decode + read[DECODE], extend + read[EXTEND], prefill + read[PREFILL]

    padding = batch.num_tokens_after_padding - batch.num_tokens
    for_graph = min(own.num_tokens_after_padding - own.num_tokens, padding) if batch.num_tokens else 0
    return Counts(_tokens(phases, query_start_loc), (decode, extend, prefill), (for_graph, padding - for_graph))


@kernel
def _tokens(phases: UInt8s, query_start_loc: Int32s) -> tuple[int, int, int]:
    decode = extend = prefill = 0
    for row, phase in enumerate(phases):
        tokens = query_start_loc[row + 1] - query_start_loc[row]
        decode += tokens * (phase == DECODE)
        extend += tokens * (phase == EXTEND)
        prefill += tokens * (phase == PREFILL)
    return decode, extend, prefill


@kernel
def _kv_blocks(
    phases: UInt8s, query_start_loc: Int32s, seq_lens: Int32s, block_size: int, sliding_window: int
) -> tuple[int, int, int]:
    decode = extend = prefill = 0
    for row, phase in enumerate(phases):
        blocks = (seq_lens[row] + block_size - 1) // block_size
        if sliding_window:
            computed = seq_lens[row] - (query_start_loc[row + 1] - query_start_loc[row])
            blocks -= max(0, computed - sliding_window + 1) // block_size
        decode += blocks * (phase == DECODE)
        extend += blocks * (phase == EXTEND)
        prefill += blocks * (phase == PREFILL)
    return decode, extend, prefill
