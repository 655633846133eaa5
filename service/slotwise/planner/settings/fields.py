"""What a worker says once: its cache, its limits, its row order and its shapes."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictInt, ValidationInfo, field_validator

from slotwise.planner import limits
from slotwise.planner.errors import ConfigError, brief
from slotwise.planner.settings.bucketing import Bucket, Bucketing, Capacity
from slotwise.planner.settings.kernel_blocks import with_kernel_blocks
from slotwise.planner.settings.kv_group import KVGroup
from slotwise.planner.settings.profiles import PROFILES
from slotwise.planner.settings.schema import Label, Natural, Positive, Section

Order = Literal["three_region", "four_region", "decode_first", "sorted", "none"]
CPSize = Annotated[Positive, Field(le=limits.MAX_CP_SIZE)]
Dimension = Annotated[Positive, Field(le=limits.MAX_ATTENTION_DIMENSION)]
Sizes = Annotated[tuple[Positive, ...], Field(max_length=limits.MAX_CAPTURE_SIZE)]
Buckets = Annotated[
    tuple[tuple[Positive, Positive, Natural], ...], Field(max_length=limits.MAX_BUCKETS, fail_fast=True)
]


def entries_per_request(kv_groups: tuple[KVGroup, ...], max_model_len: int, cp_size: int) -> int:
    widths = (group.table_width(max_model_len, cp_size) * group.kernel_blocks_per_block for group in kv_groups)
    return len(kv_groups) * max(widths)


def _by_profile(name: str) -> Any:
    return Field(default_factory=lambda given: PROFILES[given["profile"]][name], validate_default=True)


def _default_max_tracked_requests(given: dict[str, Any]) -> int:
    """Room for preempted and waiting requests besides a full batch, as far as the memory limit allows."""
    max_num_seqs: int = given["max_num_seqs"]
    entries = entries_per_request(given["kv_groups"], given["max_model_len"], given["pcp_size"] * given["dcp_size"])
    affordable = limits.MAX_BLOCK_TABLE_ENTRIES // entries
    return max(min(max(4 * max_num_seqs, 64), affordable), max_num_seqs)


class Settings(Section):
    """Each field checked on its own. The lists of shapes have their defaults only in a `Config`."""

    profile: str = "cuda"
    layout: Literal["flat", "padded"] = _by_profile("layout")
    graph_rule: Literal["v1", "v2", "acl", "acl_310p"] = _by_profile("graph_rule")
    model: Label = ""
    engine_id: Label = ""
    rank: Annotated[Natural, Field(le=limits.MAX_RANK)] = 0

    head_size: Dimension | None = None
    num_blocks: Positive
    null_block: Natural | None = _by_profile("null_block")
    kv_groups: Annotated[tuple[KVGroup, ...], Field(min_length=1, max_length=limits.MAX_KV_GROUPS)] = _by_profile(
        "kv_groups"
    )
    slot_dtype: Literal["int64", "int32"] = _by_profile("slot_dtype")

    pcp_size: CPSize = 1
    pcp_rank: Natural = 0
    pcp_split: Literal["head_tail"] = "head_tail"
    dcp_size: CPSize = 1
    dcp_rank: Natural = 0
    cp_interleave: Positive = 1
    mla: StrictBool = False

    max_num_seqs: Annotated[Positive, Field(le=limits.MAX_NUM_SEQS)] = 256
    max_num_batched_tokens: Annotated[Positive, Field(le=limits.MAX_BATCHED_TOKENS)] = 8192
    max_model_len: Annotated[Positive, Field(le=limits.MAX_MODEL_LEN)] = 131072
    max_tracked_requests: Annotated[Positive, Field(le=limits.MAX_TRACKED_REQUESTS)] = Field(
        default_factory=_default_max_tracked_requests
    )
    num_spec_tokens: Annotated[Natural, Field(le=limits.MAX_SPEC_TOKENS)] = 0
    async_spec: StrictBool = False
    async_scheduling_depth: Annotated[StrictInt, Field(ge=2, le=limits.MAX_ASYNC_DEPTH)] = 2
    prefix_match_unit: Positive | None = None
    prefix_replay_tokens: Annotated[Natural, Field(le=limits.MAX_MODEL_LEN)] = 0
    spec_method: Label = ""
    chunked_prefill: StrictBool = True
    sequence_parallel_size: CPSize = 1
    capture_size_multiple: CPSize = 1

    order: Order = _by_profile("order")
    decode_threshold: Positive = Field(default_factory=lambda given: 1 + given["num_spec_tokens"])

    graph_mode: Literal["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE"] = _by_profile(
        "graph_mode"
    )
    max_cudagraph_capture_size: Positive | None = None
    performance_mode: Literal["balanced", "interactivity", "throughput"] = "balanced"
    capture_sizes: Sizes = ()
    prefill_cudagraph_capture_token_sizes: Sizes | None = None
    decode_cudagraph_capture_request_sizes: Sizes | None = None
    max_decode_cudagraph_capture_tokens: Positive | None = None

    max_prefill_batch_size: Annotated[Positive, Field(le=limits.MAX_NUM_SEQS)] = 1
    merged_prefill: StrictBool = False
    contiguous_pa: StrictBool = False
    always_one_logit: StrictBool = False
    graph_bypass: Literal["padded_tokens", "with_context"] = "with_context"
    prompt_block_size: Positive | None = None
    mamba_chunk_size: Positive | None = None
    warms_every_bucket: StrictBool = False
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
    prompt_buckets: Buckets = ()
    decode_buckets: Buckets = ()

    @property
    def has_two_graph_lists(self) -> bool:
        """Whether decodes have graph sizes of their own, in requests, as in vLLM 0.34 and later."""
        return (self.prefill_cudagraph_capture_token_sizes, self.decode_cudagraph_capture_request_sizes) != (None, None)

    @property
    def capacity(self) -> Capacity:
        group = self.kv_groups[0]
        kernel_size = group.kernel_block_size or group.block_size
        sizes = self.prompt_block_size or kernel_size, kernel_size
        return Capacity(*sizes, *(getattr(self, name) for name in Capacity._fields[len(sizes) :]))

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
        return self.graph_rule.startswith("acl")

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

    @field_validator("prompt_buckets", "decode_buckets")
    @classmethod
    def _in_lookup_order(cls, buckets: tuple[Bucket, ...]) -> tuple[Bucket, ...]:
        return tuple(sorted(set(buckets)))

    def _settle(self, **values: Any) -> None:
        """Only while a config is being made: give fields the values that follow from the others."""
        vars(self).update(values)  # The model is frozen, so this writes past its guard.
