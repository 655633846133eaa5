"""What decides a config's buckets."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, StrictBool

from slotwise.planner.settings.schema import Natural, Positive, Section

# Rows, query tokens per row, and blocks: per row for a prompt, for the whole batch for a decode.
Bucket = tuple[int, int, int]


class Axis(Section):
    """Overrides for one axis. What is unset takes the strategy's default."""

    min: Natural | None = None
    step: Positive | None = None
    max: Natural | None = None
    pad_max: Natural | None = None
    pad_percent: Annotated[Natural, Field(le=50)] | None = None


class Bucketing(Section):
    """How buckets are generated. docs/buckets.md describes each field."""

    strategy: Literal["exp", "lin", "pad", "none"] = "exp"
    prompt_bs: Axis = Axis()
    prompt_query: Axis = Axis()
    prompt_ctx: Axis = Axis()
    decode_bs: Axis = Axis()
    decode_block: Axis = Axis()
    lin_includes_max: StrictBool = True
    skip_decode_block_clamp: StrictBool = False
    slice_size: Positive | None = None
    slice_threshold: Natural = 8192


class Capacity(NamedTuple):
    """The rest of a config that buckets depend on."""

    block_size: int  # The tokens in one block of a prompt bucket.
    decode_block_size: int
    num_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    num_spec_tokens: int
    max_prefill_batch_size: int
    merged_prefill: bool
    contiguous_pa: bool
    mamba_chunk_size: int | None

    @property
    def query_unit(self) -> int:
        """A prompt bucket's query is a multiple of this, wherever the limits allow."""
        return self.mamba_chunk_size or self.block_size

    @property
    def max_prefill_seqs(self) -> int:
        return self.max_num_seqs if self.merged_prefill else self.max_prefill_batch_size

    @property
    def max_blocks_per_seq(self) -> int:
        """In a decode's list."""
        return ceil_div(self.max_model_len, self.decode_block_size)

    @property
    def max_context_blocks(self) -> int:
        """At least one token is left to run."""
        return ceil_div(self.max_model_len - 1, self.block_size)


def as_merged(bucket: Bucket) -> Bucket:
    """vllm-gaudi rounds a merged pass's context up to a multiple of 32 blocks, in its warm-up too."""
    return bucket[0], bucket[1], bucket[2] + -bucket[2] % 32


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
