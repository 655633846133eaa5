from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UnobservedReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNOBSERVED_REASON_UNSPECIFIED: _ClassVar[UnobservedReason]
    UNOBSERVED_REASON_LOAD: _ClassVar[UnobservedReason]
    UNOBSERVED_REASON_UNSUPPORTED: _ClassVar[UnobservedReason]
    UNOBSERVED_REASON_CONFIG: _ClassVar[UnobservedReason]
    UNOBSERVED_REASON_STEP: _ClassVar[UnobservedReason]

class RefusalKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REFUSAL_KIND_UNSPECIFIED: _ClassVar[RefusalKind]
    REFUSAL_KIND_CONFIG: _ClassVar[RefusalKind]
    REFUSAL_KIND_STEP: _ClassVar[RefusalKind]
    REFUSAL_KIND_WIRE: _ClassVar[RefusalKind]
UNOBSERVED_REASON_UNSPECIFIED: UnobservedReason
UNOBSERVED_REASON_LOAD: UnobservedReason
UNOBSERVED_REASON_UNSUPPORTED: UnobservedReason
UNOBSERVED_REASON_CONFIG: UnobservedReason
UNOBSERVED_REASON_STEP: UnobservedReason
REFUSAL_KIND_UNSPECIFIED: RefusalKind
REFUSAL_KIND_CONFIG: RefusalKind
REFUSAL_KIND_STEP: RefusalKind
REFUSAL_KIND_WIRE: RefusalKind

class PlanRequest(_message.Message):
    __slots__ = ("config", "requests", "agreed", "block_copies")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    AGREED_FIELD_NUMBER: _ClassVar[int]
    BLOCK_COPIES_FIELD_NUMBER: _ClassVar[int]
    config: Config
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    agreed: Agreed
    block_copies: _containers.RepeatedCompositeFieldContainer[BlockCopy]
    def __init__(self, config: _Optional[_Union[Config, _Mapping]] = ..., requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ..., agreed: _Optional[_Union[Agreed, _Mapping]] = ..., block_copies: _Optional[_Iterable[_Union[BlockCopy, _Mapping]]] = ...) -> None: ...

class BlockCopy(_message.Message):
    __slots__ = ("source", "destination")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    source: int
    destination: int
    def __init__(self, source: _Optional[int] = ..., destination: _Optional[int] = ...) -> None: ...

