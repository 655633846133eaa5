"""What a worker says once: its cache, its limits, its row order and its shapes."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictBool, StrictInt, ValidationInfo, field_validator, model_validator

from slotwise.planner import limits
from slotwise.planner.buckets.settings import Bucket, Bucketing, Capacity
from slotwise.planner.buckets.warmed import generate_decode_buckets, generate_prompt_buckets
from slotwise.planner.capture_sizes import at_most, default_capture_sizes
from slotwise.planner.errors import ConfigError, brief
from slotwise.planner.kv_group import KVGroup
from slotwise.planner.profiles import PROFILES, foreign_settings
from slotwise.planner.schema import Label, Natural, Positive, Section, sent_if_set

AnyConfig = TypeVar("AnyConfig", bound="Config")
Order = Literal["three_region", "four_region", "decode_first", "sorted", "none"]
Dimension = Annotated[Positive, Field(le=limits.MAX_ATTENTION_DIMENSION)]
Buckets = Annotated[
    tuple[tuple[Positive, Positive, Natural], ...], Field(max_length=limits.MAX_BUCKETS, fail_fast=True)
]


def _by_profile(name: str) -> Any:
    return Field(default_factory=lambda given: PROFILES[given["profile"]][name])


def _entries_per_request(kv_groups: tuple[KVGroup, ...], max_model_len: int) -> int:
    return len(kv_groups) * max(group.table_width(max_model_len) * group.kernel_blocks_per_block for group in kv_groups)


def _default_max_tracked_requests(given: dict[str, Any]) -> int:
    """Room for preempted and waiting requests besides a full batch, as far as the memory limit allows."""
    max_num_seqs: int = given["max_num_seqs"]
    affordable = limits.MAX_BLOCK_TABLE_ENTRIES // _entries_per_request(given["kv_groups"], given["max_model_len"])
    return max(min(max(4 * max_num_seqs, 64), affordable), max_num_seqs)


def _default_capture_sizes(given: dict[str, Any]) -> tuple[int, ...]:
    if given["layout"] != "flat":
        return ()
    return default_capture_sizes(
        given["max_num_seqs"],
        given["max_num_batched_tokens"],
        1 + given["num_spec_tokens"],
        given["max_cudagraph_capture_size"],
        interactive=given["performance_mode"] == "interactivity",
    )


def _capacity(given: Mapping[str, Any]) -> Capacity:
    return Capacity(given["kv_groups"][0].block_size, *(given[name] for name in Capacity._fields[1:]))


def _generated(generate: Callable[[Capacity, Bucketing], tuple[Bucket, ...]]) -> Any:
    def default(given: dict[str, Any]) -> tuple[Bucket, ...]:
        is_bucketed = given["layout"] == "padded" and given["bucketing"].strategy != "none"
        return generate(_capacity(given), given["bucketing"]) if is_bucketed else ()

    return Field(default_factory=default, validate_default=True)


class Config(Section):
    """A worker's settings. Only `num_blocks` has no default; docs/config.md describes each field."""

    profile: str = "cuda"
    layout: Literal["flat", "padded"] = _by_profile("layout")
    model: Label = ""
    engine_id: Label = ""
    rank: Annotated[Natural, Field(le=limits.MAX_RANK)] = 0

    head_size: Dimension | None = sent_if_set(None)
    num_blocks: Positive
    null_block: Natural | None = _by_profile("null_block")
    kv_groups: Annotated[tuple[KVGroup, ...], Field(min_length=1, max_length=limits.MAX_KV_GROUPS)] = _by_profile(
        "kv_groups"
    )
    slot_dtype: Literal["int64", "int32"] = "int64"

    max_num_seqs: Annotated[Positive, Field(le=limits.MAX_NUM_SEQS)] = 256
    max_num_batched_tokens: Annotated[Positive, Field(le=limits.MAX_BATCHED_TOKENS)] = 8192
    max_model_len: Annotated[Positive, Field(le=limits.MAX_MODEL_LEN)] = 131072
    max_tracked_requests: Annotated[Positive, Field(le=limits.MAX_TRACKED_REQUESTS)] = Field(
        default_factory=_default_max_tracked_requests
    )
    num_spec_tokens: Annotated[Natural, Field(le=limits.MAX_SPEC_TOKENS)] = 0
    async_spec: StrictBool = False

    order: Order = _by_profile("order")
    decode_threshold: Positive = Field(default_factory=lambda given: 1 + given["num_spec_tokens"])

    graph_rule: Literal["v1", "v2"] = _by_profile("graph_rule")
    graph_mode: Literal["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE"] = _by_profile(
        "graph_mode"
    )
    max_cudagraph_capture_size: Positive | None = None
    performance_mode: Literal["balanced", "interactivity", "throughput"] = "balanced"
    capture_sizes: Annotated[tuple[Positive, ...], Field(max_length=limits.MAX_CAPTURE_SIZE)] = Field(
        default_factory=_default_capture_sizes, validate_default=True
    )

    max_prefill_batch_size: Annotated[Positive, Field(le=limits.MAX_NUM_SEQS)] = 1
    merged_prefill: StrictBool = False
    contiguous_pa: StrictBool = False
    always_one_logit: StrictBool = False
    graph_bypass: Literal["padded_tokens", "with_context"] = "padded_tokens"
    prefill_grouping: Literal["greedy", "cheapest"] = "greedy"
    launch_cost: Natural = 256
    attention_parity_tokens: Positive = 30_000
    prefill_memory_budget: Annotated[StrictInt, Field(ge=1, le=limits.MAX_MEMORY_BUDGET)] | None = None
    num_kv_heads: Dimension | None = None
    num_heads: Dimension | None = None
    dtype_bytes: Annotated[Positive, Field(le=8)] = 2
    fused_attention: StrictBool = True
    bucketing: Bucketing = Bucketing()
    bucket_file: str | None = Field(default=None, exclude=True)
    prompt_buckets: Buckets = _generated(generate_prompt_buckets)
    decode_buckets: Buckets = _generated(generate_decode_buckets)

    def __init__(self, /, **values: Any) -> None:
        from_file = {} if values.get("bucket_file") is None else self._read_bucket_file(values)
        super().__init__(**(values | from_file))

    @staticmethod
    def _read_bucket_file(values: Mapping[str, Any]) -> dict[str, Any]:
        """Only the client's Config does, so that no caller can make the sidecar open a path."""
        raise ConfigError("the sidecar opens no files; send prompt_buckets and decode_buckets", "bucket_file")

    @classmethod
    def from_dict(cls: type[AnyConfig], values: object) -> AnyConfig:
        """Read the JSON form."""
        if not isinstance(values, Mapping):
            raise ConfigError("is required" if values is None else f"must be an object, not {brief(values)}", "config")
        return cls(**{str(key): value for key, value in values.items()})

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, with every default filled in.

        It leaves out what the layout does not use, so a sidecar need know only the settings that matter.
        """
        implied = ["layout"] if self.layout == PROFILES[self.profile]["layout"] else []
        return self.model_dump(mode="json", exclude={*foreign_settings(self.layout), *implied})

    @property
    def capacity(self) -> Capacity:
        return _capacity(vars(self))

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

    @field_validator("max_cudagraph_capture_size")
    @classmethod
    def _few_enough_sizes(cls, size: int, info: ValidationInfo) -> int:
        if info.data.get("layout") == "flat" and size > limits.MAX_CAPTURE_SIZE:
            raise ConfigError(f"{size} is above the limit of {limits.MAX_CAPTURE_SIZE}")
        return size

    @field_validator("prompt_buckets", "decode_buckets")
    @classmethod
    def _in_lookup_order(cls, buckets: tuple[Bucket, ...]) -> tuple[Bucket, ...]:
        return tuple(sorted(set(buckets)))

    @field_validator("capture_sizes")
    @classmethod
    def _usable_sizes(cls, sizes: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if info.data.get("graph_mode") == "NONE":
            return ()
        caps = (info.data.get(field) for field in ("max_num_batched_tokens", "max_cudagraph_capture_size"))
        return at_most(sizes, min(cap or limits.INT32_MAX for cap in caps))

    @model_validator(mode="after")
    def _settings_suit_the_layout(self) -> "Config":
        for name in foreign_settings(self.layout):
            if name in self.model_fields_set and getattr(self, name) not in (Config.model_fields[name].default, ()):
                raise ConfigError(f"has no meaning in the {self.layout} layout of profile {self.profile}", name)
        if self.layout == "padded":
            _check_padded(self)
        return self

    @model_validator(mode="after")
    def _indices_fit_their_types(self) -> "Config":
        if self.null_block is not None and self.null_block >= self.num_blocks:
            raise ConfigError(f"{self.null_block} is outside the cache of {self.num_blocks} blocks", "null_block")
        for index, group in enumerate(self.kv_groups):
            num_scratch_blocks = int(self.layout == "padded")
            last_slot = (self.num_blocks + num_scratch_blocks) * group.block_size - 1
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


def _check_padded(config: Config) -> None:
    group, *others = config.kv_groups
    if others or group.sliding_window or group.recurrent or group.kernel_blocks_per_block > 1:
        problem = "the padded layout takes one group of full attention, with no kernel block size of its own"
        raise ConfigError(problem, "kv_groups")
    if config.contiguous_pa and config.num_blocks >= limits.MAX_BLOCK_LIST_ENTRIES:
        raise ConfigError(f"must be below {limits.MAX_BLOCK_LIST_ENTRIES} under contiguous_pa", "num_blocks")
    if config.prefill_memory_budget or config.num_kv_heads:
        for name in ("num_kv_heads", "head_size", *([] if config.fused_attention else ["num_heads"])):
            if getattr(config, name) is None:
                raise ConfigError("is required to work out the memory of a prefill", name)
    for name in ("prompt_buckets", "decode_buckets"):
        if not getattr(config, name) and config.bucketing.strategy != "none":
            problem = "has none that suit block_size, max_model_len and max_num_batched_tokens"
            raise ConfigError(f"{problem}; list some, or set bucketing.strategy to none", name)
    if config.merged_prefill and config.prompt_buckets and config.prompt_buckets[0][0] != 1:
        raise ConfigError("needs a bucket of one row under merged_prefill", "prompt_buckets")
    for bucket in config.decode_buckets:
        if bucket[1] != 1:
            raise ConfigError(f"{list(bucket)} has a query other than 1; each draft takes a row", "decode_buckets")
