"""What blocks that requests share mean for their passes.

A scheduler may give one request a prefix hit on blocks that another fills in the same step. In a single pass that
is harmless. Across passes the writer must run first, or the reader attends to whatever the cache held before.
"""

from slotwise.planner.arrays import Int32s
from slotwise.planner.kernel import kernel
from slotwise.planner.layouts.padded.settings import CutScratch
from slotwise.planner.requests.delta import Delta
from slotwise.planner.requests.state import StateArrays, context_len
from slotwise.planner.stages import faults
from slotwise.planner.stages.classify import runs_as_decode
from slotwise.planner.stages.faults import NOTHING, Finding
from slotwise.planner.stages.workspace import Scratch
from slotwise.planner.stages.writes import BLOCK, FIRST_SLOT, WRITER, block_at, first_bucket, table_bits

# The wave of a request that stays in the decode batch, which runs last.
LAST_WAVE = -1
_ON_STACK = -2


@kernel
def check_one_reader(step: Delta, state: StateArrays, scratch: Scratch, block_size: int, readers: Int32s) -> Finding:
    """Contiguous attention has one entry per block. Fills `readers` with each block's request, or -1."""
    for block in range(len(readers)):
        readers[block] = -1
    for index in range(len(step.rows)):
        for column in range((context_len(step, index) + step.num_scheduled_tokens[index] - 1) // block_size + 1):
            block = block_at(step, state, scratch, 0, index, column)
            if readers[block] >= 0:
                return faults.BLOCK_SHARED, index, 0, block, readers[block]
            readers[block] = index
    return NOTHING


@kernel
def assign_waves(step: Delta, state: StateArrays, scratch: Scratch, block_size: int, cut: CutScratch) -> Finding:
    """Give each prefill a wave, from 0, above those of the requests that write its context.

    A decode whose token a prefill reads gets a wave too, and so runs as a prefill. This is a depth-first search.
    """
    waves, earliest, columns, stack = cut.waves, cut.earliest, cut.columns, cut.stack
    runs, buckets, bits = scratch.runs, scratch.buckets, table_bits(scratch.num_runs[0])
    for index in range(len(step.rows)):
        waves[index], columns[index] = LAST_WAVE, 0
    for root in range(len(step.rows)):
        if waves[root] != LAST_WAVE or runs_as_decode(step, root):
            continue
        stack[0], earliest[root], waves[root], depth = root, 0, _ON_STACK, 1
        while depth:
            reader = stack[depth - 1]
            unread = context_len(step, reader) - columns[reader] * block_size
            if unread <= 0:
                waves[reader], depth = earliest[reader], depth - 1
                continue
            block = block_at(step, state, scratch, 0, reader, columns[reader])
            bucket, unseen = first_bucket(block, bits), -1
            while buckets[bucket] >= 0:
                run, writer = buckets[bucket], runs[buckets[bucket], WRITER]
                if runs[run, BLOCK] == block and runs[run, FIRST_SLOT] % block_size < unread and writer != reader:
                    if waves[writer] == _ON_STACK:
                        return faults.CIRCULAR_CONTEXT, reader, 0, block, writer
                    if waves[writer] == LAST_WAVE:
                        unseen = writer
                    earliest[reader] = max(earliest[reader], waves[writer] + 1)
                bucket = (bucket + 1) & ((1 << bits) - 1)
            if unseen < 0:
                columns[reader] += 1
            else:  # This block is looked at again once its writer has a wave.
                stack[depth], earliest[unseen], waves[unseen], depth = unseen, 0, _ON_STACK, depth + 1
    return NOTHING
