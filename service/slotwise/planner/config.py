"""What a worker says once: its cache, its limits, its row order and its shapes."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictBool, StrictInt, ValidationInfo, field_validator, model_validator

from slotwise.planner import limits
from slotwise.planner.buckets.settings import Bucket, Bucketing, Capacity
from slotwise.planner.buckets.warmed import generate_decode_buckets, generate_prompt_buckets
from slotwise.planner.capture_sizes import at_most, capped, decode_request_sizes, default_capture_sizes
from slotwise.planner.config_checks import check_config, entries_per_request
from slotwise.planner.errors import ConfigError, brief
from slotwise.planner.kernel_blocks import with_kernel_blocks
from slotwise.planner.kv_group import KVGroup
from slotwise.planner.profiles import PROFILES, TWO_LIST_SETTINGS, foreign_settings
from slotwise.planner.schema import Label, Natural, Positive, Section, sent_if_set

AnyConfig = TypeVar("AnyConfig", bound="Config")
Order = Literal["three_region", "four_region", "decode_first", "sorted", "none"]
CPSize = Annotated[Positive, Field(le=limits.MAX_CP_SIZE)]
Dimension = Annotated[Positive, Field(le=limits.MAX_ATTENTION_DIMENSION)]
Sizes = Annotated[tuple[Positive, ...], Field(max_length=limits.MAX_CAPTURE_SIZE)]
Buckets = Annotated[
    tuple[tuple[Positive, Positive, Natural], ...], Field(max_length=limits.MAX_BUCKETS, fail_fast=True)
]


def _by_profile(name: str) -> Any:
    return Field(default_factory=lambda given: PROFILES[given["profile"]][name], validate_default=True)


def _default_max_tracked_requests(given: dict[str, Any]) -> int:
    """Room for preempted and waiting requests besides a full batch, as far as the memory limit allows."""
    max_num_seqs: int = given["max_num_seqs"]
    entries = entries_per_request(given["kv_groups"], given["max_model_len"], given["pcp_size"] * given["dcp_size"])
    affordable = limits.MAX_BLOCK_TABLE_ENTRIES // entries
    return max(min(max(4 * max_num_seqs, 64), affordable), max_num_seqs)


def _default_capture_sizes(given: dict[str, Any]) -> tuple[int, ...]:
    if given["layout"] != "flat":
        return ()
    sizes = default_capture_sizes(
        given["max_num_seqs"],
        given["max_num_batched_tokens"],
        1 + given["num_spec_tokens"],
        given["max_cudagraph_capture_size"],
        interactive=given["performance_mode"] == "interactivity",
    )
    if given["graph_rule"].startswith("acl") and given["max_cudagraph_capture_size"] is None:
        sizes = at_most(sizes, given["max_num_seqs"] * (1 + given["num_spec_tokens"]))
    return tuple(size + -size % given["sequence_parallel_size"] for size in sizes)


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
    graph_rule: Literal["v1", "v2", "acl", "acl_310p"] = _by_profile("graph_rule")
    model: Label = ""
    engine_id: Label = ""
    rank: Annotated[Natural, Field(le=limits.MAX_RANK)] = 0

    head_size: Dimension | None = sent_if_set(None)
    num_blocks: Positive
    null_block: Natural | None = _by_profile("null_block")
    kv_groups: Annotated[tuple[KVGroup, ...], Field(min_length=1, max_length=limits.MAX_KV_GROUPS)] = _by_profile(
        "kv_groups"
    )
    slot_dtype: Literal["int64", "int32"] = _by_profile("slot_dtype")

    pcp_size: CPSize = sent_if_set(1)
    pcp_rank: Natural = sent_if_set(0)
    pcp_split: Literal["head_tail", "vllm"] = sent_if_set("head_tail")
    dcp_size: CPSize = sent_if_set(1)
    dcp_rank: Natural = sent_if_set(0)
    cp_interleave: Positive = sent_if_set(1)
    mla: StrictBool = sent_if_set(False)

    max_num_seqs: Annotated[Positive, Field(le=limits.MAX_NUM_SEQS)] = 256
    max_num_batched_tokens: Annotated[Positive, Field(le=limits.MAX_BATCHED_TOKENS)] = 8192
    max_model_len: Annotated[Positive, Field(le=limits.MAX_MODEL_LEN)] = 131072
    max_tracked_requests: Annotated[Positive, Field(le=limits.MAX_TRACKED_REQUESTS)] = Field(
        default_factory=_default_max_tracked_requests
    )
    num_spec_tokens: Annotated[Natural, Field(le=limits.MAX_SPEC_TOKENS)] = 0
    async_spec: StrictBool = False
    async_scheduling_depth: Annotated[StrictInt, Field(ge=2, le=limits.MAX_ASYNC_DEPTH)] = 2
    spec_method: Label = sent_if_set("")
    chunked_prefill: StrictBool = sent_if_set(True)
    sequence_parallel_size: CPSize = sent_if_set(1)

    order: Order = _by_profile("order")
    decode_threshold: Positive = Field(default_factory=lambda given: 1 + given["num_spec_tokens"])

    graph_mode: Literal["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE"] = _by_profile(
        "graph_mode"
    )
    max_cudagraph_capture_size: Positive | None = None
    performance_mode: Literal["balanced", "interactivity", "throughput"] = "balanced"
    capture_sizes: Sizes = Field(default_factory=_default_capture_sizes, validate_default=True)
    prefill_cudagraph_capture_token_sizes: Sizes | None = None
    decode_cudagraph_capture_request_sizes: Sizes | None = None
    max_decode_cudagraph_capture_tokens: Positive | None = None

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
        implied += ["capture_sizes"] if self.has_two_graph_lists else TWO_LIST_SETTINGS
        return self.model_dump(mode="json", exclude={*foreign_settings(self.layout), *implied})

    @property
    def has_two_graph_lists(self) -> bool:
        """Whether decodes have graph sizes of their own, in requests, as in vLLM 0.34 and later."""
        return (self.prefill_cudagraph_capture_token_sizes, self.decode_cudagraph_capture_request_sizes) != (None, None)

    @property
    def decode_graph_token_sizes(self) -> tuple[int, ...]:
        """The list of decode graphs in tokens, within the token budgets."""
        budget = min(self.max_num_batched_tokens, self.max_decode_cudagraph_capture_tokens or limits.INT32_MAX)
        counts = capped(self.decode_cudagraph_capture_request_sizes or (), budget // self.decode_query_len)
        return tuple(count * self.decode_query_len for count in counts)

    @property
    def capacity(self) -> Capacity:
        return _capacity(vars(self))

    @property
    def decode_query_len(self) -> int:
        """Tokens that each request of a uniform decode runs."""
        return 1 + self.num_spec_tokens

    @property
    def table_widths(self) -> tuple[int, ...]:
        return tuple(group.table_width(self.max_model_len, self.cp_size) for group in self.kv_groups)

    @property
    def cp_size(self) -> int:
        """The ranks over which the cache is sharded."""
        return self.pcp_size * self.dcp_size

    @property
    def cp_rank(self) -> int:
        return self.pcp_rank * self.dcp_size + self.dcp_rank

    @property
    def tokens_per_block(self) -> tuple[int, ...]:
        """The tokens that one block id stands for, over all ranks, in each KV group."""
        return tuple(group.block_size * group.num_shards(self.cp_size) for group in self.kv_groups)

    @property
    def uses_acl(self) -> bool:
        """Whether batches have attention states, and are padded for ACL graphs."""
        return self.layout == "flat" and self.graph_rule.startswith("acl")

    @property
    def max_batch_len(self) -> int:
        """The most tokens that a flat batch is padded to. The PCP split gives a one-token prefill two rows."""
        tokens = self.max_num_batched_tokens + (self.max_num_seqs if self.pcp_size > 1 else 0)
        return tokens + -tokens % self.sequence_parallel_size

    @field_validator("profile")
    @classmethod
    def _known_profile(cls, profile: str) -> str:
        if profile not in PROFILES:
            raise ConfigError(f"{brief(profile)} is not one of {', '.join(PROFILES)}")
        return profile

    @field_validator("kv_groups", mode="before")
    @classmethod
    def _block_size_by_profile(cls, groups: Any, info: ValidationInfo) -> Any:
        if not isinstance(groups, (list, tuple)) or "profile" not in info.data:
            return groups
        default = {"block_size": PROFILES[info.data["profile"]]["kv_groups"][0].block_size}
        return [
            group | default if isinstance(group, dict) and group.get("block_size") is None else group
            for group in groups
        ]

    @field_validator("kv_groups")
    @classmethod
    def _fit_kernel_blocks(cls, groups: tuple[KVGroup, ...], info: ValidationInfo) -> tuple[KVGroup, ...]:
        is_limited = info.data.get("graph_rule") == "acl_310p"
        return with_kernel_blocks(groups, info.data.get("head_size")) if is_limited else groups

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
    def _settings_agree(self) -> "Config":
        check_config(self)
        if self.has_two_graph_lists:
            self._resolve_graph_lists()
        return self

    def _resolve_graph_lists(self) -> None:
        """As in vLLM, a list that is not given follows from the default sizes, and `capture_sizes` is their union."""
        resolved, given = vars(self), self.capture_sizes  # The model is frozen, so this writes past its guard.
        defaults = _default_capture_sizes(resolved | {"max_cudagraph_capture_size": None})
        prefill, decode = self.prefill_cudagraph_capture_token_sizes, self.decode_cudagraph_capture_request_sizes
        if decode is None:
            decode = decode_request_sizes(defaults, self.decode_query_len, self.max_num_seqs)
        if self.graph_mode == "NONE":
            prefill = decode = ()
        prefill = at_most(defaults if prefill is None else prefill, self.max_num_batched_tokens)
        resolved["prefill_cudagraph_capture_token_sizes"] = prefill
        resolved["decode_cudagraph_capture_request_sizes"] = at_most(decode, self.max_num_seqs)
        union = tuple(sorted({*self.decode_graph_token_sizes, *prefill}))
        resolved["capture_sizes"] = self.decode_graph_token_sizes if self.graph_mode == "FULL_DECODE_ONLY" else union
        clash = "cannot be combined with the prefill and decode sizes, as in vLLM; give only those"
        if "capture_sizes" in self.model_fields_set and given not in (union, self.capture_sizes):
            raise ConfigError(clash, "capture_sizes")
        if self.max_cudagraph_capture_size not in (None, max(self.capture_sizes, default=None)):
            raise ConfigError(clash, "max_cudagraph_capture_size")
