"""What a worker says once: its cache, its limits, its row order and its graphs."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from slotwise.planner import limits
from slotwise.planner.capture_sizes import at_most, default_capture_sizes
from slotwise.planner.errors import ConfigError, brief, first_problem

Order = Literal["three_region", "four_region", "sorted", "none"]
Positive = Annotated[StrictInt, Field(ge=1, le=limits.INT32_MAX)]
Natural = Annotated[StrictInt, Field(ge=0, le=limits.INT32_MAX)]
Label = Annotated[str, Field(max_length=limits.MAX_ID_LENGTH)]

# A profile is only a set of defaults. No stage asks for its name.
PROFILES: Mapping[str, Mapping[str, Any]] = {
    "cuda": {"order": "four_region", "graph_rule": "v1"},
    "cuda-v2": {"order": "sorted", "graph_rule": "v2"},
}


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def __init__(self, /, **values: Any) -> None:
        # Null means "the default", except for the null block, where it means "there is none".
        given = {key: value for key, value in values.items() if value is not None or not self._null_is_default(key)}
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise ConfigError(*first_problem(error)) from None

    @classmethod
    def _null_is_default(cls, key: str) -> bool:
        return key in cls.model_fields and key != "null_block"


class KVGroup(_Settings):
    """Layers that share one block table and one slot mapping."""

    block_size: Positive = 16
    kernel_block_size: Positive | None = None
    sliding_window: Positive | None = None
    recurrent: StrictBool = False
    num_speculative_blocks: Annotated[Natural, Field(le=limits.MAX_SPEC_TOKENS)] = 0

    @property
    def kernel_blocks_per_block(self) -> int:
        return self.block_size // (self.kernel_block_size or self.block_size)

    def table_width(self, max_model_len: int) -> int:
        """Blocks in one row of the table. Attention kernels want a row to span a multiple of 128 tokens."""
        alignment = 128 // math.gcd(128, self.block_size)
        needed = -(-max_model_len // self.block_size) + self.num_speculative_blocks
        return -(-needed // alignment) * alignment

    @model_validator(mode="after")
    def _kernel_blocks_divide(self) -> "KVGroup":
        if self.block_size % (self.kernel_block_size or 1):
            raise ConfigError(
                f"{self.kernel_block_size} does not divide block_size {self.block_size}", "kernel_block_size"
            )
        return self


def _entries_per_request(kv_groups: tuple[KVGroup, ...], max_model_len: int) -> int:
    return len(kv_groups) * max(group.table_width(max_model_len) * group.kernel_blocks_per_block for group in kv_groups)


def _default_max_tracked_requests(given: dict[str, Any]) -> int:
    """Room for preempted and waiting requests besides a full batch, as far as the memory limit allows."""
    max_num_seqs: int = given["max_num_seqs"]
    affordable = limits.MAX_BLOCK_TABLE_ENTRIES // _entries_per_request(given["kv_groups"], given["max_model_len"])
    return max(min(max(4 * max_num_seqs, 64), affordable), max_num_seqs)


def _default_capture_sizes(given: dict[str, Any]) -> tuple[int, ...]:
    return default_capture_sizes(
        given["max_num_seqs"],
        given["max_num_batched_tokens"],
        1 + given["num_spec_tokens"],
        given["max_cudagraph_capture_size"],
        interactive=given["performance_mode"] == "interactivity",
    )


class Config(_Settings):
    """A worker's settings. Only `num_blocks` has no default; docs/config.md describes each field."""

    profile: str = "cuda"
    model: Label = ""
    engine_id: Label = ""
    rank: Annotated[Natural, Field(le=limits.MAX_RANK)] = 0

    num_blocks: Positive
    null_block: Natural | None = 0
    kv_groups: Annotated[tuple[KVGroup, ...], Field(min_length=1, max_length=limits.MAX_KV_GROUPS)] = (KVGroup(),)
    slot_dtype: Literal["int64", "int32"] = "int64"

    max_num_seqs: Annotated[Positive, Field(le=limits.MAX_NUM_SEQS)] = 256
    max_num_batched_tokens: Annotated[Positive, Field(le=limits.MAX_BATCHED_TOKENS)] = 8192
    max_model_len: Annotated[Positive, Field(le=limits.MAX_MODEL_LEN)] = 131072
    max_tracked_requests: Annotated[Positive, Field(le=limits.MAX_TRACKED_REQUESTS)] = Field(
        default_factory=_default_max_tracked_requests
    )
    num_spec_tokens: Annotated[Natural, Field(le=limits.MAX_SPEC_TOKENS)] = 0
    async_spec: StrictBool = False

    order: Order = Field(default_factory=lambda given: PROFILES[given["profile"]]["order"])
    decode_threshold: Positive = Field(default_factory=lambda given: 1 + given["num_spec_tokens"])

    graph_rule: Literal["v1", "v2"] = Field(default_factory=lambda given: PROFILES[given["profile"]]["graph_rule"])
    graph_mode: Literal["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE"] = "FULL_AND_PIECEWISE"
    max_cudagraph_capture_size: Annotated[Positive, Field(le=limits.MAX_CAPTURE_SIZE)] | None = None
    performance_mode: Literal["balanced", "interactivity", "throughput"] = "balanced"
    capture_sizes: Annotated[tuple[Positive, ...], Field(max_length=limits.MAX_CAPTURE_SIZE)] = Field(
        default_factory=_default_capture_sizes, validate_default=True
    )

    @classmethod
    def from_dict(cls, values: object) -> "Config":
        """Read the JSON form."""
        if not isinstance(values, Mapping):
            raise ConfigError("is required" if values is None else f"must be an object, not {brief(values)}", "config")
        return cls(**{str(key): value for key, value in values.items()})

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, with every default filled in."""
        return self.model_dump(mode="json")

    @property
    def decode_query_len(self) -> int:
        """Tokens that each request of a uniform decode runs."""
        return 1 + self.num_spec_tokens

    @property
    def table_widths(self) -> tuple[int, ...]:
        return tuple(group.table_width(self.max_model_len) for group in self.kv_groups)

    @field_validator("profile")
    @classmethod
    def _known_profile(cls, profile: str) -> str:
        if profile not in PROFILES:
            raise ConfigError(f"{brief(profile)} is not one of {', '.join(PROFILES)}")
        return profile

    @field_validator("capture_sizes")
    @classmethod
    def _usable_sizes(cls, sizes: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if info.data.get("graph_mode") == "NONE":
            return ()
        caps = (info.data.get(field) for field in ("max_num_batched_tokens", "max_cudagraph_capture_size"))
        return at_most(sizes, min(cap or limits.INT32_MAX for cap in caps))

    @model_validator(mode="after")
    def _indices_fit_their_types(self) -> "Config":
        if self.null_block is not None and self.null_block >= self.num_blocks:
            raise ConfigError(f"{self.null_block} is outside the cache of {self.num_blocks} blocks", "null_block")
        for index, group in enumerate(self.kv_groups):
            last_slot = self.num_blocks * group.block_size - 1
            if self.slot_dtype == "int32" and last_slot > limits.INT32_MAX:
                raise ConfigError(f"slot {last_slot} of KV group {index} overflows int32; use int64", "slot_dtype")
            if self.num_blocks * group.kernel_blocks_per_block - 1 > limits.INT32_MAX:
                raise ConfigError("kernel block ids overflow int32", f"kv_groups.{index}.kernel_block_size")
        return self

    @model_validator(mode="after")
    def _memory_is_bounded(self) -> "Config":
        if self.max_tracked_requests < self.max_num_seqs:
            raise ConfigError(f"must be at least max_num_seqs ({self.max_num_seqs})", "max_tracked_requests")
        entries = self.max_tracked_requests * _entries_per_request(self.kv_groups, self.max_model_len)
        if entries > limits.MAX_BLOCK_TABLE_ENTRIES:
            raise ConfigError(
                f"block tables for {self.max_tracked_requests} requests would hold {entries} entries, above the limit "
                f"of {limits.MAX_BLOCK_TABLE_ENTRIES}; lower this, max_num_seqs or max_tracked_requests",
                "max_model_len",
            )
        if len(self.kv_groups) * self.max_num_batched_tokens > limits.MAX_SLOTS_PER_STEP:
            raise ConfigError(
                f"times {len(self.kv_groups)} KV groups is above the limit of {limits.MAX_SLOTS_PER_STEP}",
                "max_num_batched_tokens",
            )
        return self