class Config(_message.Message):
    __slots__ = ("profile", "model", "engine_id", "rank", "num_blocks", "null_block", "kv_groups", "slot_dtype", "max_num_seqs", "max_num_batched_tokens", "max_model_len", "max_tracked_requests", "num_spec_tokens", "async_spec", "order", "decode_threshold", "graph_rule", "graph_mode", "max_cudagraph_capture_size", "performance_mode", "capture_sizes", "layout", "max_prefill_batch_size", "merged_prefill", "contiguous_pa", "always_one_logit", "graph_bypass", "prefill_grouping", "launch_cost", "attention_parity_tokens", "prefill_memory_budget", "head_size", "bucketing", "prompt_buckets", "decode_buckets", "bucket_file", "num_kv_heads", "num_heads", "dtype_bytes", "fused_attention", "pcp_size", "pcp_rank", "pcp_split", "dcp_size", "dcp_rank", "cp_interleave", "mla", "spec_method", "chunked_prefill", "sequence_parallel_size", "prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_tokens", "async_scheduling_depth", "prefix_match_unit", "prefix_replay_tokens", "capture_size_multiple", "prompt_block_size", "mamba_chunk_size", "warms_every_bucket")
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NULL_BLOCK_FIELD_NUMBER: _ClassVar[int]
    KV_GROUPS_FIELD_NUMBER: _ClassVar[int]
    SLOT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_TRACKED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    NUM_SPEC_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ASYNC_SPEC_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    DECODE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    GRAPH_RULE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_MODE_FIELD_NUMBER: _ClassVar[int]
    MAX_CUDAGRAPH_CAPTURE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PERFORMANCE_MODE_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_SIZES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MAX_PREFILL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MERGED_PREFILL_FIELD_NUMBER: _ClassVar[int]
    CONTIGUOUS_PA_FIELD_NUMBER: _ClassVar[int]
    ALWAYS_ONE_LOGIT_FIELD_NUMBER: _ClassVar[int]
    GRAPH_BYPASS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_GROUPING_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_COST_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_PARITY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MEMORY_BUDGET_FIELD_NUMBER: _ClassVar[int]
    HEAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    BUCKETING_FIELD_NUMBER: _ClassVar[int]
    PROMPT_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    DECODE_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FILE_FIELD_NUMBER: _ClassVar[int]
    NUM_KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    NUM_HEADS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FUSED_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    PCP_SIZE_FIELD_NUMBER: _ClassVar[int]
    PCP_RANK_FIELD_NUMBER: _ClassVar[int]
    PCP_SPLIT_FIELD_NUMBER: _ClassVar[int]
    DCP_SIZE_FIELD_NUMBER: _ClassVar[int]
    DCP_RANK_FIELD_NUMBER: _ClassVar[int]
    CP_INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
    MLA_FIELD_NUMBER: _ClassVar[int]
    SPEC_METHOD_FIELD_NUMBER: _ClassVar[int]
    CHUNKED_PREFILL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_CUDAGRAPH_CAPTURE_TOKEN_SIZES_FIELD_NUMBER: _ClassVar[int]
    DECODE_CUDAGRAPH_CAPTURE_REQUEST_SIZES_FIELD_NUMBER: _ClassVar[int]
    MAX_DECODE_CUDAGRAPH_CAPTURE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ASYNC_SCHEDULING_DEPTH_FIELD_NUMBER: _ClassVar[int]
    PREFIX_MATCH_UNIT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_REPLAY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_SIZE_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAMBA_CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
    WARMS_EVERY_BUCKET_FIELD_NUMBER: _ClassVar[int]
    profile: str
    model: str
    engine_id: str
    rank: int
    num_blocks: int
    null_block: int
    kv_groups: _containers.RepeatedCompositeFieldContainer[KvGroup]
    slot_dtype: str
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    max_tracked_requests: int
    num_spec_tokens: int
    async_spec: bool
    order: str
    decode_threshold: int
    graph_rule: str
    graph_mode: str
    max_cudagraph_capture_size: int
    performance_mode: str
    capture_sizes: _containers.RepeatedScalarFieldContainer[int]
    layout: str
    max_prefill_batch_size: int
    merged_prefill: bool
    contiguous_pa: bool
    always_one_logit: bool
    graph_bypass: str
    prefill_grouping: str
    launch_cost: int
    attention_parity_tokens: int
    prefill_memory_budget: int
    head_size: int
    bucketing: Bucketing
    prompt_buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    decode_buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    bucket_file: str
    num_kv_heads: int
    num_heads: int
    dtype_bytes: int
    fused_attention: bool
    pcp_size: int
    pcp_rank: int
    pcp_split: str
    dcp_size: int
    dcp_rank: int
    cp_interleave: int
    mla: bool
    spec_method: str
    chunked_prefill: bool
    sequence_parallel_size: int
    prefill_cudagraph_capture_token_sizes: _containers.RepeatedScalarFieldContainer[int]
    decode_cudagraph_capture_request_sizes: _containers.RepeatedScalarFieldContainer[int]
    max_decode_cudagraph_capture_tokens: int
    async_scheduling_depth: int
    prefix_match_unit: int
    prefix_replay_tokens: int
    capture_size_multiple: int
    prompt_block_size: int
    mamba_chunk_size: int
    warms_every_bucket: bool
    def __init__(self, profile: _Optional[str] = ..., model: _Optional[str] = ..., engine_id: _Optional[str] = ..., rank: _Optional[int] = ..., num_blocks: _Optional[int] = ..., null_block: _Optional[int] = ..., kv_groups: _Optional[_Iterable[_Union[KvGroup, _Mapping]]] = ..., slot_dtype: _Optional[str] = ..., max_num_seqs: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., max_model_len: _Optional[int] = ..., max_tracked_requests: _Optional[int] = ..., num_spec_tokens: _Optional[int] = ..., async_spec: bool = ..., order: _Optional[str] = ..., decode_threshold: _Optional[int] = ..., graph_rule: _Optional[str] = ..., graph_mode: _Optional[str] = ..., max_cudagraph_capture_size: _Optional[int] = ..., performance_mode: _Optional[str] = ..., capture_sizes: _Optional[_Iterable[int]] = ..., layout: _Optional[str] = ..., max_prefill_batch_size: _Optional[int] = ..., merged_prefill: bool = ..., contiguous_pa: bool = ..., always_one_logit: bool = ..., graph_bypass: _Optional[str] = ..., prefill_grouping: _Optional[str] = ..., launch_cost: _Optional[int] = ..., attention_parity_tokens: _Optional[int] = ..., prefill_memory_budget: _Optional[int] = ..., head_size: _Optional[int] = ..., bucketing: _Optional[_Union[Bucketing, _Mapping]] = ..., prompt_buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ..., decode_buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ..., bucket_file: _Optional[str] = ..., num_kv_heads: _Optional[int] = ..., num_heads: _Optional[int] = ..., dtype_bytes: _Optional[int] = ..., fused_attention: bool = ..., pcp_size: _Optional[int] = ..., pcp_rank: _Optional[int] = ..., pcp_split: _Optional[str] = ..., dcp_size: _Optional[int] = ..., dcp_rank: _Optional[int] = ..., cp_interleave: _Optional[int] = ..., mla: bool = ..., spec_method: _Optional[str] = ..., chunked_prefill: bool = ..., sequence_parallel_size: _Optional[int] = ..., prefill_cudagraph_capture_token_sizes: _Optional[_Iterable[int]] = ..., decode_cudagraph_capture_request_sizes: _Optional[_Iterable[int]] = ..., max_decode_cudagraph_capture_tokens: _Optional[int] = ..., async_scheduling_depth: _Optional[int] = ..., prefix_match_unit: _Optional[int] = ..., prefix_replay_tokens: _Optional[int] = ..., capture_size_multiple: _Optional[int] = ..., prompt_block_size: _Optional[int] = ..., mamba_chunk_size: _Optional[int] = ..., warms_every_bucket: bool = ...) -> None: ...

