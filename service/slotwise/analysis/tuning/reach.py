"""The loads that a padded config allows, and the memory that its buckets may take."""

from collections.abc import Iterable

from slotwise.planner.config import Config
from slotwise.planner.layouts.padded.buckets.warm_up import is_prompt_warmed, warm_context
from slotwise.planner.layouts.padded.buckets.warmed import usable_decode_buckets, usable_prompt_buckets
from slotwise.planner.layouts.padded.settings import PaddedSettings, padded_settings_of
from slotwise.planner.limits import INT32_MAX
from slotwise.planner.settings.bucketing import Bucket, ceil_div

_MAX_READERS_PER_BLOCK = 3


def uncompiled_settings(config: Config) -> PaddedSettings:
    """Uncompiled, the lookup is quicker on Python's own ints."""
    settings = padded_settings_of(config)
    return settings._replace(
        prompt_buckets=settings.prompt_buckets.astype(object), decode_buckets=settings.decode_buckets.astype(object)
    )


def warmed_prompts(config: Config) -> list[Bucket]:
    settings = uncompiled_settings(config)
    return [bucket for bucket in config.prompt_buckets if is_prompt_warmed(settings, *bucket)]


def listed_decodes(config: Config) -> list[Bucket]:
    """The present decode buckets as a file lists them: without those for drafts, which the device adds again."""
    buckets, capacity = list(config.decode_buckets), config.capacity
    warmed = set(buckets)
    return [each for each in buckets if warmed.issuperset(usable_decode_buckets([each], capacity))] or buckets


def bias_entries(config: Config, bucket: Bucket) -> int:
    """The attention bias is the largest tensor of a long prompt. A plain causal pass has none."""
    rows, query, blocks = bucket
    has_bias = blocks or config.merged_prefill or not config.fused_attention
    return rows * query * (blocks * config.capacity.block_size + query) if has_bias else 0


class Reach:
    """Decode rows and blocks leave out drafts. Unless `may_grow`, no bucket takes more memory than a present one."""

    def __init__(self, config: Config, may_grow: bool = False) -> None:
        self.config, capacity, group = config, config.capacity, config.kv_groups[0]
        self.block_size, self.query_unit = capacity.block_size, capacity.query_unit
        cache_tokens, budget = config.num_blocks * group.block_size, config.max_num_batched_tokens
        self.length = min(config.max_model_len, cache_tokens)
        self._settings = padded_settings_of(config)
        longest_pass = min(budget, config.max_model_len * (config.max_num_seqs if config.merged_prefill else 1))
        # Only the longest query may be no whole number of blocks: a longer one would be filtered out.
        self.query = max(min(longest_pass, cache_tokens + -cache_tokens % self.query_unit), 2)
        self.query -= self.query % (config.mamba_chunk_size or 1)
        self.group_rows = (
            1 if config.merged_prefill else min(self._settings.max_prefill_batch_size, budget // self.query_unit)
        )
        self.decode_rows = min(config.max_num_seqs, budget, config.num_blocks)
        self.blocks_per_row = ceil_div(self.length, capacity.decode_block_size)

        self.prompts = usable_prompt_buckets(
            (each for each in warmed_prompts(config) if each[1] > 1), capacity, config.bucketing
        )
        self.decodes = listed_decodes(config)
        is_free = may_grow or not self.prompts
        self._most_bias = INT32_MAX**2 if is_free else max(bias_entries(config, each) for each in self.prompts)
        self._most_tokens = INT32_MAX if is_free else max(rows * query for rows, query, _ in self.prompts)
        self._most_context = INT32_MAX if is_free else max(rows * blocks for rows, _, blocks in self.prompts)
        # Warming a bucket gathers all its blocks, so one for every row at full length could exhaust the device.
        cache = config.num_blocks * group.kernel_blocks_per_block
        self._decode_blocks = max((blocks for _, _, blocks in self.decodes), default=0)
        self._most_pairs = max((rows * blocks for rows, _, blocks in self.decodes), default=0)
        if may_grow or not self.decodes:
            self._decode_blocks = max(self._decode_blocks, _MAX_READERS_PER_BLOCK * cache)
            self._most_pairs = INT32_MAX**2
        if config.contiguous_pa:
            self._decode_blocks = min(self._decode_blocks, cache)

    def context_blocks(self, query: int) -> int:
        """The most blocks of context that a query of this length can have."""
        return max(ceil_div(self.length - query, self.block_size), 0)

    def is_past_warm_up(self, bucket: Bucket) -> bool:
        """Of the buckets of one query that have this much context, only the first is warmed."""
        is_own = self.config.warms_every_bucket or self.config.merged_prefill
        return not is_own and bucket[2] >= warm_context(self._settings, bucket[1])

    def affordable_context(self, rows: int, query: int) -> int:
        """The most blocks of context beside this query, or -1 if even the query takes too much memory."""
        if rows * query > self._most_tokens or bias_entries(self.config, (rows, query, 0)) > self._most_bias:
            return -1
        return max(min((self._most_bias // (rows * query) - query) // self.block_size, self._most_context // rows), 0)

    def decode_blocks(self, rows: int) -> int:
        """Attention maps each block to its row through a matrix, which is bounded too."""
        most = min(self._decode_blocks, self._most_pairs // rows)
        return most if self.config.contiguous_pa else min(rows * self.blocks_per_row, most)


def frontier(buckets: Iterable[Bucket]) -> set[Bucket]:
    """The buckets that no other covers. They cover every need that any does."""
    tops: dict[tuple[int, int], int] = {}
    for rows, query, blocks in sorted(buckets):
        tops[rows, query] = blocks
    kept: list[Bucket] = []
    for (rows, query), blocks in reversed(tops.items()):
        if not any(other[1] >= query and other[2] >= blocks for other in reversed(kept)):
            kept.append((rows, query, blocks))
    return set(kept)
