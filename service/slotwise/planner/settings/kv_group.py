"""A config's KV-cache groups."""

import math
from typing import Annotated

from pydantic import Field, StrictBool, model_validator

from slotwise.planner import limits
from slotwise.planner.errors import ConfigError
from slotwise.planner.settings.schema import Natural, Positive, Section


class KVGroup(Section):
    """Layers that share one block table and one slot mapping."""

    block_size: Positive = 16
    kernel_block_size: Positive | None = None
    sliding_window: Positive | None = None
    attention_chunk_size: Positive | None = None
    recurrent: StrictBool = False
    num_speculative_blocks: Annotated[Natural, Field(le=limits.MAX_SPEC_TOKENS)] = 0
    sharded: StrictBool = True
    guarded: StrictBool = True

    @property
    def is_full_attention(self) -> bool:
        return not (self.sliding_window or self.attention_chunk_size or self.recurrent)

    @property
    def kernel_blocks_per_block(self) -> int:
        return self.block_size // (self.kernel_block_size or self.block_size)

    def num_shards(self, cp_size: int) -> int:
        """The ranks that each store a part of every block. A recurrent state cannot be cut by token."""
        return cp_size if self.sharded and not self.recurrent else 1

    def table_width(self, max_model_len: int, cp_size: int = 1) -> int:
        """Blocks in one row of the table. Attention kernels want a row to span a multiple of 128 tokens."""
        alignment = 128 // math.gcd(128, self.block_size)
        needed = -(-max_model_len // (self.block_size * self.num_shards(cp_size))) + self.num_speculative_blocks
        return -(-needed // alignment) * alignment

    @model_validator(mode="after")
    def _settings_agree(self) -> "KVGroup":
        if self.attention_chunk_size and (self.sliding_window or self.recurrent):
            raise ConfigError("cannot be given together with sliding_window or recurrent", "attention_chunk_size")
        if self.block_size % (self.kernel_block_size or 1):
            raise ConfigError(
                f"{self.kernel_block_size} does not divide block_size {self.block_size}", "kernel_block_size"
            )
        return self