class Bucketing(_message.Message):
    __slots__ = ("strategy", "prompt_bs", "prompt_query", "prompt_ctx", "decode_bs", "decode_block", "lin_includes_max", "skip_decode_block_clamp", "slice_size", "slice_threshold")
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_BS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_QUERY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_CTX_FIELD_NUMBER: _ClassVar[int]
    DECODE_BS_FIELD_NUMBER: _ClassVar[int]
    DECODE_BLOCK_FIELD_NUMBER: _ClassVar[int]
    LIN_INCLUDES_MAX_FIELD_NUMBER: _ClassVar[int]
    SKIP_DECODE_BLOCK_CLAMP_FIELD_NUMBER: _ClassVar[int]
    SLICE_SIZE_FIELD_NUMBER: _ClassVar[int]
    SLICE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    strategy: str
    prompt_bs: Axis
    prompt_query: Axis
    prompt_ctx: Axis
    decode_bs: Axis
    decode_block: Axis
    lin_includes_max: bool
    skip_decode_block_clamp: bool
    slice_size: int
    slice_threshold: int
    def __init__(self, strategy: _Optional[str] = ..., prompt_bs: _Optional[_Union[Axis, _Mapping]] = ..., prompt_query: _Optional[_Union[Axis, _Mapping]] = ..., prompt_ctx: _Optional[_Union[Axis, _Mapping]] = ..., decode_bs: _Optional[_Union[Axis, _Mapping]] = ..., decode_block: _Optional[_Union[Axis, _Mapping]] = ..., lin_includes_max: bool = ..., skip_decode_block_clamp: bool = ..., slice_size: _Optional[int] = ..., slice_threshold: _Optional[int] = ...) -> None: ...

