"""How large a padded batch can get, warmed or not."""

from slotwise.planner.config import Config
from slotwise.planner.limits import MAX_BLOCK_LIST_ENTRIES, MAX_SLOTS_PER_STEP

# Rounding a missed need adds less than 32 * ceil(cbrt(need)), and so less than the need plus this.
_ROUNDING = 256


def largest_arrays(config: Config) -> tuple[int, int]:
    """Bounds on the entries of any batch's arrays: those per token or row, and those per block."""
    capacity, prompts, decodes = config.capacity, config.prompt_buckets, config.decode_buckets
    decode_rows = config.max_num_seqs * config.decode_query_len
    missed_tokens = max(config.max_num_batched_tokens + (config.bucketing.slice_size or 0), decode_rows)
    tokens = [missed_tokens, *(rows * query for rows, query, _ in prompts + decodes)]
    needed_blocks = max(decode_rows * capacity.max_blocks_per_seq, config.num_blocks * config.contiguous_pa)
    blocks = [2 * needed_blocks + _ROUNDING, *(count for _, _, count in decodes)]
    blocks += [rows * count for rows, _, count in prompts]
    return min(max(tokens), MAX_SLOTS_PER_STEP), min(max(blocks), MAX_BLOCK_LIST_ENTRIES)
