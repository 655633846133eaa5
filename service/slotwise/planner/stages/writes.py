"""Which slots a step writes, and for whom. A run is the slots that one request writes in one block."""

from slotwise.planner.arrays import Int32s, Int64Grid
from slotwise.planner.kernel import kernel
from slotwise.planner.requests.delta import RUNNING, Delta
from slotwise.planner.requests.state import StateArrays, context_len
from slotwise.planner.stages import faults
from slotwise.planner.stages.faults import NOTHING, SOUND, Finding
from slotwise.planner.stages.workspace import Scratch, StepSettings

BLOCK, FIRST_SLOT, END_SLOT, WRITER = range(4)


@kernel
def check_coverage(step: Delta, settings: StepSettings, state: StateArrays, group: int) -> Finding:
    """Every token needs a slot, in the table as it will be after this step."""
    block_size = settings.block_sizes[group]
    for index, row in enumerate(step.rows):
        kept = state.num_blocks[group, row] if step.admission[index] == RUNNING else 0
        length, position = kept + step.num_new_blocks[index, group], context_len(step, index)
        if position + step.num_scheduled_tokens[index] > length * block_size:
            return faults.PAST_TABLE, index, group, max(position, length * block_size), length
    return NOTHING


@kernel
def index_writes(step: Delta, settings: StepSettings, state: StateArrays, scratch: Scratch, group: int) -> Finding:
    """Put a group's runs in a hash table by block. Returns a write to the null block or to a taken slot."""
    block_size, null_block, runs = settings.block_sizes[group], settings.null_block, scratch.runs
    finding: Finding = NOTHING
    num_runs = 0
    for index in range(len(step.rows)):
        position = context_len(step, index)
        end = position + step.num_scheduled_tokens[index]
        column = position // block_size
        while position < end:
            block = block_at(step, state, scratch, group, index, column)
            if block == null_block and finding[0] == SOUND:
                finding = faults.WRITES_NULL_BLOCK, index, group, position, null_block
            run_end = min(end, (column + 1) * block_size)
            runs[num_runs, FIRST_SLOT] = (block - column) * block_size + position
            runs[num_runs, END_SLOT] = (block - column) * block_size + run_end
            runs[num_runs, BLOCK], runs[num_runs, WRITER] = block, index
            num_runs, position, column = num_runs + 1, run_end, column + 1
    scratch.num_runs[0] = num_runs
    fault, index, _, slot, other = _check_overlaps(runs[:num_runs], group, scratch.buckets)
    if finding[0] != SOUND:
        return finding
    # Runs count a block's slots over all shards. The worker knows the slot by its number on the rank that stores it.
    stripe, within = divmod(slot, settings.cp_interleave)
    return fault, index, group, stripe // settings.num_shards[group] * settings.cp_interleave + within, other


@kernel
def _check_overlaps(runs: Int64Grid, group: int, buckets: Int32s) -> Finding:
    """Runs go into a hash table by block, so the cost follows the step's size, not the cache's or the contexts'."""
    finding: Finding = NOTHING
    bits = table_bits(len(runs))
    for bucket in range(1 << bits):
        buckets[bucket] = -1
    for run in range(len(runs)):
        first_slot, end_slot = runs[run, FIRST_SLOT], runs[run, END_SLOT]
        bucket = first_bucket(runs[run, BLOCK], bits)
        while buckets[bucket] >= 0:
            other = buckets[bucket]
            if first_slot < runs[other, END_SLOT] and runs[other, FIRST_SLOT] < end_slot:
                slot = max(first_slot, runs[other, FIRST_SLOT])
                if finding[0] == SOUND:
                    finding = faults.SLOT_TAKEN, runs[run, WRITER], group, slot, runs[other, WRITER]
                break  # The other run stands for both, so the table does not fill up with copies of it.
            bucket = (bucket + 1) & ((1 << bits) - 1)
        if buckets[bucket] < 0:
            buckets[bucket] = run
    return finding


@kernel
def table_bits(num_runs: int) -> int:
    bits = 1
    while 1 << bits < 4 * num_runs:
        bits += 1
    return bits


@kernel
def first_bucket(block: int, bits: int) -> int:
    """A block's runs lie between this bucket and the next empty one."""
    return (block * 0x9E3779B1 & 0xFFFFFFFF) >> (32 - bits)


@kernel
def block_at(step: Delta, state: StateArrays, scratch: Scratch, group: int, index: int, column: int) -> int:
    """An entry of a request's table, as it will be after this step."""
    row = step.rows[index]
    kept = state.num_blocks[group, row] if step.admission[index] == RUNNING else 0
    if column < kept:
        block: int = state.block_ids[group, row, column]
    else:
        block = step.new_block_ids[scratch.sources[group, index] + column - kept]
    return block