class Axis(_message.Message):
    __slots__ = ("min", "step", "max", "pad_max", "pad_percent")
    MIN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    PAD_MAX_FIELD_NUMBER: _ClassVar[int]
    PAD_PERCENT_FIELD_NUMBER: _ClassVar[int]
    min: int
    step: int
    max: int
    pad_max: int
    pad_percent: int
    def __init__(self, min: _Optional[int] = ..., step: _Optional[int] = ..., max: _Optional[int] = ..., pad_max: _Optional[int] = ..., pad_percent: _Optional[int] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("shape",)
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...

class KvGroup(_message.Message):
    __slots__ = ("block_size", "kernel_block_size", "sliding_window", "recurrent", "num_speculative_blocks", "sharded", "attention_chunk_size", "guarded")
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    SLIDING_WINDOW_FIELD_NUMBER: _ClassVar[int]
    RECURRENT_FIELD_NUMBER: _ClassVar[int]
    NUM_SPECULATIVE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHARDED_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
    GUARDED_FIELD_NUMBER: _ClassVar[int]
    block_size: int
    kernel_block_size: int
    sliding_window: int
    recurrent: bool
    num_speculative_blocks: int
    sharded: bool
    attention_chunk_size: int
    guarded: bool
    def __init__(self, block_size: _Optional[int] = ..., kernel_block_size: _Optional[int] = ..., sliding_window: _Optional[int] = ..., recurrent: bool = ..., num_speculative_blocks: _Optional[int] = ..., sharded: bool = ..., attention_chunk_size: _Optional[int] = ..., guarded: bool = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "num_prompt_tokens", "num_computed_tokens", "num_scheduled_tokens", "num_output_tokens", "num_draft_tokens", "num_rejected_tokens", "block_ids")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUM_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_SCHEDULED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_REJECTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    num_prompt_tokens: int
    num_computed_tokens: int
    num_scheduled_tokens: int
    num_output_tokens: int
    num_draft_tokens: int
    num_rejected_tokens: int
    block_ids: _containers.RepeatedCompositeFieldContainer[BlockIds]
    def __init__(self, id: _Optional[str] = ..., num_prompt_tokens: _Optional[int] = ..., num_computed_tokens: _Optional[int] = ..., num_scheduled_tokens: _Optional[int] = ..., num_output_tokens: _Optional[int] = ..., num_draft_tokens: _Optional[int] = ..., num_rejected_tokens: _Optional[int] = ..., block_ids: _Optional[_Iterable[_Union[BlockIds, _Mapping]]] = ...) -> None: ...

class BlockIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Agreed(_message.Message):
    __slots__ = ("num_tokens", "graph_mode")
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_MODE_FIELD_NUMBER: _ClassVar[int]
    num_tokens: int
    graph_mode: str
    def __init__(self, num_tokens: _Optional[int] = ..., graph_mode: _Optional[str] = ...) -> None: ...

class PlanResponse(_message.Message):
    __slots__ = ("req_ids", "swaps", "region_sizes", "batches", "counts")
    REQ_IDS_FIELD_NUMBER: _ClassVar[int]
    SWAPS_FIELD_NUMBER: _ClassVar[int]
    REGION_SIZES_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    req_ids: _containers.RepeatedScalarFieldContainer[str]
    swaps: _containers.RepeatedCompositeFieldContainer[Swap]
    region_sizes: _containers.RepeatedScalarFieldContainer[int]
    batches: _containers.RepeatedCompositeFieldContainer[Batch]
    counts: Counts
    def __init__(self, req_ids: _Optional[_Iterable[str]] = ..., swaps: _Optional[_Iterable[_Union[Swap, _Mapping]]] = ..., region_sizes: _Optional[_Iterable[int]] = ..., batches: _Optional[_Iterable[_Union[Batch, _Mapping]]] = ..., counts: _Optional[_Union[Counts, _Mapping]] = ...) -> None: ...

class Swap(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rows: _Optional[_Iterable[int]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("req_ids", "graph_mode", "reason", "num_reqs", "num_reqs_after_padding", "num_tokens", "num_tokens_after_padding", "step_indices", "idx_mapping", "phases", "positions", "token_indices", "slot_mapping", "query_start_loc", "seq_lens", "logits_indices", "target_logits_indices", "bonus_logits_indices", "discard_mask", "phase", "shape", "token_groups", "query_lens", "context_lens", "block_list", "block_groups", "block_usage", "contiguous", "bucket_miss", "attention_bytes", "over_budget", "need", "local_seq_lens", "attention_state", "backend_attention_state", "slot_layout", "num_decodes", "num_decode_tokens", "num_pads", "restore_idx", "unpad_mask", "local_kv_lens", "local_kv_rows", "q_head_idx", "q_tail_idx", "q_full_idx", "kv_head_nomask_idx", "kv_head_mask_idx", "kv_tail_nomask_idx", "kv_tail_mask_idx")
    class AttentionBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REQ_IDS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_MODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NUM_REQS_FIELD_NUMBER: _ClassVar[int]
    NUM_REQS_AFTER_PADDING_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_AFTER_PADDING_FIELD_NUMBER: _ClassVar[int]
    STEP_INDICES_FIELD_NUMBER: _ClassVar[int]
    IDX_MAPPING_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_INDICES_FIELD_NUMBER: _ClassVar[int]
    SLOT_MAPPING_FIELD_NUMBER: _ClassVar[int]
    QUERY_START_LOC_FIELD_NUMBER: _ClassVar[int]
    SEQ_LENS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_INDICES_FIELD_NUMBER: _ClassVar[int]
    TARGET_LOGITS_INDICES_FIELD_NUMBER: _ClassVar[int]
    BONUS_LOGITS_INDICES_FIELD_NUMBER: _ClassVar[int]
    DISCARD_MASK_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_GROUPS_FIELD_NUMBER: _ClassVar[int]
    QUERY_LENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_LIST_FIELD_NUMBER: _ClassVar[int]
    BLOCK_GROUPS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_USAGE_FIELD_NUMBER: _ClassVar[int]
    CONTIGUOUS_FIELD_NUMBER: _ClassVar[int]
    BUCKET_MISS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_BYTES_FIELD_NUMBER: _ClassVar[int]
    OVER_BUDGET_FIELD_NUMBER: _ClassVar[int]
    NEED_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SEQ_LENS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_STATE_FIELD_NUMBER: _ClassVar[int]
    BACKEND_ATTENTION_STATE_FIELD_NUMBER: _ClassVar[int]
    SLOT_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    NUM_DECODES_FIELD_NUMBER: _ClassVar[int]
    NUM_DECODE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_PADS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_IDX_FIELD_NUMBER: _ClassVar[int]
    UNPAD_MASK_FIELD_NUMBER: _ClassVar[int]
    LOCAL_KV_LENS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_KV_ROWS_FIELD_NUMBER: _ClassVar[int]
    Q_HEAD_IDX_FIELD_NUMBER: _ClassVar[int]
    Q_TAIL_IDX_FIELD_NUMBER: _ClassVar[int]
    Q_FULL_IDX_FIELD_NUMBER: _ClassVar[int]
    KV_HEAD_NOMASK_IDX_FIELD_NUMBER: _ClassVar[int]
    KV_HEAD_MASK_IDX_FIELD_NUMBER: _ClassVar[int]
    KV_TAIL_NOMASK_IDX_FIELD_NUMBER: _ClassVar[int]
    KV_TAIL_MASK_IDX_FIELD_NUMBER: _ClassVar[int]
    req_ids: _containers.RepeatedScalarFieldContainer[str]
    graph_mode: str
    reason: str
    num_reqs: int
    num_reqs_after_padding: int
    num_tokens: int
    num_tokens_after_padding: int
    step_indices: _containers.RepeatedScalarFieldContainer[int]
    idx_mapping: _containers.RepeatedScalarFieldContainer[int]
    phases: _containers.RepeatedScalarFieldContainer[str]
    positions: _containers.RepeatedScalarFieldContainer[int]
    token_indices: _containers.RepeatedScalarFieldContainer[int]
    slot_mapping: _containers.RepeatedCompositeFieldContainer[SlotMapping]
    query_start_loc: _containers.RepeatedScalarFieldContainer[int]
    seq_lens: _containers.RepeatedScalarFieldContainer[int]
    logits_indices: _containers.RepeatedScalarFieldContainer[int]
    target_logits_indices: _containers.RepeatedScalarFieldContainer[int]
    bonus_logits_indices: _containers.RepeatedScalarFieldContainer[int]
    discard_mask: _containers.RepeatedScalarFieldContainer[bool]
    phase: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    token_groups: _containers.RepeatedScalarFieldContainer[int]
    query_lens: _containers.RepeatedScalarFieldContainer[int]
    context_lens: _containers.RepeatedScalarFieldContainer[int]
    block_list: _containers.RepeatedScalarFieldContainer[int]
    block_groups: _containers.RepeatedScalarFieldContainer[int]
    block_usage: _containers.RepeatedScalarFieldContainer[int]
    contiguous: bool
    bucket_miss: str
    attention_bytes: _containers.ScalarMap[str, int]
    over_budget: bool
    need: _containers.RepeatedScalarFieldContainer[int]
    local_seq_lens: _containers.RepeatedScalarFieldContainer[int]
    attention_state: str
    backend_attention_state: str
    slot_layout: str
    num_decodes: int
    num_decode_tokens: int
    num_pads: _containers.RepeatedScalarFieldContainer[int]
    restore_idx: _containers.RepeatedScalarFieldContainer[int]
    unpad_mask: _containers.RepeatedScalarFieldContainer[bool]
    local_kv_lens: _containers.RepeatedScalarFieldContainer[int]
    local_kv_rows: _containers.RepeatedScalarFieldContainer[int]
    q_head_idx: _containers.RepeatedScalarFieldContainer[int]
    q_tail_idx: _containers.RepeatedScalarFieldContainer[int]
    q_full_idx: _containers.RepeatedScalarFieldContainer[int]
    kv_head_nomask_idx: _containers.RepeatedScalarFieldContainer[int]
    kv_head_mask_idx: _containers.RepeatedScalarFieldContainer[int]
    kv_tail_nomask_idx: _containers.RepeatedScalarFieldContainer[int]
    kv_tail_mask_idx: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, req_ids: _Optional[_Iterable[str]] = ..., graph_mode: _Optional[str] = ..., reason: _Optional[str] = ..., num_reqs: _Optional[int] = ..., num_reqs_after_padding: _Optional[int] = ..., num_tokens: _Optional[int] = ..., num_tokens_after_padding: _Optional[int] = ..., step_indices: _Optional[_Iterable[int]] = ..., idx_mapping: _Optional[_Iterable[int]] = ..., phases: _Optional[_Iterable[str]] = ..., positions: _Optional[_Iterable[int]] = ..., token_indices: _Optional[_Iterable[int]] = ..., slot_mapping: _Optional[_Iterable[_Union[SlotMapping, _Mapping]]] = ..., query_start_loc: _Optional[_Iterable[int]] = ..., seq_lens: _Optional[_Iterable[int]] = ..., logits_indices: _Optional[_Iterable[int]] = ..., target_logits_indices: _Optional[_Iterable[int]] = ..., bonus_logits_indices: _Optional[_Iterable[int]] = ..., discard_mask: _Optional[_Iterable[bool]] = ..., phase: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., token_groups: _Optional[_Iterable[int]] = ..., query_lens: _Optional[_Iterable[int]] = ..., context_lens: _Optional[_Iterable[int]] = ..., block_list: _Optional[_Iterable[int]] = ..., block_groups: _Optional[_Iterable[int]] = ..., block_usage: _Optional[_Iterable[int]] = ..., contiguous: bool = ..., bucket_miss: _Optional[str] = ..., attention_bytes: _Optional[_Mapping[str, int]] = ..., over_budget: bool = ..., need: _Optional[_Iterable[int]] = ..., local_seq_lens: _Optional[_Iterable[int]] = ..., attention_state: _Optional[str] = ..., backend_attention_state: _Optional[str] = ..., slot_layout: _Optional[str] = ..., num_decodes: _Optional[int] = ..., num_decode_tokens: _Optional[int] = ..., num_pads: _Optional[_Iterable[int]] = ..., restore_idx: _Optional[_Iterable[int]] = ..., unpad_mask: _Optional[_Iterable[bool]] = ..., local_kv_lens: _Optional[_Iterable[int]] = ..., local_kv_rows: _Optional[_Iterable[int]] = ..., q_head_idx: _Optional[_Iterable[int]] = ..., q_tail_idx: _Optional[_Iterable[int]] = ..., q_full_idx: _Optional[_Iterable[int]] = ..., kv_head_nomask_idx: _Optional[_Iterable[int]] = ..., kv_head_mask_idx: _Optional[_Iterable[int]] = ..., kv_tail_nomask_idx: _Optional[_Iterable[int]] = ..., kv_tail_mask_idx: _Optional[_Iterable[int]] = ...) -> None: ...

class SlotMapping(_message.Message):
    __slots__ = ("slots",)
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slots: _Optional[_Iterable[int]] = ...) -> None: ...

class Counts(_message.Message):
    __slots__ = ("tokens", "kv_blocks", "padding_tokens", "padding_kv_blocks")
    class TokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class KvBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class PaddingTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class PaddingKvBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PADDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PADDING_KV_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.ScalarMap[str, int]
    kv_blocks: _containers.ScalarMap[str, int]
    padding_tokens: _containers.ScalarMap[str, int]
    padding_kv_blocks: _containers.ScalarMap[str, int]
    def __init__(self, tokens: _Optional[_Mapping[str, int]] = ..., kv_blocks: _Optional[_Mapping[str, int]] = ..., padding_tokens: _Optional[_Mapping[str, int]] = ..., padding_kv_blocks: _Optional[_Mapping[str, int]] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("open", "step", "snapshot", "feedback", "waited_us", "num_late")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_FIELD_NUMBER: _ClassVar[int]
    WAITED_US_FIELD_NUMBER: _ClassVar[int]
    NUM_LATE_FIELD_NUMBER: _ClassVar[int]
    open: Open
    step: bytes
    snapshot: bytes
    feedback: bytes
    waited_us: int
    num_late: int
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., step: _Optional[bytes] = ..., snapshot: _Optional[bytes] = ..., feedback: _Optional[bytes] = ..., waited_us: _Optional[int] = ..., num_late: _Optional[int] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("protocol_version", "config_json", "wants_shared_memory", "alone_since")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    WANTS_SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    ALONE_SINCE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    config_json: str
    wants_shared_memory: bool
    alone_since: int
    def __init__(self, protocol_version: _Optional[int] = ..., config_json: _Optional[str] = ..., wants_shared_memory: bool = ..., alone_since: _Optional[int] = ...) -> None: ...

class AttachResponse(_message.Message):
    __slots__ = ("opened", "plan", "resync", "restored", "refusal", "unavailable", "counted")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    RESYNC_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    opened: Opened
    plan: bytes
    resync: Resync
    restored: Restored
    refusal: Refusal
    unavailable: str
    counted: Counted
    def __init__(self, opened: _Optional[_Union[Opened, _Mapping]] = ..., plan: _Optional[bytes] = ..., resync: _Optional[_Union[Resync, _Mapping]] = ..., restored: _Optional[_Union[Restored, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., unavailable: _Optional[str] = ..., counted: _Optional[_Union[Counted, _Mapping]] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("warnings", "shared_memory", "protocol_version")
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    shared_memory: SharedMemory
    protocol_version: int
    def __init__(self, warnings: _Optional[_Iterable[str]] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ..., protocol_version: _Optional[int] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("socket_name", "token", "request_bytes")
    SOCKET_NAME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    socket_name: str
    token: bytes
    request_bytes: int
    def __init__(self, socket_name: _Optional[str] = ..., token: _Optional[bytes] = ..., request_bytes: _Optional[int] = ...) -> None: ...

class Resync(_message.Message):
    __slots__ = ("expected_step",)
    EXPECTED_STEP_FIELD_NUMBER: _ClassVar[int]
    expected_step: int
    def __init__(self, expected_step: _Optional[int] = ...) -> None: ...

class Restored(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ObserveRequest(_message.Message):
    __slots__ = ("open", "steps", "unobserved")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    UNOBSERVED_FIELD_NUMBER: _ClassVar[int]
    open: Open
    steps: ObservedSteps
    unobserved: Unobserved
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., steps: _Optional[_Union[ObservedSteps, _Mapping]] = ..., unobserved: _Optional[_Union[Unobserved, _Mapping]] = ...) -> None: ...

class Unobserved(_message.Message):
    __slots__ = ("reason", "detail", "model")
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    reason: UnobservedReason
    detail: str
    model: str
    def __init__(self, reason: _Optional[_Union[UnobservedReason, str]] = ..., detail: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class ObservedSteps(_message.Message):
    __slots__ = ("restart", "num_dropped", "int32s", "notes_json")
    RESTART_FIELD_NUMBER: _ClassVar[int]
    NUM_DROPPED_FIELD_NUMBER: _ClassVar[int]
    INT32S_FIELD_NUMBER: _ClassVar[int]
    NOTES_JSON_FIELD_NUMBER: _ClassVar[int]
    restart: bool
    num_dropped: int
    int32s: bytes
    notes_json: str
    def __init__(self, restart: bool = ..., num_dropped: _Optional[int] = ..., int32s: _Optional[bytes] = ..., notes_json: _Optional[str] = ...) -> None: ...

class ObserveResponse(_message.Message):
    __slots__ = ("opened", "counted", "refusal")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    opened: Opened
    counted: Counted
    refusal: Refusal
    def __init__(self, opened: _Optional[_Union[Opened, _Mapping]] = ..., counted: _Optional[_Union[Counted, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ...) -> None: ...

class Counted(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("kind", "problem", "field", "req_id")
    KIND_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    REQ_ID_FIELD_NUMBER: _ClassVar[int]
    kind: RefusalKind
    problem: str
    field: str
    req_id: str
    def __init__(self, kind: _Optional[_Union[RefusalKind, str]] = ..., problem: _Optional[str] = ..., field: _Optional[str] = ..., req_id: _Optional[str] = ...) -> None: ...
